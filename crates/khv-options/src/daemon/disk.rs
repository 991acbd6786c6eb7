//! `khv-blk`'s command line.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use khv_backing::{FirstSector, Layer, Problem, RAW_ATTRIBUTE};
use khv_client::{Context, Error, Name, Result, sys};
use khv_units::{parse_byte_rate, parse_count_rate};

use super::{Flags, Resource, user_data};
use crate::library::disk::{Config, Engine, Format};

/// The flags that are about an image, and so mean nothing for a disk that is made in memory.
const FOR_IMAGES: [&str; 17] = [
    "path",
    "format",
    "backing",
    "data_file",
    "read_only",
    "direct",
    "queues",
    "engine",
    "serial",
    "block_size",
    "physical_block_size",
    "write_cache",
    "discard",
    "lock_timeout",
    "allow_unlocked",
    "bps",
    "iops",
];

/// Serves a disk image or a block device as a virtio disk
#[derive(clap::Parser, Clone, Debug)]
#[command(name = "khv-blk", version, long_about = None)]
#[non_exhaustive]
pub struct Options {
    /// The image or block device
    #[arg(long = "disk", value_name = "PATH", visible_alias = "blk-file")]
    #[arg(required = false, required_unless_present = "cloud_init")]
    #[arg(default_value_if("cloud_init", clap::builder::ArgPredicate::IsPresent, "-"))]
    pub path: PathBuf,

    /// How it is opened.
    #[command(flatten)]
    pub config: Config,

    /// Limit the bytes read and written each second, such as 50M
    #[arg(long, value_name = "RATE", default_value = "off", value_parser = parse_byte_rate)]
    pub bps: u64,

    /// Limit the requests each second, such as 10k
    #[arg(long, value_name = "RATE", default_value = "off", value_parser = parse_count_rate)]
    pub iops: u64,

    /// A file of user data for cloud-init. It is served as a read-only disk, made in memory
    #[arg(long, value_name = "FILE", conflicts_with_all = FOR_IMAGES)]
    pub cloud_init: Option<PathBuf>,

    /// The host name that cloud-init is given [default: the guest's name]
    #[arg(long, value_name = "NAME", conflicts_with = "path")]
    pub host_name: Option<Name>,

    /// cloud-init sets the guest up anew whenever this changes [default: from the host name]
    #[arg(long, value_name = "ID", conflicts_with = "path", value_parser = parse_instance_id)]
    pub instance_id: Option<String>,

    /// What every daemon takes.
    #[command(flatten)]
    pub daemon: Flags,
}

impl super::Options for Options {
    fn flags(&self) -> &Flags {
        &self.daemon
    }

    fn identity(&self) -> String {
        // A successor finds its slot however the path is spelt.
        let real = self.file().canonicalize();
        let kind = match self.cloud_init {
            Some(_) => "cloud-init",
            None => "blk",
        };
        let path = real.as_deref().unwrap_or(self.file());
        format!("{kind}:{}", path.display())
    }

    fn check(&self) -> Result<()> {
        self.config.check()?;
        match self.config.queues {
            queues if self.daemon.guest.is_some() && u32::from(queues) > khv_abi::MAX_QUEUES => {
                Err(
                    Error::invalid(format!("cannot have {queues} queues")).remedy(format!(
                        "a slot carries at most {}; ask for fewer",
                        khv_abi::MAX_QUEUES
                    )),
                )
            }
            _ => Ok(()),
        }
    }

    fn resources(&self) -> Result<Vec<Resource>> {
        let image = Resource::Image {
            path: self.file().into(),
            writable: !self.config.read_only && self.cloud_init.is_none(),
        };
        // Opening what is no disk, such as a FIFO, could wait for ever.
        image.check_file()?;
        let serial = self
            .config
            .serial
            .clone()
            .map(|it| Resource::Label("serial", it));
        let data = self.config.data_file.clone().map(|path| Resource::Image {
            path,
            writable: !self.config.read_only,
        });
        let backing = self.backing_files()?.into_iter().flat_map(|mut layer| {
            let data = layer.data.take().map(|data| *data);
            [layer].into_iter().chain(data).map(Resource::Backing)
        });
        let own = [image].into_iter().chain(data).chain(serial);
        Ok(own.chain(backing).collect())
    }

