//! What `vhost` 0.18 and `vhost-user-backend` 0.24 lack, made up for in front of them.
//!
//! | they | so the relay |
//! |---|---|
//! | cannot serve a connected socket | passes messages on over a private one |
//! | refuse SET_VRING_ENABLE before SET_FEATURES, where QEMU sends it | takes it |
//! | refuse GET_INFLIGHT_FD and SET_INFLIGHT_FD | answers them |
//! | cannot send a configuration change | keeps the backend's channel |
//! | leave regions added later out of the dirty log | keeps the log |
//! | do not check the addresses in ADD_MEM_REG | checks them |
//! | have no hook after a message | applies each one before the frontend sees its reply |

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use khv_client::sys;
use nix::errno::Errno;
use nix::sys::socket::{
    self as net, AddressFamily, Backlog, MsgFlags, SockFlag, SockType, UnixAddr,
};
use vhost::vhost_user::message::{BackendReq, FrontendReq as Request, MAX_MSG_SIZE};
use vhost::vhost_user::{Listener, VhostUserProtocolFeatures as Protocol};
use vhost_user_backend::{VhostUserBackend, VhostUserDaemon};

use super::adapter::Adapter;
use super::habits;
use super::inflight::Geometry;
use super::session::Session;
use crate::message::{self, HEADER, Inbox, Mail, Message, NEED_REPLY};
use crate::signal::wait_for;
use crate::{Ended, Result, Signal, error};
use khv_client::Context;

/// In the body of SET_VRING_KICK: no descriptor comes, and the backend is to poll.
const NO_FD: u64 = 0x100;
/// How often to look for a worker that is stuck, if the frontend's descriptors can block.
const WATCH: Duration = Duration::from_millis(250);
/// The same if they cannot, since the frontend can change that without a word.
const RARE_WATCH: Duration = Duration::from_secs(10);

pub(super) struct Relay {
    frontend: UnixStream,
    inbox: Inbox,
    adapter: Adapter,
    daemon: VhostUserDaemon<Adapter>,
    /// Leads to `daemon`.
    inner: OwnedFd,
    /// The protocol features that the frontend has accepted.
    protocol: Protocol,
    channel: Option<OwnedFd>,
    last_request: Option<Request>,
}

impl Relay {
    pub fn new(session: Session, frontend: UnixStream) -> Result<Self> {
        let adapter = Adapter::new(session);
        let mut daemon = adapter.daemon()?;
        let (listener, inner) = private_connection().doing("make a private socket")?;
        let started = daemon.start(&mut Listener::from(UnixListener::from(listener)));
        started.map_err(|error| error::protocol(error.to_string()))?;

        let protocol = adapter.protocol_features().bits().to_ne_bytes();
        adapter.session().runner.device().frontend_changed(true);
        let mut relay = Self {
            frontend,
            inbox: Inbox::default(),
            adapter,
            daemon,
            inner,
            protocol: Protocol::empty(),
            channel: None,
            last_request: None,
        };
        // With REPLY_ACK always on behind the relay, each message has exactly one answer.
        for message in [
            Message::new(Request::GET_FEATURES, &[]),
            Message::new(Request::SET_PROTOCOL_FEATURES, &protocol),
        ] {
            relay.pass_on(&message).map_err(error::protocol)?;
        }
        Ok(relay)
    }

    pub fn run(mut self, stop: &Signal) -> Result<Ended> {
        let session = self.adapter.session();
        let (device, alarm) = (session.runner.device().clone(), session.alarm.clone());
        drop(session);
        let changed = device.config_changed();
        // `serve_one` tells a frontend that has not read the configuration as it is now.
        changed.map(Signal::take);
        let mut looked = Instant::now();
        loop {
            let fds = [
                Some(stop.as_fd()),
                Some(alarm.as_fd()),
                changed.map(AsFd::as_fd),
                Some(self.frontend.as_fd()),
            ];
            let may_block = self.adapter.session().may_block();
            let watch = if may_block { WATCH } else { RARE_WATCH };
            let left = watch.saturating_sub(looked.elapsed());
            let ready = wait_for(fds, Some(left)).doing("wait for the frontend")?;
            // By the clock, or a frontend could put it off by talking.
            if looked.elapsed() >= watch {
                self.adapter.session().runner.rescue();
                looked = Instant::now();
            }
            let [stopped, alarmed, reconfigured, readable] = ready;
            if stopped {
                return Ok(Ended::Stopped);
            }
            if alarmed {
                let reason = "the frontend has shrunk a file that it shares as memory";
                return Err(error::protocol(reason.into()));
            }
            if reconfigured && changed.is_some_and(Signal::take) {
                self.announce_config();
            }
            if readable && let Some(ended) = self.serve_one()? {
                return Ok(ended);
            }
        }
    }

