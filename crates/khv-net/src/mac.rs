//! The guest's Ethernet address.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A unicast Ethernet address. It parses from `02:00:5e:10:00:01`, with `-` or `:`, in either case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mac(pub(crate) [u8; 6]);

impl Mac {
    /// A locally administered address that is the same whenever `seed` is, in every release.
    pub fn derive(seed: &str) -> Self {
        // FNV-1a: the standard library's hashers are free to change.
        let hash = seed.bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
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
        Err(Error::new(
            format!("{text:?} {problem}"),
            "give an address such as 02:00:00:00:00:01",
        ))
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
