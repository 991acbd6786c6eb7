//! Every key of a guest's file. A device's keys are its daemon's flags.

use self::Type::*;
use super::disks::SERIAL_LEN;

/// What a key takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    /// True gives the flag, and false leaves it out.
    Flag,
    /// A truth that the flag takes as `on` or `off`.
    Switch,
    /// A whole number within these bounds.
    Number(u64, u64),
    Size,
    ByteRate,
    CountRate,
    Time,
    /// `off`, `always` or a time.
    PollTime,
    Choice(&'static [&'static str]),
    /// A path, from the file's folder if it is relative.
    Path,
    /// One path or an array of them, each with a flag of its own.
    Paths,
    /// Text of at most so many bytes.
    Text(usize),
    /// Like text, with nothing that would split a kernel argument.
    Word(usize),
    /// An array of texts, each with a flag of its own.
    Texts,
    /// Like texts, each of the form `NAME=PATH` or `NAME`.
    NamedPaths,
    /// A list such as `2,3`, or an array of numbers.
    Ids,
    Mac,
    /// A name or a number, as for `khv attach --type`.
    VirtioId,
}

/// One key of a device's table.
#[derive(Debug, PartialEq, Eq)]
pub struct Key {
    /// Its name. The flag has `-` for `_`.
    pub name: &'static str,
    pub(crate) takes: Type,
}

const fn key(name: &'static str, takes: Type) -> Key {
    Key { name, takes }
}

/// A kind of device, and the daemon that serves it.
#[derive(Debug, PartialEq, Eq)]
pub struct Kind {
    /// The name of its table.
    pub table: &'static str,
    /// The daemon, and its first arguments.
    pub command: &'static [&'static str],
    /// Its own keys. The first may stand for the whole table, as in `disk = "root.img"`.
    pub(crate) keys: &'static [Key],
    /// Where the first key is `path`, the flag that takes it.
    pub(crate) path_flag: &'static str,
    /// At least one of these keys must be given.
    pub(crate) needs: &'static [&'static str],
    /// Whether a guest may have several.
    pub(crate) many: bool,
}

impl Kind {
    /// All keys of its table.
    pub fn keys(&self) -> impl Iterator<Item = &'static Key> + Clone {
        self.keys.iter().chain(DAEMON_KEYS)
    }

    /// The flag that a key becomes, if it is for the daemon.
    pub(crate) fn flag(&self, key: &Key) -> Option<String> {
        match key.name {
            "mount" => None,
            "path" => Some(format!("--{}", self.path_flag)),
            name => Some(format!("--{}", name.replace('_', "-"))),
        }
    }
}

/// The keys at the top of a file, besides the devices.
pub const GUEST_KEYS: &[&str] = &[
    "name",
    "number",
    "harts",
    "max_harts",
    "hart_ids",
    "memory",
    "memory_base",
    "cluster",
    "min_memory",
    "sealed",
    "shared_memory",
    "device",
    "trusted",
    "kernel",
    "flat",
    "initrd",
    "append",
    "on_reboot",
    "on_crash",
    "stop_timeout",
];

/// What people who come from other tools write, and our word for it.
pub(crate) const SYNONYMS: &[(&str, &str)] = &[
    ("cpus", "harts"),
    ("vcpus", "harts"),
    ("cores", "harts"),
    ("smp", "harts"),
    ("min_harts", "harts"),
    ("ram", "memory"),
    ("id", "number"),
    ("image", "kernel"),
    ("initramfs", "initrd"),
    ("cmdline", "append"),
    ("bootargs", "append"),
    ("boot_args", "append"),
    ("drive", "disk"),
    ("blk", "disk"),
    ("file", "path"),
    ("socket", "path"),
    ("backing_file", "backing"),
    ("ro", "read_only"),
    ("cid", "guest_cid"),
];

/// Pairs of keys that one device cannot have both of.
pub(crate) const EXCLUSIVE: &[(&str, &str)] = &[
    ("auto", "size"),
    ("user", "tap"),
    ("user", "bridge"),
    ("user", "queues"),
    ("host_loopback", "tap"),
    ("host_loopback", "bridge"),
    ("passt_arg", "tap"),
    ("passt_arg", "bridge"),
];

