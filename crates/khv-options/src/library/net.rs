//! A network device's address, and the limits of its other settings.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use khv_client::{Error, Name, Result, paths};

/// The most queue pairs of one device: with the control queue, they fit a KHV slot's 32 queues.
pub const MAX_PAIRS: u16 = 15;
/// The MTUs that both virtio and a tap allow.
pub const MTU_RANGE: RangeInclusive<u16> = 68..=65520;

/// Refuses a number of queue pairs that is out of range.
pub fn check_pairs(pairs: usize) -> Result<()> {
    if !(1..=MAX_PAIRS.into()).contains(&pairs) {
        let problem = format!("a device cannot have {pairs} queue pairs");
        return Err(Error::invalid(problem).remedy(format!("give 1 to {MAX_PAIRS}")));
    }
    Ok(())
}

/// Refuses an MTU that is out of range.
pub fn check_mtu(mtu: Option<u16>) -> Result<()> {
    if let Some(mtu) = mtu.filter(|mtu| !MTU_RANGE.contains(mtu)) {
        let remedy = format!("give {} to {}", MTU_RANGE.start(), MTU_RANGE.end());
        return Err(Error::invalid(format!("an MTU of {mtu} is out of range")).remedy(remedy));
    }
    Ok(())
}

/// Refuses what Linux would not take as an interface's name, and `%`, which it would replace.
pub fn check_interface(name: &str) -> Result<()> {
    let forbidden = |c: char| c.is_whitespace() || c.is_control() || "/:%".contains(c);
    if !(1..=15).contains(&name.len()) || name.contains(forbidden) || [".", ".."].contains(&name) {
        return Err(
            Error::invalid(format!("{name:?} cannot be an interface's name"))
                .remedy("give 1 to 15 bytes, with no space, `/`, `:` or `%`"),
        );
    }
    Ok(())
}

/// A switch, as a user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SwitchRef {
    /// Its name, under which it has a socket in `/run/khv`.
    Name(Name),
    /// The absolute path of its socket.
    Socket(PathBuf),
}

impl SwitchRef {
    /// Where its ports find it.
    pub fn socket(&self) -> PathBuf {
        match self {
            Self::Name(name) => paths::switch_socket(name),
            Self::Socket(path) => path.clone(),
        }
    }
}

impl FromStr for SwitchRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.starts_with('/') {
            paths::check_socket(Path::new(text), ".ctl".len()).map(|()| Self::Socket(text.into()))
        } else if text.contains('/') {
            let problem = format!("{text:?} is neither a name nor an absolute path");
            Err(Error::invalid(problem).remedy("give a name such as lan, or a path from /"))
        } else {
            text.parse().map(Self::Name)
        }
    }
}

impl fmt::Display for SwitchRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Socket(path) => path.display().fmt(f),
        }
    }
}

/// A macvtap, as `/sys` describes it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Macvtap {
    /// The device node by which it is opened.
    pub node: PathBuf,
    /// The major and the minor number that this node should have.
    pub device: (u64, u64),
    /// The only unicast address that it takes frames for.
    pub address: Mac,
}

impl Macvtap {
    /// The interface with this name, if it is a macvtap.
    pub fn find(name: &str) -> Option<Self> {
        let folder = Path::new("/sys/class/net").join(name);
        let read = |file: &str| std::fs::read_to_string(folder.join(file)).ok();
        let node = format!("tap{}", read("ifindex")?.trim());
        let numbers = read(&format!("macvtap/{node}/dev"))?;
        let (major, minor) = numbers.trim().split_once(':')?;
        Some(Self {
            node: Path::new("/dev").join(node),
            device: (major.parse().ok()?, minor.parse().ok()?),
            address: read("address")?.parse().ok()?,
        })
    }
}

/// A unicast Ethernet address. It parses from `02:00:5e:10:00:01`, with `-` or `:`, in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac([u8; 6]);

impl From<[u8; 6]> for Mac {
    fn from(bytes: [u8; 6]) -> Self {
        Self(bytes)
    }
}

impl Mac {
    /// A locally administered address that is the same whenever `seed` is, in every release.
    pub fn derive(seed: &str) -> Self {
        let hash = khv_units::hash(seed.as_bytes());
        let [a, b, c, d, e, ..] = (hash ^ hash >> 40).to_le_bytes();
        Self([0x02, a, b, c, d, e])
    }

    /// An address for the host's end of this guest's link. A bridge takes the lowest address among
    /// its ports, so a high one keeps it from changing as guests come and go.
    pub fn for_host(self) -> Self {
        let mut bytes = self.0;
        bytes[0] = if bytes[0] == 0xfe { 0xfa } else { 0xfe };
        Self(bytes)
    }

    /// The six bytes.
    pub fn bytes(self) -> [u8; 6] {
        self.0
    }
}

impl FromStr for Mac {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let byte = |pair: &str| {
            let digits = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| digits)
        };
        let bytes: Option<Vec<u8>> = text.trim().split([':', '-']).map(byte).collect();
        let problem = match bytes.and_then(|bytes| <[u8; 6]>::try_from(bytes).ok()) {
            None => "is not six pairs of hexadecimal digits",
            Some([0, 0, 0, 0, 0, 0]) => "is all zeros",
            Some([first, ..]) if first & 1 != 0 => {
                "is a multicast address, as its first byte is odd"
            }
            Some(bytes) => return Ok(Self(bytes)),
        };
        Err(Error::invalid(format!("{text:?} {problem}"))
            .remedy("give an address such as 02:00:00:00:00:01"))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_as_people_write_them() {
        for text in [
            "52:54:00:ab:cd:0f",
            "52-54-00-AB-CD-0F",
            " 52:54:00:Ab:cD:0f\r\n",
        ] {
            assert_eq!(
                text.parse::<Mac>().unwrap().to_string(),
                "52:54:00:ab:cd:0f"
            );
        }
        for text in [
            "",
            "52:54:00:ab:cd",
            "52:54:00:ab:cd:+f",
            "00:00:00:00:00:00",
            "01:00:5e:00:00:01",
        ] {
            assert!(text.parse::<Mac>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_derived_address_never_changes() {
        // FNV-1a of "a" is 0xaf63dc4c8601ec8c.
        assert_eq!(Mac::derive("a").to_string(), "02:50:8f:ae:86:4c");
    }
}
