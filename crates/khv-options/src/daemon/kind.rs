//! The kinds of device that a guest's file can have.

use std::sync::{Arc, OnceLock};

use clap::{ArgMatches, Command, Parser};
use khv_client::{Error, ErrorKind, Result};

use super::{Keys, Options, attach, balloon, console, disk, net, pci, rng, vsock};

/// The kinds of device, in the order in which they get their slots.
pub static KINDS: [Kind; 10] = [
    Kind::new::<disk::Options>("disk", "khv-blk")
        .main("path", "path")
        .always("path")
        .many(),
    Kind::new::<net::Options>("net", "khv-net")
        .main("tap", "tap")
        .many(),
    Kind::new::<vsock::Options>("vsock", "khv-vsock").main("uds_path", "uds_path"),
    Kind::new::<console::Options>("console", "khv-console"),
    Kind::new::<console::Options>("uart", "khv-console").always("uart"),
    Kind::new::<rng::Options>("rng", "khv-rng"),
    Kind::new::<balloon::Options>("balloon", "khv-balloon"),
    Kind::new::<attach::Options>("share", "khv-attach")
        .main("path", "share")
        .always("share")
        .many(),
    Kind::new::<attach::Options>("vhost_user", "khv-attach")
        .main("path", "vhost_user")
        .always("vhost_user")
        .many(),
    Kind::new::<disk::Options>("cloud_init", "khv-blk")
        .main("path", "cloud_init")
        .always("cloud_init"),
];

/// A PCI function that the guest owns. It has no table, as the key `device` brings it.
pub static FUNCTION: Kind = Kind::new::<pci::Options>("function", "khv-pci")
    .main("address", "function")
    .many();

/// A kind of device, and the daemon that serves it.
#[derive(Debug)]
pub struct Kind {
    /// The name of its table in guest.toml.
    pub table: &'static str,
    /// Its daemon.
    pub program: &'static str,
    /// Whether a guest may have several.
    pub many: bool,
    /// The key that a single value stands for, as in `disk = "root.img"`, and that key's field.
    main: Option<(&'static str, &'static str)>,
    /// A flag that every device of this kind has. The flags that conflict with it are no keys.
    always: Option<&'static str>,
    command: fn() -> Command,
    options: fn(&ArgMatches) -> Result<Arc<dyn Options>>,
    keys: OnceLock<Keys>,
}

impl Kind {
    const fn new<O: Options + Parser>(table: &'static str, program: &'static str) -> Self {
        Self {
            table,
            program,
            many: false,
            main: None,
            always: None,
            command: O::command,
            options: |matches| match O::from_arg_matches(matches) {
                Ok(options) => Ok(Arc::new(options)),
                Err(error) => Err(Error::wrap(ErrorKind::Invalid, error)),
            },
            keys: OnceLock::new(),
        }
    }

    const fn main(mut self, key: &'static str, field: &'static str) -> Self {
        self.main = Some((key, field));
        self
    }

    const fn always(mut self, field: &'static str) -> Self {
        self.always = Some(field);
        self
    }

    const fn many(mut self) -> Self {
        self.many = true;
        self
    }

    /// The kind that a file calls `table`.
    pub fn named(table: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.table == table)
    }

    /// Its daemon's whole command line.
    pub fn command(&self) -> Command {
        (self.command)()
    }

    /// The key that a single value stands for, if it has one.
    pub fn main_key(&self) -> Option<&'static str> {
        self.main.map(|(key, _)| key)
    }

    /// The keys of its table.
    pub fn keys(&self) -> &Keys {
        let always = ["guest", self.always.unwrap_or("guest")];
        self.keys
            .get_or_init(|| Keys::new(self.command(), &always, self.main))
    }

    /// The start of the command that serves such a device to `guest`.
    pub fn start_of_command(&self, guest: &str) -> Vec<String> {
        let always = self
            .always
            .filter(|_| self.main.is_none())
            .map(|flag| format!("--{flag}"));
        [self.program.into()]
            .into_iter()
            .chain(always)
            .chain(["--guest".into(), guest.into()])
            .collect()
    }

    /// Reads a whole command as the daemon would. An error completes "this disk ...".
    pub fn parse(&self, command: &[String]) -> Result<Arc<dyn Options>> {
        (self.options)(&self.keys().parse(command)?)
    }
}

impl PartialEq for Kind {
    fn eq(&self, other: &Self) -> bool {
        self.table == other.table
    }
}
