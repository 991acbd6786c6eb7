//! From an image to its backing files, one header at a time. No format is guessed.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;

use crate::{Error, Header, MAX_DEPTH, Problem};

/// One backing file, or the external data file of one.
#[derive(Debug)]
pub struct Layer {
    /// Its name in the header above it.
    pub name: OsString,
    /// Where that says that it is. A relative name starts at the folder of the image above.
    pub named: PathBuf,
    /// The same file, with no link and no `..`.
    pub real: PathBuf,
    /// Whether it is a qcow2 image. If not, it is raw.
    pub is_qcow2: bool,
    /// The file that holds its data, if that is another.
    pub data: Option<Box<Layer>>,
    file: File,
}

impl Layer {
    /// Whether `file` is the one that was allowed. Its path may have led elsewhere since.
    pub fn is(&self, file: &File) -> bool {
        file.metadata().is_ok_and(|found| same(&self.file, &found))
    }
}

/// The backing files of the qcow2 image `file`, which is at `path`, from the top down.
///
/// Each must be one of `allowed`, or a regular file somewhere in a folder of `allowed`, once every
/// link and `..` has been resolved. No other is opened. `file` must not use direct I/O.
pub fn follow(path: &Path, file: &File, allowed: &[PathBuf]) -> Result<Vec<Layer>, Error> {
    let at = |image: &Path| {
        let image = image.to_owned();
        move |problem| Error { image, problem }
    };
    let resolve = |path: &PathBuf| {
        let real = path.canonicalize();
        real.map_err(|cause| Problem::BadAllowance(path.clone(), cause))
    };
    let allowed: Result<Vec<_>, _> = allowed.iter().map(resolve).collect();
    let allowed = allowed.map_err(at(path))?;

    let mut layers: Vec<Layer> = Vec::new();
    loop {
        let (overlay, open) = match layers.last() {
            None => (path, file),
            Some(layer) if layer.is_qcow2 => (layer.named.as_path(), &layer.file),
            Some(_) => return Ok(layers),
        };
        let above: Vec<_> = layers.iter().map(|it| &it.file).chain([file]).collect();
        match below(overlay, open, &above, &allowed).map_err(at(overlay))? {
            Some(mut layer) => {
                layer.data = data_of(&layer, &allowed).map_err(at(&layer.named))?;
                layers.push(layer);
            }
            None => return Ok(layers),
        }
    }
}

/// Refuses the qcow2 image `file`, which is at `path`, unless a data file is `given` just if it has
/// one. The guest writes to that file, so the name in the header is never followed.
pub fn check_data_file(path: &Path, file: &File, given: Option<&Path>) -> Result<(), Error> {
    let check = || match (header(file)?.as_ref().map(Header::data_file), given) {
        (Some(Some(name)), None) => {
            let named = (!name.is_empty()).then(|| beside(path, name));
            let real = named.map(|named| named.canonicalize().unwrap_or(named));
            Err(Problem::DataFileNotGiven(real))
        }
        (Some(None), Some(_)) => Err(Problem::NeedlessDataFile),
        _ => Ok(()),
    };
    let image = path.into();
    check().map_err(|problem| Error { image, problem })
}

/// What is no qcow2 image has none, and is for whoever serves it to refuse.
fn header(mut file: &File) -> Result<Option<Header>, Problem> {
    let header = Header::read(|mut bytes| {
        file.rewind()?;
        io::copy(&mut file.take(bytes.len() as u64), &mut bytes).map(drop)
    });
    header.map_err(Problem::Unreadable)
}

/// Where a name in the header of `image` leads. `file:` is QEMU's way to say that a path follows.
fn beside(image: &Path, name: &[u8]) -> PathBuf {
    let path = name.strip_prefix(b"file:").unwrap_or(name);
    image.with_file_name(OsStr::from_bytes(path))
}

fn data_of(layer: &Layer, allowed: &[PathBuf]) -> Result<Option<Box<Layer>>, Problem> {
    let header = layer.is_qcow2.then(|| header(&layer.file)).transpose()?;
    match header.flatten().as_ref().and_then(Header::data_file) {
        None => Ok(None),
        Some([]) => Err(Problem::NamelessDataFile),
        Some(name) => admit(&layer.named, name, &[], allowed).map(|it| Some(it.into())),
    }
}

fn below(
    overlay: &Path,
    file: &File,
    above: &[&File],
    allowed: &[PathBuf],
) -> Result<Option<Layer>, Problem> {
    let header = header(file)?;
    let Some(name) = header.as_ref().and_then(Header::backing_name) else {
        return Ok(None);
    };
    let named = beside(overlay, name);
    let is_qcow2 = match header.as_ref().and_then(Header::backing_format) {
        Some(b"raw" | b"file" | b"host_device") => false,
        Some(b"qcow2") => true,
        Some(other) => {
            let format = String::from_utf8_lossy(other).chars().take(32).collect();
            return Err(Problem::OtherFormat(named, format));
        }
        None => return Err(Problem::NoFormat(named)),
    };
    admit(overlay, name, above, allowed).map(|layer| Some(Layer { is_qcow2, ..layer }))
}

/// Opens a file that the header of `image` names, as a raw one, if it is allowed.
fn admit(
    image: &Path,
    name: &[u8],
    above: &[&File],
    allowed: &[PathBuf],
) -> Result<Layer, Problem> {
    let named = beside(image, name);
    let missing = |cause| Problem::Missing(named.clone(), cause);
    let real = named.canonicalize().map_err(missing)?;
    let found = real.metadata().map_err(missing)?;
    if above.len() == MAX_DEPTH || above.iter().any(|file| same(file, &found)) {
        return Err(Problem::Endless);
    }
    if !found.is_file() && !found.file_type().is_block_device() {
        let cause = "it is neither a regular file nor a block device";
        return Err(missing(io::Error::other(cause)));
    }
    // A device node is a link of sorts: an unpacked archive can hold one for any disk of the host.
    let allows = |path: &PathBuf| *path == real || found.is_file() && real.starts_with(path);
    if !allowed.iter().any(allows) {
        return Err(Problem::NotAllowed(real));
    }
    let file = open_without_links(&real).map_err(missing)?;
    if !same(&file, &found) {
        let cause = "it was replaced while being opened";
        return Err(missing(io::Error::other(cause)));
    }
    Ok(Layer {
        name: OsStr::from_bytes(name).to_owned(),
        named,
        real,
        is_qcow2: false,
        data: None,
        file,
    })
}

fn same(file: &File, other: &Metadata) -> bool {
    let identity = |file: &Metadata| (file.dev(), file.ino());
    file.metadata()
        .is_ok_and(|own| identity(&own) == identity(other))
}

/// Fails if a link has been put into the path since it was resolved. `openat2` would do this in
/// one call, but systemd's `RestrictSUIDSGID` refuses that to the units.
fn open_without_links(real: &Path) -> io::Result<File> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
    let as_folder = flags | OFlag::O_PATH | OFlag::O_DIRECTORY;
    let mut parts = real.strip_prefix("/").unwrap_or(real).iter();
    let name = parts.next_back().unwrap_or_default();
    let mut folder = open("/", as_folder, Mode::empty())?;
    for part in parts {
        folder = openat(&folder, part, as_folder, Mode::empty())?;
    }
    Ok(openat(&folder, name, flags | OFlag::O_RDONLY, Mode::empty())?.into())
}
