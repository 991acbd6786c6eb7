//! From text to numbers. Fractions are exact: no floating point is involved.

use std::fmt;
use std::time::Duration;

/// Why a text is not the quantity that was wanted. It quotes the text, and gives examples.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ParseError(String);

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ParseError {}

/// Bytes, from `4096`, `0x1000`, `512m`, `512 MiB` or `1.5G`.
///
/// As in QEMU, `K`, `KB` and `KiB` all mean 1024, in either case.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    parse(text, "a size", "4096, 512M or 1.5 GiB", bytes)
}

/// Bytes a second, from a size (`10M`, `10 MiB/s`) or from decimal bits (`100mbit`, `1 Gbps`).
///
/// `0`, `off`, `none` and `unlimited` give 0, which a [`TokenBucket`](crate::TokenBucket) takes
/// as no limit.
pub fn parse_byte_rate(text: &str) -> Result<u64, ParseError> {
    rate(text, "10M, 10 MiB/s, 100 Mbit/s or off", |unit| {
        match ["bit", "bits", "bps"]
            .iter()
            .find_map(|bits| unit.strip_suffix(bits))
        {
            Some(prefix) => Some((decimal(prefix)?, 8)),
            None => bytes(unit),
        }
    })
}

/// Events a second, from `500`, `10k` (10,000) or `1.5M/s`. No limit is as for [`parse_byte_rate`].
pub fn parse_count_rate(text: &str) -> Result<u64, ParseError> {
    rate(text, "500, 10k or off", |unit| Some((decimal(unit)?, 1)))
}

/// A duration, from `50us`, `1.5 s`, `2min` or `1h`. Only `0` and `off` need no unit.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    if is_off(text) {
        return Ok(Duration::ZERO);
    }
    let nanoseconds = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" | "μs" => Some(1_000),
        "ms" => Some(1_000_000),
        "s" | "sec" | "second" | "seconds" => Some(1_000_000_000),
        "m" | "min" | "minute" | "minutes" => Some(60_000_000_000),
        "h" | "hour" | "hours" => Some(3_600_000_000_000),
        _ => None,
    };
    parse(text, "a duration", "50us, 10ms, 1.5s or 2min", |unit| {
        Some((nanoseconds(unit)?, 1))
    })
    .map(Duration::from_nanos)
}

/// What a unit is worth, as a numerator and a denominator.
type Scale = (u128, u128);

fn bytes(unit: &str) -> Option<Scale> {
    let prefix = match unit {
        "byte" | "bytes" => "",
        "ib" | "i" => return None,
        _ => unit.strip_suffix('b').unwrap_or(unit),
    };
    let prefix = prefix.strip_suffix('i').unwrap_or(prefix);
    Some((1024u128.pow(power(prefix)?), 1))
}

fn decimal(prefix: &str) -> Option<u128> {
    Some(1000u128.pow(power(prefix)?))
}

fn power(prefix: &str) -> Option<u32> {
    (0..)
        .zip(["", "k", "m", "g", "t", "p"])
        .find_map(|(n, name)| (name == prefix).then_some(n))
}

fn is_off(text: &str) -> bool {
    ["0", "off", "none"]
        .iter()
        .any(|word| text.trim().eq_ignore_ascii_case(word))
}

fn rate(text: &str, examples: &str, scale: fn(&str) -> Option<Scale>) -> Result<u64, ParseError> {
    if is_off(text) || text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(0);
    }
    parse(text, "a rate", examples, |unit| {
        scale(unit.strip_suffix("/s").unwrap_or(unit))
    })
}

fn parse(
    text: &str,
    kind: &str,
    examples: &str,
    scale: impl Fn(&str) -> Option<Scale>,
) -> Result<u64, ParseError> {
    evaluate(&text.trim().to_lowercase(), scale).map_err(|cause| {
        ParseError(format!(
            "{text:?} is not {kind}: {cause}; write it like {examples}"
        ))
    })
}

fn evaluate(text: &str, scale: impl Fn(&str) -> Option<Scale>) -> Result<u64, String> {
    const TOO_LARGE: &str = "it is too large";

    if text.starts_with('-') {
        return Err("it is negative".into());
    }
    if text.contains(',') {
        return Err("a comma could mark decimals or thousands".into());
    }
    let (radix, text) = text
        .strip_prefix("0x")
        .map_or((10, text), |rest| (16, rest));
    let end = text.find(|c: char| !c.is_digit(radix) && c != '.' && c != '_');
    let (number, unit) = text.split_at(end.unwrap_or(text.len()));
    let number = number.replace('_', "");
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return Err("it does not start with a number".into());
    }
    if fraction.contains('.') {
        return Err("it has more than one decimal point".into());
    }
    let (numerator, denominator) = scale(unit.trim()).ok_or_else(|| match unit.trim() {
        "" => "it has no unit".into(),
        unit => format!("the unit {unit:?} is unknown"),
    })?;

    // Further digits are worth less than one of the smallest unit.
    let fraction = &fraction[..fraction.len().min(18)];
    let digits = u128::from_str_radix(&[whole, fraction].concat(), radix).map_err(|_| TOO_LARGE)?;
    let divisor = denominator * u128::from(radix).pow(fraction.len() as u32);
    let value = digits.checked_mul(numerator).ok_or(TOO_LARGE)? / divisor;
    if value == 0 && digits != 0 {
        return Err("it is too small".into());
    }
    u64::try_from(value).map_err(|_| TOO_LARGE.into())
}