    fn check_contents(&self) -> Result<()> {
        if let Some(path) = &self.cloud_init {
            return user_data::read(path).map(drop);
        }
        let file = File::open(&self.path)?;
        let sector = first_sector(&file)?;
        let is_device = file.metadata()?.file_type().is_block_device();
        let data = File::open(self.config.data_file.as_ref().unwrap_or(&self.path))?;
        let is_marked_raw = sys::fgetxattr(&file, RAW_ATTRIBUTE, &mut [0u8; 0][..]).is_ok();
        match (
            self.config.format,
            khv_backing::recognize(&sector, is_device),
        ) {
            (None, Some(signature)) if !is_marked_raw => Err(signature.refusal()),
            _ if self.config.engine == Some(Engine::Mmap) && !khv_backing::is_in_memory(&data) => {
                Err(
                    Error::invalid("the mmap engine needs an image in memory, as on tmpfs")
                        .remedy("leave the engine out"),
                )
            }
            (Some(Format::Qcow2), _) => {
                check_qcow2(&sector)?;
                let mut below = self.backing_files()?.into_iter().filter(|it| it.is_qcow2);
                below.try_for_each(|layer| {
                    check_qcow2(&first_sector(&File::open(&layer.real)?)?)
                        .context(|| format!("below it, {:?}", layer.real))
                })
            }
            _ if !self.config.backing.is_empty() => {
                Err(Error::invalid("only a qcow2 image has backing files")
                    .remedy("add format = \"qcow2\""))
            }
            _ => Ok(()),
        }
    }
}

/// cloud-init names a folder after it.
fn parse_instance_id(text: &str) -> Result<String> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    match (1..=64).contains(&text.len()) && text.bytes().all(plain) && !text.starts_with('.') {
        true => Ok(text.into()),
        false => Err(
            Error::invalid(format!("{text:?} cannot be an instance's ID")).remedy(
                "give 1 to 64 letters, digits, dots, dashes and underscores, and no leading dot",
            ),
        ),
    }
}

fn first_sector(file: &File) -> Result<FirstSector> {
    let mut sector: FirstSector = [0; _];
    std::io::copy(&mut file.take(sector.len() as u64), &mut &mut sector[..])?;
    Ok(sector)
}

fn check_qcow2(sector: &FirstSector) -> Result<()> {
    khv_backing::obstacle(sector).map_or(Ok(()), |(cause, remedy)| {
        Err(Error::invalid(cause).remedy(remedy))
    })
}

impl Options {
    /// The file that the daemon reads: the image, or else the user data.
    pub fn file(&self) -> &Path {
        self.cloud_init.as_ref().unwrap_or(&self.path)
    }

    fn backing_files(&self) -> Result<Vec<Layer>> {
        if self.config.format != Some(Format::Qcow2) {
            return Ok(Vec::new());
        }
        let allowed = &self.config.backing;
        let (file, data) = (File::open(&self.path)?, self.config.data_file.as_deref());
        // A string of JSON is one of TOML too.
        let quote = |path: &PathBuf| serde_json::Value::from(path.to_string_lossy()).to_string();
        let layers = khv_backing::check_data_file(&self.path, &file, data)
            .and_then(|()| khv_backing::follow(&self.path, &file, allowed));
        layers.map_err(|error| {
            let remedy = match &error.problem {
                Problem::DataFileNotGiven(file) => {
                    let value = file.as_ref().map_or("\"FILE\"".into(), quote);
                    format!("if the guest may read and write that file, give the disk data_file = {value}")
                }
                Problem::NotAllowed(file) => {
                    let files: Vec<_> = allowed.iter().chain([file]).map(quote).collect();
                    let value = match &files[..] {
                        [only] => only.clone(),
                        _ => format!("[{}]", files.join(", ")),
                    };
                    let flag = khv_backing::shell_word(file);
                    format!("if the guest may read that file, give the disk backing = {value}, or give `khv run` --backing {flag}")
                }
                _ => error.remedy(),
            };
            let below = (error.image != self.path).then(|| format!("below it, {:?}: ", error.image));
            Error::invalid(format!("{}{error}", below.unwrap_or_default())).remedy(remedy)
        })
    }
}
