//! One connection to a vhost-user backend, as its frontend.

use std::fs::File;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use vhost::vhost_user::message::{BackendReq, VhostUserConfigFlags, VhostUserInflight};
use vhost::vhost_user::{Frontend, VhostUserFrontend, VhostUserProtocolFeatures as Protocol};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};

use crate::device::F_VERSION_1;
use crate::message::F_PROTOCOL_FEATURES;
use crate::message::{Inbox, Mail, NEED_REPLY};
use crate::signal::wait_for;
use crate::slot::Slot;
use crate::{Interest, Layout, Poller, Result, Signal, Watched, error};
use khv_client::Context;

/// How long a backend may take over one exchange, which can include draining a disk.
const PATIENCE: Duration = Duration::from_secs(20);

/// The backend's record of requests in flight, kept for its successor.
pub(super) type Inflight = (VhostUserInflight, File);

pub(super) struct Link {
    frontend: Frontend,
    socket: UnixStream,
    /// On which the backend announces configuration changes.
    channel: Option<UnixStream>,
    inbox: Inbox,
    watches: Vec<Watched<UnixStream>>,
    protocol: Protocol,
    pub features: u64,
    /// How many queues the backend has, if it can say.
    pub queues: Option<u16>,
    pub started: Vec<u16>,
    /// The backend has been set up since it was last reset.
    used: bool,
}

impl Link {
    /// Asks for the number of queues only if `count` is set. `vhost` takes the answer as a limit,
    /// and some network backends count pairs.
    pub fn open(socket: UnixStream, count: bool) -> Result<Self> {
        let copy = socket.try_clone().doing("duplicate a socket")?;
        let (ours, theirs) = UnixStream::pair().doing("create a socket pair")?;
        let mut link = Self {
            frontend: Frontend::from_stream(copy, khv_abi::MAX_QUEUES.into()),
            socket,
            channel: None,
            inbox: Inbox::default(),
            watches: Vec::new(),
            protocol: Protocol::empty(),
            features: 0,
            queues: None,
            started: Vec::new(),
            used: false,
        };
        (link.features, link.protocol, link.queues) = link.talk("negotiate", |frontend| {
            let (features, mut protocol) = (frontend.get_features()?, Protocol::empty());
            if features & F_PROTOCOL_FEATURES != 0 {
                let wanted = Protocol::MQ
                    | Protocol::CONFIG
                    | Protocol::BACKEND_REQ
                    | Protocol::INFLIGHT_SHMFD
                    | Protocol::RESET_DEVICE;
                protocol = frontend.get_protocol_features()? & wanted;
                frontend.set_protocol_features(protocol)?;
            }
            frontend.set_owner()?;
            if protocol.contains(Protocol::BACKEND_REQ) {
                frontend.set_backend_request_fd(&theirs)?;
            }
            let queues =
                (count && protocol.contains(Protocol::MQ)).then(|| frontend.get_queue_num());
            Ok((
                features,
                protocol,
                queues.transpose()?.map(|count| count as u16),
            ))
        })?;
        if link.features & F_VERSION_1 == 0 {
            return Err(error::protocol(
                "the backend is legacy only: it lacks VERSION_1".into(),
            ));
        }
        link.channel = link
            .protocol
            .contains(Protocol::BACKEND_REQ)
            .then_some(ours);
        Ok(link)
    }