    fn announce_config(&self) {
        if let Some(channel) = &self.channel {
            // A frontend that has closed its channel, or left it full, has lost interest.
            let _ = Message::new(BackendReq::CONFIG_CHANGE_MSG, &[]).send(channel);
        }
    }

    /// QEMU reads the configuration once, and not again after it has reconnected. It also ignores
    /// an announcement while its rings are stopped. So one is due when the first ring starts.
    fn announce_unread_config(&self) {
        let session = self.adapter.session();
        let config = session.runner.device().config();
        if session.is_running()
            && self.protocol.contains(Protocol::CONFIG)
            && session.config_read != Some(config)
        {
            self.announce_config();
        }
    }

    fn serve_one(&mut self) -> Result<Option<Ended>> {
        let mut message = match self.inbox.receive(&self.frontend)? {
            Mail::Message(message) => message,
            Mail::Pending => return Ok(None),
            Mail::Closed => {
                if self.last_request == Some(Request::GET_QUEUE_NUM) {
                    habits::explain_departure(&**self.adapter.session().runner.device());
                }
                return Ok(Some(Ended::Disconnected));
            }
        };
        let Ok(request) = Request::try_from(message.request) else {
            return Err(error::protocol(format!(
                "request {} is unknown",
                message.request
            )));
        };
        self.last_request = Some(request);
        tracing::trace!("{request:?} {:02x?}", message.body);
        let (reply, refusal) = match self.handle(request, &mut message) {
            Ok(reply) => (reply, None),
            Err(reason) => (None, Some(reason)),
        };
        let was_running = self.adapter.session().is_running();
        let done = refusal.is_none() && self.adapter.session().apply();
        let acks = self.protocol.contains(Protocol::REPLY_ACK);
        let wants_ack = acks && message.flags & NEED_REPLY != 0 && !has_reply(request);
        let ack = || wants_ack.then(|| message.reply(&u64::from(!done).to_ne_bytes()));
        let sent = reply
            .or_else(ack)
            .map_or(Ok(()), |reply| reply.send(&self.frontend));
        if !was_running {
            self.announce_unread_config();
        }

        match (refusal, sent) {
            (Some(reason), _) => Err(error::protocol(format!("refused {request:?}: {reason}"))),
            (None, Err(error)) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                Ok(Some(Ended::Disconnected))
            }
            (None, sent) => sent.doing("answer the frontend").map(|()| None),
        }
    }

    /// Returns the reply, for a request that has one.
    fn handle(
        &mut self,
        request: Request,
        message: &mut Message,
    ) -> Result<Option<Message>, String> {
        let word = |message: &Message, offset| message.field(offset).map(u64::from_ne_bytes);
        let half = |message: &Message, offset| message.field(offset).map(u32::from_ne_bytes);
        let geometry = |message: &Message| {
            let field = |offset| message.field(offset).map(u16::from_ne_bytes);
            Ok::<_, String>(Geometry::new(field(16)?, field(18)?))
        };
        habits::check_queue(request, message, &**self.adapter.session().runner.device())?;
        match request {
            Request::SET_PROTOCOL_FEATURES => {
                self.protocol = Protocol::from_bits_truncate(word(message, 0)?);
            }
            Request::SET_VRING_ENABLE => {
                let (queue, enable) = (half(message, 0)?, half(message, 4)?);
                self.adapter.session().rings[queue as usize].enabled = Some(enable != 0);
            }
            Request::SET_FEATURES => {
                let ignored = self.adapter.session().runner.device().ignored_features();
                let features = word(message, 0)? & !ignored;
                message.body[..8].copy_from_slice(&features.to_ne_bytes());
                self.pass_on(message)?;
            }
            Request::SET_MEM_TABLE => {
                habits::trim_memory_table(message)?;
                self.pass_on(message)?;
            }
            Request::SET_VRING_ADDR => {
                let passed = self.pass_on(message);
                passed.map_err(|cause| format!("{} ({cause})", habits::UNSHARED))?;
            }
            Request::SET_VRING_KICK if word(message, 0)? & NO_FD != 0 => {
                return Err("a ring needs a kick descriptor".into());
            }
            Request::SET_BACKEND_REQ_FD => self.channel = Some(message.take_file()?),
            Request::GET_INFLIGHT_FD => {
                let (file, len) = geometry(message)?.allocate().map_err(|e| e.to_string())?;
                let mut reply = message.reply(&message.body);
                reply.body[..8].copy_from_slice(&len.to_ne_bytes());
                reply.body[8..16].fill(0);
                reply.files.push(file);
                return Ok(Some(reply));
            }
            Request::SET_INFLIGHT_FD => {
                let (place, geometry) =
                    ((word(message, 8)?, word(message, 0)?), geometry(message)?);
                self.adapter
                    .session()
                    .set_inflight(message.take_file()?, place, geometry)?;
            }
            Request::SET_LOG_BASE => {
                let (len, offset) = (word(message, 0)?, word(message, 8)?);
                self.adapter
                    .session()
                    .set_dirty_log(message.take_file()?, offset, len)?;
                return Ok(Some(message.reply(&message.body)));
            }
            // Frontends read the log when it suits them, and none waits to be told.
            Request::SET_LOG_FD => {}
            Request::ADD_MEM_REG
                if word(message, 16)?.checked_add(word(message, 24)?).is_none() =>
            {
                return Err("the region wraps around the address space".into());
            }
            _ => {
                let body = self.pass_on(message)?;
                return Ok(has_reply(request).then(|| message.reply(&body)));
            }
        }
        Ok(None)
    }

    /// Has the daemon handle `message`, and returns the body of its answer.
    fn pass_on(&mut self, message: &Message) -> Result<Vec<u8>, String> {
        let mut header = Message::new(message.request, &message.body);
        header.flags |= NEED_REPLY;
        let mut answer = vec![0; HEADER + MAX_MSG_SIZE];
        // The daemon reads header and body apart, so each is a packet.
        let mut sent = message::send(&self.inner, &header.header(), &message.files);
        if !message.body.is_empty() {
            sent = sent.and_then(|()| message::send(&self.inner, &message.body, &[]));
        }
        let receive = || net::recv(self.inner.as_raw_fd(), &mut answer[..], MsgFlags::empty());
        let received = sent.and_then(|()| Ok(sys::retry(receive)?));

        let body = answer.get(HEADER..received.unwrap_or(0));
        let is_ack = !Request::try_from(message.request).is_ok_and(has_reply);
        match body {
            Some(body) if !is_ack || body == [0; 8] => Ok(body.to_vec()),
            // The daemon's thread ends at its first error, and returns it.
            _ => {
                let _ = net::shutdown(self.inner.as_raw_fd(), net::Shutdown::Both);
                Err(match self.daemon.wait() {
                    Err(vhost_user_backend::Error::HandleRequest(error)) => error.to_string(),
                    Err(error) => error.to_string(),
                    Ok(()) => "the connection broke".into(),
                })
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.daemon.request_shutdown();
        let _ = self.daemon.wait();
        // Not the session's reset: the in-flight area stays as it is, for the next connection.
        let mut session = self.adapter.session();
        session.runner.reset();
        session.runner.device().frontend_changed(false);
        // Only now, so that a frontend never reconnects while this I/O is in flight.
        let _ = self.frontend.shutdown(std::net::Shutdown::Both);
    }
}

fn has_reply(request: Request) -> bool {
    matches!(
        request,
        Request::GET_FEATURES
            | Request::GET_PROTOCOL_FEATURES
            | Request::GET_QUEUE_NUM
            | Request::GET_VRING_BASE
            | Request::GET_CONFIG
            | Request::GET_MAX_MEM_SLOTS
            | Request::GET_INFLIGHT_FD
            | Request::SET_LOG_BASE
            | Request::SET_DEVICE_STATE_FD
            | Request::CHECK_DEVICE_STATE
    )
}

/// A listener whose only possible connection is the second descriptor.
///
/// Its address is abstract, so no file is touched. Its queue holds one connection, so if ours gets
/// in, no other has. It carries packets, so a sandbox can still forbid stream sockets.
fn private_connection() -> nix::Result<(OwnedFd, OwnedFd)> {
    let socket = |flags| {
        let flags = SockFlag::SOCK_CLOEXEC | flags;
        net::socket(AddressFamily::Unix, SockType::SeqPacket, flags, None)
    };
    for _ in 0..16 {
        let (listener, client) = (socket(SockFlag::empty())?, socket(SockFlag::SOCK_NONBLOCK)?);
        net::bind(listener.as_raw_fd(), &UnixAddr::new_unnamed())?;
        net::listen(&listener, Backlog::new(0)?)?;
        match net::connect(
            client.as_raw_fd(),
            &net::getsockname::<UnixAddr>(listener.as_raw_fd())?,
        ) {
            Err(Errno::EAGAIN) => continue,
            connected => connected?,
        }
        net::shutdown(listener.as_raw_fd(), net::Shutdown::Read)?;
        nix::fcntl::fcntl(&client, nix::fcntl::F_SETFL(nix::fcntl::OFlag::empty()))?;
        return Ok((listener, client));
    }
    Err(Errno::EADDRINUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_private_listener_takes_no_second_connection() {
        let (listener, _ours) = private_connection().unwrap();
        let _accepted = net::accept(listener.as_raw_fd()).unwrap();
        let other = net::socket(
            AddressFamily::Unix,
            SockType::SeqPacket,
            SockFlag::empty(),
            None,
        )
        .unwrap();
        let address = net::getsockname::<UnixAddr>(listener.as_raw_fd()).unwrap();
        assert_eq!(
            net::connect(other.as_raw_fd(), &address),
            Err(Errno::ECONNREFUSED)
        );
    }
}
