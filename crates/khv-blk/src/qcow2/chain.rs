//! Opening a qcow2 image and its backing files. No format is guessed.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use imago::FormatAccess;
use imago::raw::Raw;

use super::layout::Layout;
use super::staging::{Shared, Staging};
use crate::image::{Access, ImageFile};
use crate::{Error, Format};

/// The most files in a chain.
const MAX_DEPTH: usize = 64;

type Driver = imago::qcow2::Qcow2<Shared>;

/// An image and its backing files, all open, so that reading them again needs no path.
#[derive(Debug)]
pub(super) struct Chain {
    top: Arc<ImageFile>,
    backing: Vec<(Arc<ImageFile>, Format)>,
}

/// A chain as imago has read it.
pub(super) struct Loaded {
    pub access: FormatAccess<Shared>,
    pub staging: Arc<Staging>,
    pub layout: Layout,
}

impl Chain {
    /// Opens the backing files, and locks them against writers.
    pub fn open(top: Arc<ImageFile>, patience: Duration) -> Result<Self, Error> {
        let access = Access {
            writable: false,
            direct: top.is_direct(),
        };
        let mut chain = Self {
            top: top.clone(),
            backing: Vec::new(),
        };
        let mut overlay = top;
        loop {
            let (driver, ..) = open_driver(&overlay, false)?;
            let Some(name) = driver
                .implicit_backing_file()
                .filter(|name| !name.is_empty())
            else {
                return Ok(chain);
            };
            let format = backing_format(&driver, overlay.path(), name)?;
            let path = overlay.path().with_file_name("").join(name);
            let file = Arc::new(ImageFile::open(&path, access).map_err(|error| {
                let cause = error.to_string();
                let reason = format!("its backing file: {}", cause.lines().next().unwrap_or(""));
                let remedy = "restore it, or give its new place with `qemu-img rebase -u`";
                Error::image(overlay.path(), reason, remedy)
            })?);
            if chain.contains(&file) || chain.backing.len() + 1 == MAX_DEPTH {
                let reason =
                    format!("its backing files form a loop, or more than {MAX_DEPTH} layers");
                return Err(Error::image(
                    chain.top.path(),
                    reason,
                    "see `qemu-img rebase`",
                ));
            }
            file.lock(patience)?;
            chain.backing.push((file.clone(), format));
            if format == Format::Raw {
                return Ok(chain);
            }
            overlay = file;
        }
    }

    fn contains(&self, file: &ImageFile) -> bool {
        let identity = |file: &ImageFile| file.file().metadata().ok().map(|m| (m.dev(), m.ino()));
        let mut files = self.backing.iter().map(|(file, _)| file).chain([&self.top]);
        files.any(|other| identity(other) == identity(file))
    }

    pub fn top(&self) -> &ImageFile {
        &self.top
    }

    /// Reads every header and L1 table afresh.
    pub fn load(&self, writable: bool) -> Result<Loaded, Error> {
        let mut below = None;
        for (file, format) in self.backing.iter().rev() {
            below = Some(match format {
                Format::Raw => {
                    let storage = Shared(Arc::new(Staging::new(file.clone(), None)));
                    let raw = Raw::open_image(storage, false);
                    FormatAccess::new(raw.map_err(Error::io("read", file.path()))?)
                }
                Format::Qcow2 => {
                    let (mut driver, ..) = open_driver(file, false)?;
                    driver.set_backing(below);
                    FormatAccess::new(driver)
                }
            });
        }
        let (mut driver, staging, layout) = open_driver(&self.top, writable)?;
        driver.set_backing(below);
        Ok(Loaded {
            access: FormatAccess::new(driver),
            staging,
            layout,
        })
    }
}

fn backing_format(driver: &Driver, overlay: &Path, name: &str) -> Result<Format, Error> {
    match driver.implicit_backing_format().map(String::as_str) {
        Some("raw" | "file") => Ok(Format::Raw),
        Some("qcow2") => Ok(Format::Qcow2),
        Some(other) => Err(Error::image(
            overlay,
            format!("its backing file {name:?} has the format {other:?}"),
            "convert the backing file to raw or qcow2 with `qemu-img convert`",
        )),
        None => Err(Error::image(
            overlay,
            format!("it does not state the format of its backing file {name:?}"),
            "record it with `qemu-img rebase -u -b FILE -F FORMAT`; \
             an old image needs `qemu-img amend -o compat=1.1` first",
        )),
    }
}

fn open_driver(
    file: &Arc<ImageFile>,
    writable: bool,
) -> Result<(Driver, Arc<Staging>, Layout), Error> {
    let path = file.path();
    let layout = Layout::read(file).map_err(Error::io("read", path))?;
    if let Some((reason, remedy)) = obstacle(&layout, file.is_writable()) {
        return Err(Error::image(path, reason, remedy));
    }
    let staging = Arc::new(Staging::new(file.clone(), Some(layout)));
    let mut driver = Driver::open_image(Shared(staging.clone()), writable).map_err(|error| {
        Error::image(
            path,
            format!("bad qcow2 image: {error}"),
            "examine it with `qemu-img check`",
        )
    })?;
    driver.set_data_file(None);
    Ok((driver, staging, layout))
}

/// What keeps us from serving an image that QEMU might, and the remedy.
fn obstacle(layout: &Layout, writable: bool) -> Option<(&'static str, &'static str)> {
    const CONVERT: &str = "make a plain copy with `qemu-img convert -O qcow2`";
    let has = |bit: u32| layout.incompatible_features & 1 << bit != 0;
    Some(if !layout.is_qcow2 {
        (
            "it has no qcow2 header",
            "if it is a raw image, say so with --format raw",
        )
    } else if layout.encrypted {
        ("it is encrypted", CONVERT)
    } else if has(1) {
        (
            "it is marked as corrupt",
            "repair it with `qemu-img check -r all`",
        )
    } else if has(2) {
        ("it keeps its data in an external file", CONVERT)
    } else if has(3) {
        ("it is compressed with zstd", CONVERT)
    } else if has(4) {
        ("it has extended L2 entries", CONVERT)
    } else if layout.version == 2 && writable {
        (
            "it is a qcow2 version 2 image",
            "use --read-only, or `qemu-img amend -o compat=1.1`",
        )
    } else {
        return None;
    })
}
