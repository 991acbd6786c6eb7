//! The console daemon.

mod client;
mod files;
mod outlet;
mod pty;
mod receipt;
mod serve;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};

use khv_console::{Console, Port, Uart, WindowSize};
use khv_daemon::{Daemon, Error, Flags, Result, Sandbox, Value, anyhow, bail, json};
use khv_transport::Signal;
use khv_units::{Size, parse_size};

use crate::outlet::Outlet;

/// The word of the slot's keepsake that is set once the ports' files belong to this guest. A UART
/// keeps its registers in the one before.
const HAS_FILES: usize = 1;

/// Gives a guest a console, which you attach to with `khv console` or any Unix socket client
#[derive(clap::Parser)]
#[command(name = "khv-console", version)]
struct Arguments {
    /// Be a 16550 UART instead of a virtio console
    #[arg(long, requires = "guest")]
    #[arg(conflicts_with_all = ["port", "size", "socket_path", "fd"])]
    uart: bool,

    /// The socket to attach at [default: /run/khv/GUEST/console or uart, or SOCKET-PATH.console]
    #[arg(long, value_name = "PATH")]
    listen: Option<PathBuf>,

    /// Add a port, /dev/virtio-ports/NAME in the guest [default PATH: port-NAME beside the console]
    #[arg(long, value_name = "NAME[=PATH]", value_parser = parse_port)]
    port: Vec<(String, Option<PathBuf>)>,

    /// Also offer each port as a pseudo-terminal, linked at its socket's path plus .pty
    #[arg(long)]
    pty: bool,

    /// How much of each port's output to keep for its readers; on a named port, the guest then waits
    #[arg(long, value_name = "SIZE", default_value = "256K", value_parser = parse_backlog)]
    backlog: usize,

    /// The window size until a client gives one, such as 80x24
    #[arg(long, value_name = "COLUMNSxROWS")]
    size: Option<WindowSize>,

    #[command(flatten)]
    daemon: Flags,
}

fn parse_port(text: &str) -> Result<(String, Option<PathBuf>)> {
    let (name, path) = text
        .split_once('=')
        .map_or((text, None), |(name, path)| (name, Some(path.into())));
    // The name becomes part of a path, here and in the guest.
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    if !(1..=64).contains(&name.len()) || !name.bytes().all(plain) || name.starts_with('.') {
        bail!(
            "a port's name has 1 to 64 letters, digits, dots, dashes and underscores, and no leading dot"
        );
    }
    Ok((name.into(), path))
}

fn parse_backlog(text: &str) -> Result<usize> {
    // Attached clients are served from the backlog too.
    let (least, most) = (4 << 10, 64 << 20);
    match parse_size(text)? {
        size if (least..=most).contains(&size) => Ok(size as usize),
        _ => bail!("a backlog is from {} to {}", Size(least), Size(most)),
    }
}

impl Arguments {
    fn path(&self, given: &Option<PathBuf>, name: &str) -> Result<PathBuf> {
        match (given, self.daemon.guest()?, self.daemon.socket_path()) {
            (Some(path), ..) => Ok(path.clone()),
            (_, Some(guest), _) => Ok(khv_daemon::run_dir(guest).join(name)),
            (.., Some(socket)) => Ok(socket.with_added_extension(name)),
            _ => bail!("there is no path for {name:?}\n  give --listen PATH, and --port NAME=PATH"),
        }
    }
}

fn main() -> ExitCode {
    khv_daemon::main("console", &[], run)
}

fn run(arguments: Arguments) -> Result<()> {
    let kind = if arguments.uart { "uart" } else { "console" };
    let (first, mut named) = (Arc::new(Port::new(arguments.backlog)?), Vec::new());
    for (name, _) in &arguments.port {
        if named.iter().any(|(other, _)| other == name) {
            bail!("two ports are named {name:?}\n  give each a name of its own");
        }
        named.push((name.clone(), Arc::new(Port::lossless(arguments.backlog)?)));
    }
    let console = Console::new(first.clone(), named.clone())?;
    console.set_size(arguments.size.unwrap_or_default());

    let identity = match &arguments.listen {
        Some(path) => format!("{kind}:{}", std::path::absolute(path)?.display()),
        None => kind.into(),
    };
    let daemon = Daemon::new(arguments.daemon.clone(), &identity)?;

    let keepsake = daemon.guest().map(|(_, slot)| slot.keepsake());
    let has_files = keepsake.as_ref().map(|words| &words[HAS_FILES]);
    let is_new = has_files.is_some_and(|word| word.load(SeqCst) == 0);
    let open =
        |name: &str, path: PathBuf, port| Outlet::open(name, &path, port, arguments.pty, is_new);
    let path = arguments.path(&arguments.listen, kind)?;
    let mut outlets = vec![open(kind, path, first.clone())?];
    for ((name, port), (_, path)) in named.into_iter().zip(&arguments.port) {
        let path = arguments.path(path, &format!("port-{name}"))?;
        outlets.push(open(&name, path, port)?);
    }
    has_files.inspect(|word| word.store(1, SeqCst));
    // Its mapping would keep a destroyed guest from going while slow readers hold up the exit.
    drop(keepsake);

    let figures: Vec<_> = outlets.iter().map(Outlet::figures).collect();
    let (shown, resized, followed) = (console.clone(), console.clone(), console.clone());
    let (ending, (finish, finished)) = (Signal::new()?, mpsc::channel::<Vec<Outlet>>());
    let watched = ending.clone();
    let sandbox = Sandbox::new()
        .ioctls(&[libc::TIOCGWINSZ as u32, libc::TIOCOUTQ as u32])
        .syscalls(&[libc::SYS_pread64, libc::SYS_pwrite64, libc::SYS_fallocate]);
    let daemon = daemon
        .sandbox(sandbox)
        .background(move || {
            serve::serve(&mut outlets, &watched, move |size| followed.set_size(size))?;
            finish
                .send(outlets)
                .map_err(|_| anyhow!("the main thread has gone"))
        })
        .stats(move || {
            let ports: Vec<Value> = figures.iter().map(|figures| figures()).collect();
            json!({ "size": shown.size().to_string(), "ports": ports })
        });

    let served = if arguments.uart {
        let (_, slot) = daemon
            .guest()
            .ok_or_else(|| anyhow!("--uart needs --guest"))?;
        let uart = Uart::new(first, slot.interrupt(), slot.keepsake());
        daemon.serve_uart(uart)
    } else {
        daemon
            .setting("size", move |text| {
                text.parse()
                    .map(|size| resized.set_size(size))
                    .map_err(Error::msg)
            })
            .serve(Arc::new(console))
    };
    ending.raise();
    // This fails only if the thread never started.
    if let Ok(outlets) = finished.recv() {
        // Never dropped, so that the ports' files stay locked until the empty ones are removed.
        let outlets = outlets.leak();
        // A guest that has gone has no next daemon to serve its readers.
        serve::finish(outlets, || served.is_err() || khv_daemon::is_told_to_exit())?;
    }
    served
}
