//! From text to numbers. Fractions are exact: no floating point is involved.

use std::fmt;
use std::time::Duration;

/// Why a text is not the quantity that was wanted. It quotes the text, and gives examples.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseError {
    /// What is wrong with the text.
    pub problem: String,
    /// What to write instead.
    pub remedy: String,
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.remedy)
    }
}

impl std::error::Error for ParseError {}

/// Bytes, from `4096`, `0x1000`, `512m`, `512 MiB` or `1.5G`.
///
/// As in QEMU, `K`, `KB` and `KiB` all mean 1024, in either case.
pub fn parse_size(text: &str) -> Result<u64, ParseError> {
    parse(text, "a size", "4096, 512M or 1.5 GiB", |unit| {
        bytes(&unit.to_lowercase()).ok_or(Unit::Unknown)
    })
}

/// Bytes a second, from bytes (`10M`, `10 MiB/s`, `50MBps`) or decimal bits (`100mbit`, `1Gb/s`).
///
/// `B` is a byte and `b` a bit. Where the case tells nothing, as in `10mb/s`, the text is refused.
/// `0`, `off`, `none` and `unlimited` give 0, which a [`TokenBucket`](crate::TokenBucket) takes
/// as no limit.
pub fn parse_byte_rate(text: &str) -> Result<u64, ParseError> {
    rate(text, "10M, 10 MiB/s, 100 Mbit/s or off", bits_or_bytes)
}

/// Events a second, from `500`, `10k` (10,000) or `1.5M/s`. No limit is as for [`parse_byte_rate`].
pub fn parse_count_rate(text: &str) -> Result<u64, ParseError> {
    rate(text, "500, 10k or off", |unit| {
        let worth = decimal(&unit.to_lowercase()).ok_or(Unit::Unknown)?;
        Ok((worth, 1))
    })
}

/// The numbers of CPUs or harts, from `2` or `4,1-3`, in the order given. Each is below `limit`.
pub fn parse_list(text: &str, limit: usize) -> Result<Vec<usize>, ParseError> {
    let number = |word: &str| match word.trim().parse::<usize>() {
        Ok(number) if number < limit => Ok(number),
        Ok(number) => Err(ParseError {
            problem: format!("there is no {number}"),
            remedy: format!("the numbers end at {}", limit - 1),
        }),
        Err(_) => Err(ParseError {
            problem: format!("{text:?} is not a list"),
            remedy: "write it like 2,3 or 1-3".into(),
        }),
    };
    let mut list = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (number(first)?, number(last)?);
        if first > last {
            return Err(ParseError {
                problem: format!("the range {part} runs backwards"),
                remedy: format!("write {last}-{first}"),
            });
        }
        list.extend(first..=last);
    }
    Ok(list)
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
        Ok((nanoseconds(&unit.to_lowercase()).ok_or(Unit::Unknown)?, 1))
    })
    .map(Duration::from_nanos)
}

/// What a unit is worth, as a numerator and a denominator.
type Scale = (u128, u128);

/// Why a unit has no worth.
enum Unit {
    Unknown,
    /// It could be either, with this prefix.
    BitsOrBytes(String),
}

fn bits_or_bytes(unit: &str) -> Result<Scale, Unit> {
    let (stem, ps) = strip_suffix(unit, "ps").map_or((unit, ""), |stem| unit.split_at(stem.len()));
    let in_bits = |prefix: &str| match bytes(prefix) {
        Some((binary, _)) if prefix.ends_with('i') => Some((binary, 8)),
        _ => Some((decimal(prefix)?, 8)),
    };
    let lower = stem.to_lowercase();
    let scale = if let Some(prefix) = lower.strip_suffix("bit").or(lower.strip_suffix("bits")) {
        in_bits(prefix)
    } else if let Some(prefix) = lower.strip_suffix('b') {
        let small = stem.ends_with('b');
        // Whoever types all in one case may not mean anything by it. Custom settles two such
        // forms: `mbps` is bits, and `mib` is bytes.
        let caseless = match small {
            true => stem == lower && ps.is_empty(),
            false => ps == "PS",
        };
        if caseless && power(prefix).is_some() {
            return Err(Unit::BitsOrBytes(prefix.to_uppercase()));
        } else if small && !(stem == lower && prefix.ends_with('i')) {
            in_bits(prefix)
        } else {
            bytes(&lower)
        }
    } else {
        bytes(&unit.to_lowercase())
    };
    scale.ok_or(Unit::Unknown)
}

/// Ignores the case of `suffix`.
fn strip_suffix<'a>(text: &'a str, suffix: &str) -> Option<&'a str> {
    let (stem, end) = text.split_at_checked(text.len().checked_sub(suffix.len())?)?;
    end.eq_ignore_ascii_case(suffix).then_some(stem)
}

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