const DAEMON_KEYS: &[Key] = &[
    key("slot", Number(0, khv_abi::MAX_SLOTS as u64 - 1)),
    key("cpu", Ids),
    key("rt_priority", Number(1, 99)),
    key("poll", PollTime),
    key("lock_memory", Flag),
    key("sandbox", Switch),
    key(
        "log_level",
        Choice(&["off", "error", "warn", "info", "debug", "trace"]),
    ),
];

const QUEUES: Type = Number(1, khv_abi::MAX_QUEUES as u64);
/// A network interface's name.
const INTERFACE: Type = Word(15);

const DISK: Kind = Kind {
    table: "disk",
    command: &["khv-blk"],
    keys: &[
        key("path", Path),
        key("format", Choice(&["raw", "qcow2"])),
        key("backing", Paths),
        key("read_only", Flag),
        key("direct", Flag),
        key("queues", QUEUES),
        key("engine", Choice(&["io-uring", "sync", "mmap"])),
        key("serial", Text(SERIAL_LEN)),
        key("block_size", Size),
        key("physical_block_size", Size),
        key("write_cache", Switch),
        key("discard", Switch),
        key("bps", ByteRate),
        key("iops", CountRate),
        key("lock_timeout", Time),
        key("allow_unlocked", Flag),
    ],
    path_flag: "disk",
    needs: &["path"],
    many: true,
};

const NET: Kind = Kind {
    table: "net",
    command: &["khv-net"],
    keys: &[
        key("tap", INTERFACE),
        key("user", Flag),
        key("bridge", INTERFACE),
        key("mac", Mac),
        key("mtu", Number(68, 65535)),
        key("queues", QUEUES),
        key("host_loopback", Flag),
        key("passt_arg", Texts),
        key("rx_rate", ByteRate),
        key("tx_rate", ByteRate),
        key("rx_packet_rate", CountRate),
        key("tx_packet_rate", CountRate),
    ],
    path_flag: "",
    needs: &["tap", "bridge", "user"],
    many: true,
};

const VSOCK: Kind = Kind {
    table: "vsock",
    command: &["khv-vsock"],
    keys: &[
        key("uds_path", Path),
        key("guest_cid", Number(3, u32::MAX as u64 - 1)),
        key("peer", NamedPaths),
        key("max_connections", Number(1, u32::MAX as u64)),
        key("buffer_size", Size),
    ],
    path_flag: "",
    needs: &["uds_path"],
    many: false,
};

pub(crate) const CONSOLE: Kind = Kind {
    table: "console",
    command: &["khv-console"],
    keys: &[
        key("backlog", Size),
        key("pty", Flag),
        key("port", NamedPaths),
        key("size", Word(11)),
    ],
    path_flag: "",
    needs: &[],
    many: false,
};

const UART: Kind = Kind {
    table: "uart",
    command: &["khv-console", "--uart"],
    keys: &[key("backlog", Size), key("pty", Flag)],
    ..CONSOLE
};

const RNG: Kind = Kind {
    table: "rng",
    command: &["khv-rng"],
    keys: &[key("rate", ByteRate)],
    ..CONSOLE
};

pub(crate) const BALLOON: Kind = Kind {
    table: "balloon",
    command: &["khv-balloon"],
    keys: &[
        key("auto", Flag),
        key("size", Size),
        key("headroom", Size),
        key("deflate_on_oom", Switch),
        key("stats_interval", Time),
    ],
    ..CONSOLE
};

const SHARE: Kind = Kind {
    table: "share",
    command: &["khv", "attach"],
    keys: &[
        key("path", Path),
        key("tag", Word(36)),
        key("mount", Word(200)),
        key("read_only", Flag),
        key("cache", Choice(&["auto", "always", "never"])),
    ],
    path_flag: "share",
    ..DISK
};

const VHOST_USER: Kind = Kind {
    table: "vhost_user",
    command: &["khv", "attach"],
    keys: &[
        key("path", Path),
        key("type", VirtioId),
        key("queues", QUEUES),
        key("tag", Word(36)),
        key("mac", Mac),
        key("config_size", Number(0, 256)),
    ],
    path_flag: "vhost-user",
    needs: &["path"],
    many: true,
};

/// The kinds of device, in the order in which they get their slots.
pub const DEVICES: &[Kind] = &[
    DISK, NET, VSOCK, CONSOLE, UART, RNG, BALLOON, SHARE, VHOST_USER,
];
