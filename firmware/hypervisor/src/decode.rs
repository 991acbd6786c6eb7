//! The loads and stores that may touch a device: those of the firmware's `decode.c`, and 64-bit ones.

/// An integer load or store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Access {
    /// What it does.
    pub kind: Kind,
    /// 1, 2, 4 or 8 bytes.
    pub width: u32,
    /// The register that is loaded or stored.
    pub register: usize,
}

/// The direction of an [`Access`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A load that extends the sign.
    Load,
    /// A load that extends with zeros.
    LoadUnsigned,
    /// A store.
    Store,
}

impl Access {
    /// Decodes RV64I, C and Zcb. Floating-point, vector and atomic accesses give `None`.
    pub fn decode(instruction: u32) -> Option<Self> {
        use Kind::{Load, LoadUnsigned, Store};

        let field = |shift: u32, bits: u32| instruction >> shift & ((1 << bits) - 1);
        let short = 8 + field(2, 3);
        let (kind, width, register) = match (field(0, 2), field(13, 3)) {
            (3, _) => match (field(0, 7), field(12, 3)) {
                (0x03, size @ 0..=3) => (Load, 1 << size, field(7, 5)),
                (0x03, size @ 4..=6) => (LoadUnsigned, 1 << (size - 4), field(7, 5)),
                (0x23, size @ 0..=3) => (Store, 1 << size, field(20, 5)),
                _ => return None,
            },
            (0, size @ 2..=3) => (Load, 1 << size, short),
            (0, size @ 6..=7) => (Store, 1 << (size - 4), short),
            (2, size @ 2..=3) => (Load, 1 << size, field(7, 5)),
            (2, size @ 6..=7) => (Store, 1 << (size - 4), field(2, 5)),
            (0, 4) => match (field(10, 3), field(6, 1)) {
                (0, _) => (LoadUnsigned, 1, short),
                (1, 0) => (LoadUnsigned, 2, short),
                (1, _) => (Load, 2, short),
                (2, _) => (Store, 1, short),
                (3, 0) => (Store, 2, short),
                _ => return None,
            },
            _ => return None,
        };
        Some(Self {
            kind,
            width,
            register: register as usize,
        })
    }

    /// What the register holds after loading `value`.
    pub fn extend(self, value: u64) -> u64 {
        let unused = 64 - 8 * self.width;
        match self.kind {
            Kind::Load => ((value << unused) as i64 >> unused) as u64,
            Kind::LoadUnsigned | Kind::Store => value << unused >> unused,
        }
    }
}
