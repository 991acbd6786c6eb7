//! Where KHV's device nodes, sockets, links and programs are.

use std::fs;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};

use crate::{Context, Error, ErrorKind, GuestRef, Name, Result};

/// The node that manages harts and guests.
pub const BOARD_NODE: &str = "/dev/khv";
/// The folder of everything that lasts until the root reboots.
pub const RUN_DIR: &str = "/run/khv";
/// Holds a link from each guest's name to its number.
const NAMES: &str = "/run/khv/names";

/// The node that reaches one guest.
pub fn guest_node(guest: u32) -> PathBuf {
    format!("{BOARD_NODE}{guest}").into()
}

/// The folder of a guest's sockets.
pub fn run_dir(guest: u32) -> PathBuf {
    Path::new(RUN_DIR).join(guest.to_string())
}

/// Where the daemon in a guest's slot listens, unless it is given `--control`.
pub fn control_socket(guest: u32, slot: u32) -> PathBuf {
    run_dir(guest).join(format!("{slot}.sock"))
}

/// Where `khv exec` asks a guest's khv-vsock for a connection from a privileged port.
pub fn privileged_vsock(guest: u32) -> PathBuf {
    run_dir(guest).join("vsock.privileged")
}

/// Where a daemon with this `--socket-path` listens, unless it is given `--control`.
pub fn control_socket_beside(socket_path: &Path) -> PathBuf {
    suffixed(socket_path, ".ctl")
}

/// Where the `khv run` or the unit of a guest listens. It is outside [`run_dir`], which the guest's
/// daemons may write to.
pub fn supervisor_socket(guest: u32) -> PathBuf {
    Path::new(RUN_DIR).join(format!("supervisors/{guest}.sock"))
}

/// Where `khv gdb` listens, unless it is given `--socket`. It too is out of the daemons' reach.
pub fn debugger_socket(guest: u32) -> PathBuf {
    Path::new(RUN_DIR).join(format!("debuggers/{guest}.sock"))
}

/// Where the ports of the switch with this name find it.
pub fn switch_socket(name: &Name) -> PathBuf {
    Path::new(RUN_DIR).join(format!("switches/{name}/socket"))
}

/// `path` with `suffix` added to its last part.
pub fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.to_owned();
    path.as_mut_os_string().push(suffix);
    path
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder(path: &Path) -> &Path {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Refuses a path that does not fit a socket's address, with `spare` more bytes.
pub fn check_socket(path: &Path, spare: usize) -> Result<()> {
    // `sun_path` has 108 bytes, of which the last is a NUL.
    let (len, most) = (path.as_os_str().len(), 107 - spare);
    if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
        return Err(
            Error::invalid(format!("{path:?} names a folder")).remedy("add the socket's name")
        );
    }
    if (1..=most).contains(&len) {
        return Ok(());
    }
    let problem = format!("the path {path:?} has {len} bytes, and can have from 1 to {most}");
    Err(Error::invalid(problem).remedy("give a shorter one"))
}

/// A guest's number. A name is looked up in the links, which needs no access to [`BOARD_NODE`].
pub fn resolve(guest: &GuestRef) -> Result<u32> {
    let name = match guest {
        GuestRef::Number(number) => return Ok(*number),
        GuestRef::Name(name) => name,
    };
    let target = Path::new(NAMES).join(name.as_str()).read_link().ok();
    target
        .and_then(|it| it.to_str()?.parse().ok())
        .ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("no guest is named {name}"))
                .remedy("`khv list` shows the guests")
        })
}

/// A guest's name, as the links have it.
pub fn name_of(guest: u32) -> Option<Name> {
    let entries = fs::read_dir(NAMES).ok()?.flatten();
    let mut names = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    names.find(|name: &Name| resolve(&GuestRef::Name(name.clone())).is_ok_and(|it| it == guest))
}

/// Makes `name`, and no other, lead to `guest`. This also drops what a killed command left.
pub fn link_name(guest: u32, name: Option<&Name>) -> Result<()> {
    let target = PathBuf::from(guest.to_string());
    for entry in fs::read_dir(NAMES).into_iter().flatten().flatten() {
        if fs::read_link(entry.path()).is_ok_and(|to| to == target) {
            let _ = fs::remove_file(entry.path());
        }
    }
    let Some(name) = name else { return Ok(()) };
    let link = Path::new(NAMES).join(name.as_str());
    let _ = fs::remove_file(&link);
    fs::create_dir_all(NAMES)
        .and_then(|()| std::os::unix::fs::symlink(target, &link))
        .context(|| format!("cannot make {}", link.display()))
}

/// Finds a program beside this one, on the `PATH`, or where distributions put helpers.
pub fn find_program(name: &str) -> Result<PathBuf> {
    let own = std::env::current_exe().map(|own| folder(&own).to_owned());
    let path = std::env::var_os("PATH").unwrap_or_default();
    let helpers = ["/usr/libexec", "/usr/lib/qemu"].map(PathBuf::from);
    let folders = (own.into_iter().chain(std::env::split_paths(&path))).chain(helpers);
    let runs = |file: &PathBuf| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    folders.map(|it| it.join(name)).find(runs).ok_or_else(|| {
        Error::new(
            ErrorKind::NotFound,
            format!("the program {name} is not installed"),
        )
        .remedy("put it beside khv, or on the PATH")
    })
}
