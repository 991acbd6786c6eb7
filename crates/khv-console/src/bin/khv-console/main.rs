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

use khv_client::{Error, paths};
use khv_console::{Console, Line, Port, Uart};
use khv_daemon::{Daemon, Result, Sandbox, Value, anyhow, bail, json};
use khv_options::console::Options;
use khv_transport::Signal;
use khv_transport::slot::Serial;
use nix::libc;

use crate::outlet::Outlet;

/// The word of the slot's keepsake that is set once the ports' files belong to this guest. A UART
/// keeps its registers in the one before.
const HAS_FILES: usize = 1;
const LAST_SLOT: u32 = 15;

/// A socket's path: the one that is given, or else the usual one for this name.
fn socket(options: &Options, given: &Option<PathBuf>, name: &str) -> Result<PathBuf> {
    match (given, options.daemon.guest()?, options.daemon.socket_path()) {
        (Some(path), ..) => Ok(path.clone()),
        (_, Some(guest), _) => Ok(paths::run_dir(guest).join(name)),
        (.., Some(socket)) => Ok(socket.with_added_extension(name)),
        _ => bail!(
            Error::invalid(format!("there is no path for {name:?}"))
                .remedy("give --listen PATH, and --port NAME=PATH")
        ),
    }
}

fn main() -> ExitCode {
    khv_daemon::main("console", &[], run)
}

fn run(mut options: Options) -> Result<()> {
    // Such a guest has its UART apart from its slots, and looks for its first disk in slot 0.
    if let Some(guest) = options
        .daemon
        .guest()?
        .filter(|_| options.uart && options.listen.is_none())
        && Serial::is_console_of(guest).unwrap_or(false)
    {
        options.daemon.slot.get_or_insert(LAST_SLOT);
    }
    let (kind, daemon) = (options.name(), Daemon::for_options(&options)?);
    let (first, mut named) = (Arc::new(Port::new(options.backlog)?), Vec::new());
    for (name, _) in &options.port {
        named.push((name.clone(), Arc::new(Port::lossless(options.backlog)?)));
    }
    let console = Console::new(first.clone(), named.clone())?;
    console.set_size(options.size.unwrap_or_default());

    let keepsake = daemon.guest().map(|(_, slot)| slot.keepsake());
    let has_files = keepsake.as_ref().map(|words| &words[HAS_FILES]);
    let is_new = has_files.is_some_and(|word| word.load(SeqCst) == 0);
    let open =
        |name: &str, path: PathBuf, port| Outlet::open(name, &path, port, options.pty, is_new);
    let path = socket(&options, &options.listen, kind)?;
    let mut outlets = vec![open(kind, path, first.clone())?];
    for ((name, port), (_, path)) in named.into_iter().zip(&options.port) {
        let path = socket(&options, path, &format!("port-{name}"))?;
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

    let served = if options.uart {
        let (_, slot) = daemon
            .guest()
            .ok_or_else(|| anyhow!("--uart needs --guest"))?;
        let has_rival = slot.neighbours().iter().any(|(_, it)| it.starts_with(kind));
        match slot.serial(has_rival)? {
            Some(serial) => daemon.serve_serial(serial, Line(first)),
            None => {
                let uart = Uart::new(first, slot.interrupt(), slot.keepsake());
                daemon.serve_uart(uart)
            }
        }
    } else {
        daemon
            .setting("size", move |text| {
                resized.set_size(text.parse()?);
                Ok(())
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
