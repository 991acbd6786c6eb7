//! An entropy daemon whose settings each try one thing that its sandbox should prevent.

use std::ffi::CString;
use std::io;
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use khv_daemon::{Daemon, Dialer, Flags, Result, Sandbox, bail};
use nix::fcntl::AT_FDCWD;
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, mprotect};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use nix::unistd::{UnlinkatFlags, unlinkat};

#[derive(clap::Parser)]
#[command(name = "probe")]
struct Arguments {
    /// System calls to let through seccomp, so that Landlock is seen on its own
    #[arg(long, value_delimiter = ',')]
    allow: Vec<libc::c_long>,
    #[arg(long)]
    connect_under: Option<PathBuf>,
    /// Dial this path, and PATH_ followed by any number
    #[arg(long)]
    dial: Option<String>,
    #[arg(long)]
    io_uring: bool,
    #[arg(long, default_value_t = 0)]
    coats: u64,
    #[command(flatten)]
    daemon: Flags,
}

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result == -1 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// The tests look for "(os error N)", which nix's errors do not print.
fn os<T>(result: nix::Result<T>) -> io::Result<T> {
    Ok(result?)
}

fn make_ring() -> io::Result<libc::c_long> {
    let mut parameters = [0u64; 15];
    parameters[1] = 1 << 6; // IORING_SETUP_R_DISABLED
    // SAFETY: the array is as large as `io_uring_params`.
    checked(unsafe { libc::syscall(libc::SYS_io_uring_setup, 2, parameters.as_mut_ptr()) })
}

fn attempt(what: &str, target: &str, ring: libc::c_long) -> Result<()> {
    // SAFETY: the mapping is new.
    let map =
        |access| unsafe { mmap_anonymous(None, NonZeroUsize::MIN, access, MapFlags::MAP_PRIVATE) };
    match what {
        "read" => drop(std::fs::read(target)?),
        "write" => std::fs::write(target, "changed")?,
        "remove" => os(unlinkat(AT_FDCWD, target, UnlinkatFlags::NoRemoveDir))?,
        "tcp" => drop(TcpStream::connect(target)?),
        "stream" => drop(UnixStream::connect(target)?),
        "listen" => drop(UnixListener::bind(target)?),
        "datagram" => drop(UnixDatagram::pair()?.0.send_to(b"x", target)?),
        "seqpacket" => {
            let (kind, flags) = (SockType::SeqPacket, SockFlag::empty());
            let socket = os(socket(AddressFamily::Unix, kind, flags, None))?;
            os(connect(socket.as_raw_fd(), &UnixAddr::new(target)?))?;
        }
        "ring" => drop(make_ring()?),
        "register" => {
            let opcode: u32 = target.parse()?;
            // SAFETY: the call is given no memory.
            checked(unsafe {
                libc::syscall(libc::SYS_io_uring_register, ring, opcode, 0usize, 0)
            })?;
        }
        // SAFETY: signal 0 only asks for permission.
        "signal" => drop(checked(unsafe { libc::kill(target.parse()?, 0) }.into())?),
        // SAFETY: the child does nothing but exit.
        "fork" => unsafe {
            if checked(libc::fork().into())? == 0 {
                libc::_exit(0);
            }
        },
        "exec" => {
            let (path, none) = (CString::new(target)?, [std::ptr::null()]);
            // SAFETY: the path and both lists are terminated.
            unsafe { libc::execve(path.as_ptr(), none.as_ptr(), none.as_ptr()) };
            // The tests name a program that is absent, so this is as far as an exec gets.
            if io::Error::last_os_error().kind() != io::ErrorKind::NotFound {
                bail!(io::Error::last_os_error());
            }
        }
        "map-code" => drop(map(ProtFlags::PROT_EXEC)?),
        // SAFETY: nothing else uses the page.
        "make-code" => unsafe { mprotect(map(ProtFlags::PROT_READ)?, 1, ProtFlags::PROT_EXEC) }?,
        // SAFETY: this request takes no argument.
        "ioctl" => drop(checked(unsafe { libc::ioctl(2, libc::FIONCLEX) }.into())?),
        "log" => (0..1000).for_each(|_| tracing::warn!("the guest says {target}")),
        "debug" => (0..1000).for_each(|_| tracing::debug!("{target}")),
        "panic" => panic!("{target}"),
        _ => bail!("no such attempt"),
    }
    Ok(())
}

fn main() -> ExitCode {
    khv_daemon::main("rng", &["a-feature"], |arguments: Arguments| {
        let mut sandbox = Sandbox::new().syscalls(&arguments.allow);
        if let Some(folder) = arguments.connect_under {
            sandbox = sandbox.connect_under(folder);
        }
        let mut dialer = Dialer::default();
        if let Some(path) = arguments.dial {
            dialer = Dialer::new([&path])?.and_numbered(format!("{path}_").as_ref())?;
            sandbox = sandbox.dial(&dialer);
        }
        let mut ring = -1;
        if arguments.io_uring {
            (ring, sandbox) = (make_ring()?, sandbox.io_uring(&[]));
        }
        Daemon::new(arguments.daemon, "probe")?
            .sandbox(sandbox)
            .setting("paint", |colour| {
                tracing::info!("painted {colour}");
                Ok(())
            })
            .limit(
                "paint-coats",
                arguments.coats,
                khv_units::parse_count_rate,
                |coats| {
                    tracing::info!("painted {coats} coats");
                },
            )
            .action("try", move |text| {
                let (what, target) = text.split_once(' ').unwrap_or((text, ""));
                match what {
                    "dial" => Ok(dialer.stream(target.as_ref()).map(drop)?),
                    _ => attempt(what, target, ring),
                }
            })
            .serve(Arc::new(khv_rng::Rng::new(0)))
    })
}