fn rate(
    text: &str,
    examples: &str,
    scale: fn(&str) -> Result<Scale, Unit>,
) -> Result<u64, ParseError> {
    if is_off(text) || text.trim().eq_ignore_ascii_case("unlimited") {
        return Ok(0);
    }
    parse(text, "a rate", examples, |unit| {
        scale(strip_suffix(unit, "/s").unwrap_or(unit))
    })
}

/// Why a text has no value.
enum Refusal {
    Wrong(String),
    /// It has two readings, each given as a text that has only that one.
    Ambiguous(String, String),
}

impl From<&str> for Refusal {
    fn from(cause: &str) -> Self {
        Self::Wrong(cause.into())
    }
}

fn parse(
    text: &str,
    kind: &str,
    examples: &str,
    scale: impl Fn(&str) -> Result<Scale, Unit>,
) -> Result<u64, ParseError> {
    evaluate(text.trim(), scale).map_err(|refusal| match refusal {
        Refusal::Wrong(cause) => ParseError {
            problem: format!("{text:?} is not {kind}: {cause}"),
            remedy: format!("write it like {examples}"),
        },
        Refusal::Ambiguous(one, other) => ParseError {
            problem: format!("{text:?} is ambiguous: it could mean {one} or {other}"),
            remedy: "write one of those".into(),
        },
    })
}

/// Both readings of a number such as `1.500` or `1,500`, whose mark separates decimals in some
/// countries and thousands in others.
fn decimals_or_thousands(number: &str) -> Option<[String; 2]> {
    let (whole, fraction) = number.split_once(['.', ','])?;
    let mut digits = whole.bytes().chain(fraction.bytes());
    let grouped = (1..=3).contains(&whole.len()) && !whole.starts_with('0') && fraction.len() == 3;
    (grouped && digits.all(|digit| digit.is_ascii_digit())).then(|| {
        let decimal = match fraction.trim_end_matches('0') {
            "" => whole.into(),
            short if short.len() < 3 => format!("{whole}.{short}"),
            // A fourth decimal cannot be taken for a group of thousands.
            _ => format!("{whole}.{fraction}0"),
        };
        [decimal, format!("{whole}{fraction}")]
    })
}

fn evaluate(text: &str, scale: impl Fn(&str) -> Result<Scale, Unit>) -> Result<u64, Refusal> {
    const TOO_LARGE: &str = "it is too large";

    if text.starts_with('-') {
        return Err("it is negative".into());
    }
    let hexadecimal = text.strip_prefix("0x").or(text.strip_prefix("0X"));
    let (radix, rest) = hexadecimal.map_or((10, text), |rest| (16, rest));
    let end = rest.find(|c: char| !c.is_digit(radix) && !".,_".contains(c));
    let (written, spaced_unit) = rest.split_at(end.unwrap_or(rest.len()));
    let (number, unit) = (written.replace('_', ""), spaced_unit.trim());
    let (whole, fraction) = number.split_once('.').unwrap_or((&number, ""));
    if whole.is_empty() && fraction.is_empty() {
        return Err("it does not start with a number".into());
    }
    if fraction.contains('.') {
        return Err("it has more than one decimal point".into());
    }
    let (numerator, denominator) = scale(unit).map_err(|flaw| match flaw {
        Unit::Unknown if unit.is_empty() => "it has no unit".into(),
        Unit::Unknown => Refusal::Wrong(format!("the unit {unit:?} is unknown")),
        Unit::BitsOrBytes(prefix) => {
            let number = &text[..text.len() - spaced_unit.len()];
            let binary = if prefix.is_empty() { "" } else { "i" };
            Refusal::Ambiguous(
                format!("{number} {prefix}bit/s (bits)"),
                format!("{number} {prefix}{binary}B/s (bytes)"),
            )
        }
    })?;
    // Eighths are how people divide a gibibyte, and they cannot be written with fewer digits.
    let eighths = numerator.is_power_of_two()
        && numerator >= 1 << 30
        && ["125", "375", "625", "875"].contains(&fraction);
    if let Some(readings) = decimals_or_thousands(written).filter(|_| radix == 10 && !eighths) {
        let [one, other] = readings.map(|number| format!("{number}{}", spaced_unit.escape_debug()));
        return Err(Refusal::Ambiguous(one, other));
    }
    if number.contains(',') {
        return Err("a comma could mark decimals or thousands".into());
    }

    // Further digits are worth less than one of the smallest unit.
    let fraction = &fraction[..fraction.len().min(18)];
    let digits = u128::from_str_radix(&[whole, fraction].concat(), radix).map_err(|_| TOO_LARGE)?;
    let divisor = denominator * u128::from(radix).pow(fraction.len() as u32);
    let value = digits.checked_mul(numerator).ok_or(TOO_LARGE)? / divisor;
    if value == 0 && digits != 0 {
        return Err("it is too small".into());
    }
    // Whoever writes `1.5` has left out a unit, and does not mean 1.
    if (numerator, denominator) == (1, 1) && digits % divisor != 0 {
        return Err("it is not a whole number".into());
    }
    u64::try_from(value).map_err(|_| TOO_LARGE.into())
}
