//! A vhost-user frontend: the part that a VMM plays.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};
use vhost::vhost_user::message::{VhostUserConfigFlags, VhostUserHeaderFlag, VhostUserInflight};
use vhost::vhost_user::{
    FrontendReqHandler, HandlerResult, VhostUserFrontend, VhostUserFrontendReqHandler,
};
use vhost::{VhostBackend, VhostUserDirtyLogRegion, VhostUserMemoryRegionInfo, VringConfigData};

use crate::memory::memfd;
use crate::wait::wait_for_events;
use crate::{DEADLINE, Memory, Protocol, Ring, feature};

/// One bit of the dirty log stands for this many bytes.
const LOG_PAGE: u64 = 4096;

/// What a [`Frontend`] asks for. Of both kinds of feature it takes those that are offered.
#[derive(Clone, Debug)]
pub struct Options {
    /// The device's own feature bits to accept; none by default.
    pub device_features: u64,
    /// The [common bits](feature) to accept; all but LOG_ALL by default.
    pub features: u64,
    /// By default MQ, REPLY_ACK, CONFIG, BACKEND_REQ, LOG_SHMFD and RESET_DEVICE.
    /// Add INFLIGHT_SHMFD to keep an in-flight area across reconnections.
    pub protocol: Protocol,
    /// How many rings; 1 by default.
    pub queues: usize,
    /// The size of each; 256 by default.
    pub queue_size: u16,
    /// Bytes of guest memory; 256 MiB by default.
    pub memory: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            device_features: 0,
            features: feature::VERSION_1
                | feature::PROTOCOL_FEATURES
                | feature::INDIRECT_DESC
                | feature::EVENT_IDX,
            protocol: Protocol::MQ
                | Protocol::REPLY_ACK
                | Protocol::CONFIG
                | Protocol::BACKEND_REQ
                | Protocol::LOG_SHMFD
                | Protocol::RESET_DEVICE,
            queues: 1,
            queue_size: 256,
            memory: 256 << 20,
        }
    }
}

/// What SET_VRING_BASE says when a ring starts. Frontends differ.
#[derive(Clone, Copy, Debug)]
pub enum Base {
    /// The ring's `used.idx`.
    Used,
    /// The ring's `avail.idx`.
    Available,
    /// This index, such as the one that [`Frontend::stop_ring`] returned.
    At(u16),
    /// The message is not sent.
    Omitted,
}

/// A connection to a backend, with the guest's memory and rings.
pub struct Frontend {
    /// Guest memory.
    pub memory: Memory,
    /// The rings, in the device's order. Take them out to drive them from threads.
    pub rings: Vec<Ring>,
    /// The connection itself, for any message that has no method here.
    pub vhost: vhost::vhost_user::Frontend,
    /// The features that the backend offered.
    pub offered: u64,
    /// The features in use.
    pub features: u64,
    /// The protocol features in use.
    pub protocol: Protocol,
    /// The in-flight area, if the backend has given one.
    pub inflight: Option<(VhostUserInflight, File)>,
    options: Options,
    socket: UnixStream,
    config_changes: (Sender<()>, Receiver<()>),
    log: Option<File>,
}

struct ConfigChanges(Sender<()>);

impl VhostUserFrontendReqHandler for ConfigChanges {
    fn handle_config_change(&self) -> HandlerResult<u64> {
        // The test may have finished with its frontend.
        let _ = self.0.send(());
        Ok(0)
    }
}

#[track_caller]
fn dial(path: &Path) -> UnixStream {
    UnixStream::connect(path)
        .unwrap_or_else(|error| panic!("connect to {}: {error}", path.display()))
}

fn speak(socket: &UnixStream) -> vhost::vhost_user::Frontend {
    socket
        .set_read_timeout(Some(DEADLINE))
        .expect("set a time-out");
    vhost::vhost_user::Frontend::from_stream(socket.try_clone().expect("dup"), 256)
}

impl Frontend {
    /// Connects, negotiates and starts every ring.
    #[track_caller]
    pub fn start(path: impl AsRef<Path>, options: Options) -> Self {
        let mut frontend = Self::connect(path, options);
        frontend.start_rings(Base::Used);
        frontend
    }

    /// Connects, negotiates and shares memory, but starts no ring.
    #[track_caller]
    pub fn connect(path: impl AsRef<Path>, options: Options) -> Self {
        Self::over(dial(path.as_ref()), options)
    }

    /// Like [`Frontend::connect`], over a socket that is already connected.
    pub fn over(socket: UnixStream, options: Options) -> Self {
        let mut this = Self {
            memory: Memory::new(options.memory),
            rings: Vec::new(),
            vhost: speak(&socket),
            offered: 0,
            features: 0,
            protocol: Protocol::empty(),
            options,
            socket,
            config_changes: channel(),
            inflight: None,
            log: None,
        };
        this.negotiate();
        // As QEMU does: once, and not after it has reconnected.
        if this.protocol.contains(Protocol::CONFIG) {
            this.config(0, 1);
        }
        this.rings = (0..this.options.queues)
            .map(|_| Ring::new(&this.memory, this.options.queue_size, this.features))
            .collect();
        this
    }

