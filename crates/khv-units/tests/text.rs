//! Quantities survive the trip between people and programs.

use std::time::Duration;

use khv_units::*;

#[test]
fn sizes_are_read_as_people_type_them() {
    for text in [
        "512m",
        "512M",
        "512 MiB",
        " 512MB\r\n",
        "0.5G",
        "512Mi",
        "0x2000_0000",
    ] {
        assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
    }
    assert_eq!(parse_size("18446744073709551615"), Ok(u64::MAX));
}

#[test]
fn rates_are_bytes_or_bits_or_counts_or_off() {
    assert_eq!(parse_byte_rate("10 MiB/s"), Ok(10 << 20));
    assert_eq!(parse_byte_rate("100mbit"), Ok(12_500_000));
    assert_eq!(parse_byte_rate("1 Gbps"), Ok(125_000_000));
    assert_eq!(parse_byte_rate("Unlimited"), Ok(0));
    assert_eq!(parse_count_rate("1.5k/s"), Ok(1500));
    assert_eq!(parse_count_rate("off"), Ok(0));
}

#[test]
fn durations_have_a_unit_unless_they_are_zero() {
    assert_eq!(parse_duration("50µs"), Ok(Duration::from_micros(50)));
    assert_eq!(parse_duration("1.5 min"), Ok(Duration::from_secs(90)));
    assert_eq!(parse_duration("0"), Ok(Duration::ZERO));
    assert!(
        parse_duration("50")
            .unwrap_err()
            .to_string()
            .contains("no unit")
    );
}

#[test]
fn a_refusal_quotes_the_text_and_names_the_cause() {
    for (text, cause) in [
        ("", "start with a number"),
        ("M", "start with a number"),
        ("-1G", "negative"),
        ("1,5G", "comma"),
        ("1.2.3", "decimal point"),
        ("5 furlongs", "\"furlongs\" is unknown"),
        ("16384P", "too large"),
        ("0.1", "too small"),
    ] {
        let message = parse_size(text).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("{text:?}")) && message.contains(cause),
            "{message}"
        );
    }
}

#[test]
fn what_is_shown_can_be_read_back() {
    for (bytes, text) in [
        (0, "0 B"),
        (100, "100 B"),
        (1536, "1.5 KiB"),
        (10 << 30, "10 GiB"),
    ] {
        assert_eq!(Size(bytes).to_string(), text);
        assert_eq!(parse_size(text), Ok(bytes));
    }
    for text in ["0 ns", "50 us", "1.25 ms", "3600 s"] {
        assert_eq!(Time(parse_duration(text).unwrap()).to_string(), text);
    }
}
