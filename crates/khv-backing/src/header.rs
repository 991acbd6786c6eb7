//! The parts of a qcow2 header that have no fixed place.

const MAGIC: &[u8] = b"QFI\xfb";

/// An image's first cluster, which holds its header. Nothing in it is trusted.
#[derive(Clone, Debug)]
pub struct Header(Vec<u8>);

impl Header {
    /// The type of the extension that names the backing file's format.
    pub const BACKING_FORMAT: u32 = 0xe279_2aca;
    /// The type of the extension that names the external data file.
    pub const DATA_FILE: u32 = 0x4441_5441;
    /// The type of the extension that names the feature bits.
    pub const FEATURE_NAMES: u32 = 0x6803_f857;

    /// Whether a file that starts with `bytes` says that it is a qcow2 image.
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    /// Gives `None` for what is no qcow2 image. `read` fills a zeroed buffer from the file's start.
    pub fn read<E>(mut read: impl FnMut(&mut [u8]) -> Result<(), E>) -> Result<Option<Self>, E> {
        let mut header = Self(vec![0; 512]);
        read(&mut header.0)?;
        match header.number(20, 4) {
            Some(cluster_bits @ 9..=21) if Self::starts(&header.0) => {
                header.0.resize(1 << cluster_bits, 0);
                read(&mut header.0).map(|()| Some(header))
            }
            _ => Ok(None),
        }
    }

    fn bytes(&self, offset: usize, len: usize) -> Option<&[u8]> {
        self.0.get(offset..)?.get(..len)
    }

    fn number(&self, offset: usize, len: usize) -> Option<usize> {
        let bytes = self.bytes(offset, len)?.iter();
        let number = bytes.fold(0, |number, &byte| number << 8 | u64::from(byte));
        number.try_into().ok()
    }

    /// The name of the backing file, as it is written.
    pub fn backing_name(&self) -> Option<&[u8]> {
        let (offset, len) = (self.number(8, 8)?, self.number(16, 4)?);
        self.bytes(offset, len).filter(|_| offset != 0 && len != 0)
    }

    /// The name of the backing file's format, such as `raw`.
    pub fn backing_format(&self) -> Option<&[u8]> {
        self.extensions(Self::BACKING_FORMAT).next()
    }

    /// If the guest's data is in another file, that file's name, which may be empty.
    pub fn data_file(&self) -> Option<&[u8]> {
        let is_external = self.number(4, 4)? > 2 && self.number(79, 1)? & 4 != 0;
        is_external.then(|| self.extensions(Self::DATA_FILE).next().unwrap_or_default())
    }

    /// The data of each header extension of one type.
    pub fn extensions(&self, wanted: u32) -> impl Iterator<Item = &[u8]> {
        let all = self.all_extensions();
        all.filter_map(move |(kind, data)| (kind == wanted).then_some(data))
    }

    /// The type and the data of each header extension.
    pub fn all_extensions(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut next = match self.number(4, 4) {
            Some(2) => Some(72),
            _ => self.number(100, 4),
        };
        // The oldest images have no mark for the list's end: the backing file's name follows at once.
        let end = self.number(8, 8).filter(|&name| name != 0);
        std::iter::from_fn(move || {
            let at = next.filter(|&at| end.is_none_or(|end| at < end))?;
            let kind = self.number(at, 4).filter(|&kind| kind != 0)?;
            let data = self.bytes(at + 8, self.number(at + 4, 4)?)?;
            next = Some(at + 8 + data.len().next_multiple_of(8));
            Some((kind as u32, data))
        })
    }
}
