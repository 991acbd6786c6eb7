//! Opening the files of a chain, and refusing those that cannot be served.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use khv_backing::{FirstSector, Header, obstacle};

use super::cache::{Cache, Tables};
use super::chain::Chain;
use super::compressed::Unpacked;
use super::layer::Layer;
use super::layout::{self, Layout, invalid, number};
use super::survey;
use crate::image::{Access, ImageFile};
use crate::{Config, Error, error};

/// Turns direct I/O off for an image whose clusters are smaller than a page or a block. Tables go
/// through the page cache, which must not hold stale data beside them, and two clusters in one
/// block could not be written at the same time.
pub(crate) fn suit_to_clusters(image: &mut ImageFile) -> Result<(), Error> {
    let mut sector: FirstSector = [0; _];
    let read = image.read_some((&mut sector[..]).into(), 0);
    read.map_err(error::io("read", image.path()))?;
    let least = (image.block_alignment()).max(khv_client::sys::page_size() as u64);
    if image.is_direct() && image.is_writable() && number(&sector[20..24]) < least.ilog2().into() {
        image.stop_direct()?;
        let path = image.path().display();
        tracing::info!("{path} has clusters below {least} bytes, so it uses the page cache");
    }
    Ok(())
}

/// Opens the backing files and locks them against writers, and opens the image's data file.
/// It also returns what the image calls its backing file.
pub(super) fn chain(
    top: &Arc<ImageFile>,
    config: &Config,
) -> Result<(Chain, Option<OsString>), Error> {
    let refuse =
        |error: khv_backing::Error| error::image(&error.image, error.to_string(), error.remedy());
    let plain = top.reopen()?;
    let below = khv_backing::follow(top.path(), &plain, &config.backing).map_err(refuse)?;
    let given = config.data_file.as_deref();
    khv_backing::check_data_file(top.path(), &plain, given).map_err(refuse)?;

    let open = |layer: &khv_backing::Layer| {
        let access = Access {
            writable: false,
            direct: config.direct,
        };
        let file = ImageFile::open(&layer.real, access)?;
        if !layer.is(file.file()) {
            let reason = "it was replaced while being opened";
            return Err(error::image(&layer.real, reason, "try again"));
        }
        file.lock(config.lock_timeout).map(|()| Arc::new(file))
    };
    let cache = Cache::new();
    let layer = |depth: usize, file: Arc<ImageFile>, data: Option<Arc<ImageFile>>| {
        file.open_for_tables()?;
        let layout = read_layout(&file, below.get(depth).map(|next| &*next.name))?;
        if layout.geometry.external != data.is_some() {
            return Err(changed(&file, "data file"));
        }
        let data = data.unwrap_or_else(|| file.clone());
        // Another daemon may still be writing the image itself.
        if depth > 0 {
            survey::check(&file, &data, &layout, false).map_err(refusal(&file))?;
        }
        let (cache, depth) = (cache.clone(), depth as u8);
        Ok(Layer::new(&layout, Tables { file, cache, depth }, data))
    };
    let data = given.map(|path| data_file(top, path, config));
    let (mut layers, mut base) = (vec![layer(0, top.clone(), data.transpose()?)?], None);
    for (depth, backing) in (1..).zip(&below) {
        let file = open(backing)?;
        if backing.is_qcow2 {
            let data = backing.data.as_deref().map(open).transpose()?;
            layers.push(layer(depth, file, data)?);
        } else {
            let len = file.len().map_err(error::io("measure", file.path()))?;
            base = Some((file, len));
        }
    }
    let sizes = layers.iter().map(|layer| layer.geometry.cluster_size());
    let chain = Chain {
        unpacked: Unpacked::new(sizes.fold(1, u64::max)),
        layers,
        base,
    };
    Ok((chain, below.first().map(|next| next.name.clone())))
}

fn data_file(
    top: &ImageFile,
    path: &std::path::Path,
    config: &Config,
) -> Result<Arc<ImageFile>, Error> {
    let mut config = config.clone();
    config.direct &= top.is_direct() || top.is_in_memory();
    let file = ImageFile::open_disk(path, &config)?;
    if file.is_writable() != top.is_writable() {
        let reason = format!("its data file {} is read-only", path.display());
        return Err(error::image(top.path(), reason, "add --read-only"));
    }
    file.open_cached().map(|()| Arc::new(file))
}

/// Reads and checks a header, which must name `backing` as its backing file.
pub(super) fn read_layout(file: &ImageFile, backing: Option<&OsStr>) -> Result<Layout, Error> {
    let mut sector: FirstSector = [0; _];
    file.read_cached(&mut sector, 0).map_err(refusal(file))?;
    if let Some((reason, remedy)) = obstacle(&sector) {
        return Err(error::image(file.path(), reason, remedy));
    }
    let layout = Layout::read(file).map_err(refusal(file))?;
    let header = layout::header(file).map_err(refusal(file))?;
    let name = header.as_ref().and_then(Header::backing_name);
    if name.is_none() && number(&sector[8..16]) != 0 && number(&sector[16..20]) != 0 {
        let error = invalid("its backing file's name lies outside its header");
        return Err(refusal(file)(error));
    }
    match name == backing.map(OsStr::as_bytes) {
        true => Ok(layout),
        false => Err(changed(file, "backing file")),
    }
}

pub(super) fn changed(file: &ImageFile, what: &str) -> Error {
    let reason = format!("its {what} has been changed since it was opened");
    error::image(file.path(), reason, "start the daemon again")
}

/// Explains what went wrong in reading a file's header or tables.
pub(super) fn refusal(file: &ImageFile) -> impl Fn(io::Error) -> Error {
    move |error| match error.kind() {
        ErrorKind::UnexpectedEof => error::image(
            file.path(),
            format!("it has been truncated: {error}"),
            "download or copy it again; `qemu-img check` lists what is missing",
        ),
        ErrorKind::InvalidData => error::image(
            file.path(),
            format!("bad qcow2 image: {error}"),
            "examine it with `qemu-img check`",
        ),
        _ => error::io("read", file.path())(error),
    }
}