    /// Hangs up, keeping memory and rings as they are.
    pub fn disconnect(&mut self) {
        // Fails only if the backend hung up first.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Connects to a restarted backend, hands it the in-flight area, and resumes every ring.
    #[track_caller]
    pub fn reconnect(&mut self, path: impl AsRef<Path>, base: Base) {
        self.disconnect();
        self.socket = dial(path.as_ref());
        self.vhost = speak(&self.socket);
        self.negotiate();
        self.start_rings(base);
    }

    fn negotiate(&mut self) {
        self.offered = self.vhost.get_features().expect("GET_FEATURES");
        self.features = self.offered & (self.options.features | self.options.device_features);
        self.protocol = Protocol::empty();
        if self.features & feature::PROTOCOL_FEATURES != 0 {
            let offered = self
                .vhost
                .get_protocol_features()
                .expect("GET_PROTOCOL_FEATURES");
            self.protocol = offered & self.options.protocol;
            self.vhost
                .set_protocol_features(self.protocol)
                .expect("SET_PROTOCOL_FEATURES");
        }
        self.vhost.set_owner().expect("SET_OWNER");
        self.want_acks(true);
        if self.protocol.contains(Protocol::BACKEND_REQ) {
            self.open_backend_channel();
        }
        self.set_features(self.features);
        if self.protocol.contains(Protocol::INFLIGHT_SHMFD) {
            self.share_inflight();
        }
        self.share_memory();
    }

    fn share_inflight(&mut self) {
        let wanted =
            VhostUserInflight::new(0, 0, self.options.queues as u16, self.options.queue_size);
        let (area, file) = self.inflight.get_or_insert_with(|| {
            self.vhost
                .get_inflight_fd(&wanted)
                .expect("GET_INFLIGHT_FD")
        });
        self.vhost
            .set_inflight_fd(area, file.as_raw_fd())
            .expect("SET_INFLIGHT_FD");
    }

    /// Asks for a new in-flight area and hands it over, as QEMU does after a reset.
    pub fn renew_inflight(&mut self) {
        self.inflight = None;
        self.share_inflight();
    }

    fn want_acks(&self, wanted: bool) {
        let mut flags = VhostUserHeaderFlag::empty();
        flags.set(
            VhostUserHeaderFlag::NEED_REPLY,
            wanted && self.protocol.contains(Protocol::REPLY_ACK),
        );
        self.vhost.set_hdr_flags(flags);
    }

    fn open_backend_channel(&mut self) {
        let changes = Arc::new(ConfigChanges(self.config_changes.0.clone()));
        let mut handler = FrontendReqHandler::new(changes).expect("socketpair");
        handler.set_reply_ack_flag(self.protocol.contains(Protocol::REPLY_ACK));
        self.vhost
            .set_backend_request_fd(&handler.get_tx_raw_fd())
            .expect("SET_BACKEND_REQ_FD");
        // A thread, as the backend may wait for the reply while the test waits for the backend.
        // The handler holds both ends of its channel, so the main socket tells when to stop.
        let main = self.socket.try_clone().expect("dup");
        std::thread::spawn(move || {
            // SAFETY: `handler` keeps its channel open until this thread ends.
            let channel = unsafe { BorrowedFd::borrow_raw(handler.as_raw_fd()) };
            let mut fds = [
                PollFd::new(channel, PollFlags::POLLIN),
                PollFd::new(main.as_fd(), PollFlags::empty()),
            ];
            while wait_for_events(&mut fds, None)
                && fds[0].any() != Some(false)
                && handler.handle_request().is_ok()
            {}
        });
    }

    /// Sends SET_FEATURES. The rings keep the EVENT_IDX setting that they began with.
    pub fn set_features(&mut self, features: u64) {
        self.features = features;
        self.vhost.set_features(features).expect("SET_FEATURES");
    }

    fn share_memory(&mut self) {
        let region = VhostUserMemoryRegionInfo {
            guest_phys_addr: Memory::BASE,
            memory_size: self.memory.size(),
            userspace_addr: self.memory.pointer(Memory::BASE, 0) as u64,
            mmap_offset: 0,
            mmap_handle: self.memory.file().as_raw_fd(),
        };
        self.vhost.set_mem_table(&[region]).expect("SET_MEM_TABLE");
    }

    /// Starts every ring.
    pub fn start_rings(&mut self, base: Base) {
        (0..self.rings.len()).for_each(|index| self.start_ring(index, base));
    }

    /// Describes, enables and kicks a ring, as it is in memory.
    pub fn start_ring(&mut self, index: usize, base: Base) {
        let ring = &self.rings[index];
        self.vhost
            .set_vring_num(index, ring.layout().size)
            .expect("SET_VRING_NUM");
        let base = match base {
            Base::Used => Some(ring.used_index()),
            Base::Available => Some(ring.available_index()),
            Base::At(base) => Some(base),
            Base::Omitted => None,
        };
        if let Some(base) = base {
            self.vhost
                .set_vring_base(index, base)
                .expect("SET_VRING_BASE");
        }
        self.send_addresses(index);
        self.vhost
            .set_vring_call(index, &ring.call_fd)
            .expect("SET_VRING_CALL");
        // Some backends do not acknowledge this one.
        self.want_acks(false);
        self.vhost
            .set_vring_err(index, &ring.error_fd)
            .expect("SET_VRING_ERR");
        self.want_acks(true);
        self.vhost
            .set_vring_kick(index, &ring.kick_fd)
            .expect("SET_VRING_KICK");
        if self.features & feature::PROTOCOL_FEATURES != 0 {
            self.enable_ring(index, true);
        }
        self.sync();
        self.rings[index].notify();
    }

    fn send_addresses(&self, index: usize) {
        let layout = self.rings[index].layout();
        let host = |address| self.memory.pointer(address, 0) as u64;
        let logging = self.features & feature::LOG_ALL != 0;
        let addresses = VringConfigData {
            queue_max_size: layout.size,
            queue_size: layout.size,
            flags: logging.into(),
            desc_table_addr: host(layout.descriptors),
            used_ring_addr: host(layout.used),
            avail_ring_addr: host(layout.available),
            log_addr: logging.then_some(layout.used),
        };
        self.vhost
            .set_vring_addr(index, &addresses)
            .expect("SET_VRING_ADDR");
    }

    /// Sends SET_VRING_ENABLE.
    pub fn enable_ring(&mut self, index: usize, enabled: bool) {
        self.vhost
            .set_vring_enable(index, enabled)
            .expect("SET_VRING_ENABLE");
    }

    /// Stops a ring, and returns the index of the next request that the backend would have taken.
    pub fn stop_ring(&mut self, index: usize) -> u16 {
        self.vhost.get_vring_base(index).expect("GET_VRING_BASE") as u16
    }

    /// Stops, zeroes and restarts every ring, as when the guest reboots.
    pub fn reboot(&mut self) {
        for index in 0..self.rings.len() {
            self.stop_ring(index);
            self.rings[index].reset(0);
        }
        self.set_features(self.features);
        self.start_rings(Base::At(0));
    }

    /// Returns once the backend has handled every earlier message.
    pub fn sync(&self) {
        self.vhost.get_features().expect("GET_FEATURES");
    }

    /// Reads the device's configuration space.
    pub fn config(&mut self, offset: u32, len: usize) -> Vec<u8> {
        let flags = VhostUserConfigFlags::empty();
        self.vhost
            .get_config(offset, len as u32, flags, &vec![0; len])
            .expect("GET_CONFIG")
            .1
    }

    /// Writes the device's configuration space.
    pub fn set_config(&mut self, offset: u32, bytes: &[u8]) {
        self.vhost
            .set_config(offset, VhostUserConfigFlags::empty(), bytes)
            .expect("SET_CONFIG");
    }

    /// Takes one config-change message; false if none comes within `timeout`.
    pub fn wait_config_change(&self, timeout: Duration) -> bool {
        self.config_changes.1.recv_timeout(timeout).is_ok()
    }

    /// Starts a new, clean dirty log, in the order that QEMU does when a migration begins.
    pub fn start_dirty_log(&mut self) {
        assert!(
            self.protocol.contains(Protocol::LOG_SHMFD),
            "the backend lacks LOG_SHMFD"
        );
        let size = self.memory.end().div_ceil(8 * LOG_PAGE).next_multiple_of(8);
        let log = self.log.insert(memfd("dirty-log", size));
        let region = VhostUserDirtyLogRegion {
            mmap_size: size,
            mmap_offset: 0,
            mmap_handle: log.as_raw_fd(),
        };
        self.vhost
            .set_log_base(0, Some(region))
            .expect("SET_LOG_BASE");
        self.set_features(self.features | feature::LOG_ALL);
        (0..self.rings.len()).for_each(|index| self.send_addresses(index));
        self.sync();
    }

    /// Whether the backend has logged a write to the page that holds `address`.
    pub fn is_dirty(&self, address: u64) -> bool {
        let (log, page) = (self.log.as_ref().expect("a dirty log"), address / LOG_PAGE);
        let mut byte = [0];
        log.read_exact_at(&mut byte, page / 8)
            .expect("read the dirty log");
        byte[0] & 1 << (page % 8) != 0
    }
}

impl Drop for Frontend {
    fn drop(&mut self) {
        self.disconnect();
    }
}
