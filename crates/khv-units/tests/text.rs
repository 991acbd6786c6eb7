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
    assert_eq!(parse_size("1.125G"), Ok(1152 << 20));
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
fn in_a_rate_a_small_b_is_a_bit_and_a_capital_one_a_byte() {
    for (texts, bytes) in [
        ("1Gb/s,1 Gbps,1gbps,1gbit,1GBit/s,1Gb,1000Mb/s", 125_000_000),
        ("50MBps,50MB/s,50 MB/S,50MiBps,50mib/s,50m,50MB", 50 << 20),
        ("8Kib/s,8 Kibit/s,1kB/s,1024Bps,8192bps,1024 bytes/s", 1024),
    ] {
        for text in texts.split(',') {
            assert_eq!(parse_byte_rate(text), Ok(bytes), "{text}");
        }
    }
    assert_eq!(parse_size("512Mb"), Ok(512 << 20));
}

#[test]
fn what_people_read_in_two_ways_is_refused_with_both_readings_and_each_is_accepted() {
    type Parser = fn(&str) -> Result<u64, ParseError>;
    let milliseconds: Parser = |text| parse_duration(text).map(|time| time.as_millis() as u64);
    let cases: [(Parser, _, _, _); 10] = [
        (parse_byte_rate, "10mb/s", "10 Mbit/s", "10 MiB/s"),
        (parse_byte_rate, "1gb", "1 Gbit/s", "1 GiB/s"),
        (parse_byte_rate, "50MBPS", "50 Mbit/s", "50 MiB/s"),
        (parse_byte_rate, "800b/s", "800 bit/s", "800 B/s"),
        (parse_byte_rate, "2.500 Mbit/s", "2.5 Mbit/s", "2500 Mbit/s"),
        (parse_count_rate, "1.000", "1", "1000"),
        (parse_count_rate, "10,000", "10", "10000"),
        (parse_count_rate, "1.500k", "1.5k", "1500k"),
        (parse_size, "1.024M", "1.0240M", "1024M"),
        (milliseconds, "1.500s", "1.5s", "1500s"),
    ];
    for (parse, text, one, other) in cases {
        let message = parse(text).unwrap_err().to_string();
        let readings = [format!("mean {one} "), format!("or {other}")];
        assert!(readings.iter().all(|it| message.contains(it)), "{message}");
        assert!(parse(one).unwrap() < parse(other).unwrap());
    }
    for (text, count) in [("0.500k", 500), ("1.25k", 1250), ("1000.000", 1000)] {
        assert_eq!(parse_count_rate(text), Ok(count));
    }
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
        ("1.5", "not a whole number"),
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
