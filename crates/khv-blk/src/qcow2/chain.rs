//! Opening a qcow2 image, and those of its backing files that the user allows.

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use imago::FormatAccess;
use imago::raw::Raw;
use khv_backing::{FirstSector, Header, Layer, obstacle};

use super::cut_off;
use super::layout::{self, Layout};
use super::staging::{Shared, Staging};
use crate::image::{Access, ImageFile};
use crate::{Config, Error, error};

/// The type of the header extension that names features, and the size of each of its entries.
const FEATURE_NAMES: (u32, usize) = (0x6803_f857, 48);

type Driver = imago::qcow2::Qcow2<Shared>;

/// An image and its backing files, all open, so that reading them again needs no path.
#[derive(Debug)]
pub(super) struct Chain {
    top: Arc<ImageFile>,
    backing: Vec<Backing>,
}

#[derive(Debug)]
struct Backing {
    file: Arc<ImageFile>,
    /// What the header above calls it.
    name: OsString,
    is_qcow2: bool,
}

/// A chain as imago has read it.
pub(super) struct Loaded {
    pub access: FormatAccess<Shared>,
    pub staging: Arc<Staging>,
    pub layout: Layout,
}

impl Chain {
    /// Opens the backing files, and locks them against writers. `plain` is `top` with no direct I/O.
    pub fn open(top: Arc<ImageFile>, plain: &File, config: &Config) -> Result<Self, Error> {
        let access = Access {
            writable: false,
            direct: top.is_direct(),
        };
        let open = |layer: Layer| {
            let file = ImageFile::open(&layer.real, access)?;
            if !layer.is(file.file()) {
                let reason = "it was replaced while being opened";
                return Err(error::image(&layer.real, reason, "try again"));
            }
            file.lock(config.lock_timeout)?;
            Ok(Backing {
                file: Arc::new(file),
                name: layer.name,
                is_qcow2: layer.is_qcow2,
            })
        };
        let layers = khv_backing::follow(top.path(), plain, &config.backing)
            .map_err(|error| error::image(&error.image, error.to_string(), error.remedy()))?;
        let chain = Self {
            backing: layers.into_iter().map(open).collect::<Result<_, _>>()?,
            top,
        };
        for (depth, backing) in (1..).zip(&chain.backing).filter(|(_, it)| it.is_qcow2) {
            let (.., layout) = chain.open_driver(depth, false)?;
            cut_off::check(&backing.file, &layout)?;
        }
        Ok(chain)
    }

    pub fn top(&self) -> &ImageFile {
        &self.top
    }

    pub fn backing_files(&self) -> impl Iterator<Item = &ImageFile> {
        self.backing.iter().map(|backing| &*backing.file)
    }

    /// Reads every header and L1 table afresh.
    pub fn load(&self, writable: bool) -> Result<Loaded, Error> {
        let mut below = None;
        for (index, backing) in self.backing.iter().enumerate().rev() {
            below = Some(if backing.is_qcow2 {
                let (mut driver, ..) = self.open_driver(index + 1, false)?;
                driver.set_backing(below);
                FormatAccess::new(driver)
            } else {
                let storage = Shared(Arc::new(Staging::new(backing.file.clone(), None)));
                let raw = Raw::open_image(storage, false);
                FormatAccess::new(raw.map_err(error::io("read", backing.file.path()))?)
            });
        }
        let (mut driver, staging, layout) = self.open_driver(0, writable)?;
        driver.set_backing(below);
        Ok(Loaded {
            access: FormatAccess::new(driver),
            staging,
            layout,
        })
    }

    /// The top image is at `depth` 0.
    fn open_driver(
        &self,
        depth: usize,
        writable: bool,
    ) -> Result<(Driver, Arc<Staging>, Layout), Error> {
        let file = match depth {
            0 => &self.top,
            _ => &self.backing[depth - 1].file,
        };
        let path = file.path();
        let bad = |cause: &dyn std::fmt::Display| {
            let reason = format!("bad qcow2 image: {}", cause.to_string().escape_debug());
            error::image(path, reason, "examine it with `qemu-img check`")
        };
        let layout = Layout::read(file).map_err(error::io("read", path))?;
        let mut sector: FirstSector = [0; _];
        layout::read(file, &mut sector, 0).map_err(error::io("read", path))?;
        if let Some((reason, remedy)) = obstacle(&sector, file.is_writable()) {
            return Err(error::image(path, reason, remedy));
        }
        let header = layout::header(file).map_err(error::io("read", path))?;
        let (kind, entry_len) = FEATURE_NAMES;
        let mut names = header.iter().flat_map(|header| header.extensions(kind));
        // imago panics on this.
        if names.any(|table| table.len() % entry_len == 1) {
            return Err(bad(&"its table of feature names ends inside an entry"));
        }
        let expected = self.backing.get(depth).map(|below| below.name.as_bytes());
        if header.as_ref().and_then(Header::backing_name) != expected {
            let reason = "its backing file has been changed since it was opened";
            return Err(error::image(path, reason, "start the daemon again"));
        }
        let staging = Arc::new(Staging::new(file.clone(), Some(layout)));
        let driver = Driver::open_image(Shared(staging.clone()), writable);
        let mut driver = driver.map_err(|error| match error.kind() {
            std::io::ErrorKind::UnexpectedEof => cut_off::refusal(file),
            _ => bad(&error),
        })?;
        driver.set_data_file(None);
        Ok((driver, staging, layout))
    }
}