    /// Runs `exchange`, and cuts it short if the backend hangs: `vhost` retries after a time-out.
    fn talk<T>(
        &mut self,
        action: &str,
        exchange: impl FnOnce(&mut Frontend) -> vhost::Result<T>,
    ) -> Result<T> {
        let (done, waiting) = mpsc::channel::<()>();
        let socket = &self.socket;
        thread::scope(|scope| {
            let watchdog = thread::Builder::new().spawn_scoped(scope, move || {
                let late = waiting.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout);
                late && socket.shutdown(Shutdown::Both).is_ok()
            });
            let watchdog = watchdog.doing("start a thread")?;
            let result = exchange(&mut self.frontend);
            drop(done);
            result.map_err(|error| {
                error::protocol(match watchdog.join() {
                    Ok(true) => format!(
                        "cannot {action}: the backend has not answered in {PATIENCE:?}; \
                         is it serving another frontend?"
                    ),
                    _ => format!("cannot {action}: {error}"),
                })
            })
        })
    }

    /// Makes `poller` readable when [`listen`](Self::listen) has something to do.
    pub fn watch(&mut self, poller: &Poller) -> Result<()> {
        let sockets = [&self.socket].into_iter().chain(&self.channel);
        let watch = |socket: &UnixStream| poller.watch(socket.try_clone()?, 0, Interest::READ);
        let watches: Result<_, _> = sockets.map(watch).collect();
        self.watches = watches.doing("watch the backend's socket")?;
        Ok(())
    }

    /// Takes what the backend has sent unasked, and says whether its configuration has changed.
    pub fn listen(&mut self) -> Result<bool> {
        let fds = [
            Some(self.socket.as_fd()),
            self.channel.as_ref().map(AsFd::as_fd),
        ];
        let [gone, spoke] = wait_for(fds, Some(Duration::ZERO)).doing("poll the backend")?;
        if gone {
            return Err(error::protocol(
                "the backend has closed its connection".into(),
            ));
        }
        let Some(channel) = self.channel.as_ref().filter(|_| spoke) else {
            return Ok(false);
        };
        let message = match self.inbox.receive(channel)? {
            Mail::Message(message) => message,
            Mail::Pending => return Ok(false),
            // A backend that has nothing to announce may close the channel.
            Mail::Closed => {
                self.channel = None;
                self.watches.truncate(1);
                return Ok(false);
            }
        };
        let changed = message.request == u32::from(BackendReq::CONFIG_CHANGE_MSG);
        if message.flags & NEED_REPLY != 0 {
            let reply = message.reply(&u64::from(!changed).to_ne_bytes());
            reply.send(channel).doing("answer the backend")?;
        }
        Ok(changed)
    }

    /// Reads from offset 0, since libvhost-user's backends ignore the offset.
    pub fn read_config(&mut self, config: &mut Vec<u8>) -> Result<()> {
        let (flags, len) = (VhostUserConfigFlags::empty(), config.len() as u32);
        let action = format!("read {len} bytes of the backend's configuration space");
        *config = self
            .talk(&action, |frontend| {
                frontend.get_config(0, len, flags, config)
            })?
            .1;
        Ok(())
    }

    pub fn write_config(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.talk("write to the configuration space", |frontend| {
            frontend.set_config(offset as u32, VhostUserConfigFlags::empty(), data)
        })
    }

    /// Does what comes before the first ring. Guest addresses stand in for a VMM's own.
    pub fn prepare(
        &mut self,
        slot: &Slot,
        features: u64,
        (queues, size): (u16, u16),
        inflight: &mut Option<Inflight>,
    ) -> Result<()> {
        let features = features | self.features & F_PROTOCOL_FEATURES;
        let tracks = self.protocol.contains(Protocol::INFLIGHT_SHMFD);
        let (base, len) = slot.memory_range;
        self.used = true;
        self.talk("set the backend up", |frontend| {
            frontend.set_features(features)?;
            if tracks && inflight.is_none() {
                let wanted = VhostUserInflight::new(0, 0, queues, size);
                *inflight = Some(frontend.get_inflight_fd(&wanted)?);
            }
            if let Some((area, file)) = inflight.as_ref().filter(|_| tracks) {
                frontend.set_inflight_fd(area, file.as_raw_fd())?;
            }
            frontend.set_mem_table(&[VhostUserMemoryRegionInfo {
                guest_phys_addr: base,
                memory_size: len,
                userspace_addr: base,
                mmap_offset: slot.memory_offset,
                mmap_handle: slot.memory_file.as_raw_fd(),
            }])?;
            Ok(())
        })
    }

    pub fn start_ring(
        &mut self,
        slot: &Slot,
        queue: u16,
        layout: Layout,
        kick: &Signal,
    ) -> Result<()> {
        let copy = |signal: &Signal| signal.to_event_fd().doing("duplicate an eventfd");
        let (kick_fd, call_fd) = (copy(kick)?, copy(slot.call(queue))?);
        let base = layout.used_index(&slot.memory).unwrap_or(0);
        let addresses = VringConfigData {
            queue_max_size: layout.size,
            queue_size: layout.size,
            desc_table_addr: layout.descriptors,
            avail_ring_addr: layout.available,
            used_ring_addr: layout.used,
            ..VringConfigData::default()
        };
        let (index, enables) = (queue.into(), self.features & F_PROTOCOL_FEATURES != 0);
        self.talk("start a queue", |frontend| {
            frontend.set_vring_num(index, layout.size)?;
            frontend.set_vring_base(index, base)?;
            frontend.set_vring_addr(index, &addresses)?;
            frontend.set_vring_call(index, &call_fd)?;
            frontend.set_vring_kick(index, &kick_fd)?;
            if enables {
                frontend.set_vring_enable(index, true)?;
            }
            // Its reply shows that all of the above has been taken.
            frontend.get_features()
        })?;
        self.started.push(queue);
        // A kick or an interrupt may have been lost with a predecessor.
        kick.raise();
        if base != 0 {
            slot.call(queue).raise();
        }
        Ok(())
    }

    pub fn stop_ring(&mut self, queue: u16) -> Result<()> {
        if self.started.contains(&queue) {
            self.started.retain(|&other| other != queue);
            self.talk("stop a queue", |frontend| {
                frontend.get_vring_base(queue.into())
            })?;
        }
        Ok(())
    }

    pub fn stop_rings(&mut self) -> Result<()> {
        self.started
            .clone()
            .into_iter()
            .try_for_each(|queue| self.stop_ring(queue))
    }

    /// Keeps the connection, since some backends exit with it.
    pub fn reset(&mut self) -> Result<()> {
        self.stop_rings()?;
        if std::mem::take(&mut self.used) && self.protocol.contains(Protocol::RESET_DEVICE) {
            self.talk("reset the backend", Frontend::reset_device)?;
        }
        Ok(())
    }
}
