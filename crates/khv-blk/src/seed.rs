//! The disk of `--cloud-init`: a FAT file system in which cloud-init's NoCloud source finds its data.
//!
//! User data holds secrets, so the disk is made in this process's memory and has no name.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::AsRawFd;

use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use khv_blk::Disk;
use khv_client::{Context, GuestRef, Result, paths};
use khv_daemon::json;
use khv_options::disk::Options;
use khv_options::user_data;
use nix::sys::memfd::{MFdFlags, memfd_create};

const LABEL: [u8; 11] = *b"CIDATA     ";
const SERIAL: &str = "cloud-init";
/// For the file system's tables, the meta-data, and the ends of clusters. Unused room takes no memory.
const SPARE: u64 = 1 << 20;

/// Makes and opens the disk that `options` ask for.
pub fn open(options: &Options) -> Result<Disk> {
    let path = options.file();
    let user_data = user_data::read(path).context(|| format!("the user data {path:?}"))?;
    let files = [
        ("meta-data", meta_data(options)?.into()),
        ("user-data", user_data),
    ];
    let image = image(&files).doing("make the disk for cloud-init")?;

    let mut config = options.config.clone();
    config.read_only = true;
    config.serial = Some(SERIAL.into());
    // A successor makes the same bytes, but in another file.
    config.switch_image = true;
    Disk::open(format!("/proc/self/fd/{}", image.as_raw_fd()), &config)
}

/// JSON, which is YAML too, so that a name such as `no` stays text.
fn meta_data(options: &Options) -> Result<String> {
    let name = match (&options.host_name, options.daemon.guest_ref()?) {
        (Some(name), _) => Some(name.clone()),
        (None, Some(GuestRef::Name(name))) => Some(name),
        (None, Some(GuestRef::Number(number))) => paths::name_of(number),
        (None, None) => None,
    };
    // A new ID makes cloud-init set the guest up again, with new SSH host keys. So the ID does not
    // depend on the user data, nor on the number that the guest happens to get.
    let usual = name.as_ref().map_or("khv".into(), |it| format!("khv-{it}"));
    let mut data = json!({ "instance-id": options.instance_id.as_ref().unwrap_or(&usual) });
    if let Some(name) = name {
        let name = name.as_str().replace('_', "-");
        data["local-hostname"] = name.trim_end_matches(['-', '.']).into();
    }
    Ok(format!("{data}\n"))
}

fn image(files: &[(&str, Vec<u8>)]) -> io::Result<File> {
    let mut image = File::from(memfd_create(SERIAL, MFdFlags::MFD_CLOEXEC)?);
    let size: u64 = files.iter().map(|(_, bytes)| bytes.len() as u64).sum();
    image.set_len((size + SPARE).next_multiple_of(SPARE))?;
    fatfs::format_volume(&image, FormatVolumeOptions::new().volume_label(LABEL))?;
    image.rewind()?;
    let volume = FileSystem::new(&image, FsOptions::new())?;
    for (name, bytes) in files {
        let mut file = volume.root_dir().create_file(name)?;
        file.write_all(bytes)?;
        file.flush()?;
    }
    volume.unmount()?;
    Ok(image)
}
