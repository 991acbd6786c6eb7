//! A switch's port to the host, through a tap.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use khv_client::sys;
use khv_transport::Wake;
use nix::errno::Errno;
use nix::poll::PollFlags;

use crate::header::{HEADER, MAX_FRAME};
use crate::switch::{Forwarder, Member, Plug, Sink, Sources};
use crate::traffic::Batch;
use crate::{Error, Result, Switch, TapOptions, Traffic, Wire, error};

/// A tap that is a port of a switch. It may send from any address that no guest has.
#[derive(Debug)]
pub struct Uplink {
    wire: Wire,
    plug: Arc<Plug>,
    transmitted: Traffic,
}

impl Uplink {
    /// Opens the tap as [`Wire::tap`] does, with one queue. It gets the switch's frames at once,
    /// and the switch gets the tap's during [`run`](Self::run).
    pub fn open(switch: &Switch, options: &TapOptions) -> Result<Self> {
        let wire = Wire::tap(&TapOptions {
            pairs: 1,
            ..*options
        })?;
        if wire.required_mac().is_some() {
            let problem = format!("the macvtap {wire} takes frames for only one guest");
            return Err(Error::invalid(problem).remedy("give a switch a tap, or a --bridge"));
        }
        let set_up = || {
            wire.set_offloads(wire.offloads())?;
            let port = wire.port(0).ok_or(io::ErrorKind::Unsupported)?;
            port.as_fd().try_clone_to_owned()
        };
        let cannot = |error| error::cannot(&format!("set up {wire}"), error, "name another tap");
        let member = Member::new(Sources::Any, Sink::Tap(set_up().map_err(cannot)?));
        member.set_offloads(wire.offloads());
        Ok(Self {
            plug: Arc::new(switch.join(member, None)?),
            wire,
            transmitted: Traffic::default(),
        })
    }

    /// The tap.
    pub fn wire(&self) -> &Wire {
        &self.wire
    }

    /// Frames from the switch to the tap. They have no limits.
    pub fn received(&self) -> &Traffic {
        &self.plug.member.received
    }

    /// Frames from the tap to the switch. They have no limits.
    pub fn transmitted(&self) -> &Traffic {
        &self.transmitted
    }

    /// How many frames came from the tap with a guest's address.
    pub fn forged(&self) -> u64 {
        self.plug.member.forged()
    }

    /// Forwards the tap's frames until it is deleted. It needs a thread of its own.
    pub fn run(&self) {
        let Sink::Tap(tap) = &self.plug.member.sink else {
            return;
        };
        let mut forwarder = Forwarder::new(self.plug.clone(), 0, HEADER);
        // A byte longer than any frame, so that one that was cut off shows as too long.
        let mut buffer = vec![0; HEADER + MAX_FRAME + 1];
        loop {
            let (mut batch, mut wake) = (Batch::new(&self.transmitted), Wake::default());
            while batch.admits(&mut wake) {
                match nix::unistd::read(tap, &mut buffer) {
                    Ok(len) => {
                        let mut frames = [&buffer[..len]].into_iter();
                        forwarder.forward(&mut frames, &mut batch, &mut wake);
                    }
                    Err(Errno::EAGAIN | Errno::EINTR) => break,
                    // The tap has consumed a frame that it could not describe.
                    Err(Errno::EINVAL) => batch.dropped(),
                    Err(error) => {
                        let wire = &self.wire;
                        tracing::warn!(
                            "{wire} is gone ({error}); restart the switch to get it back"
                        );
                        return forwarder.publish();
                    }
                }
            }
            forwarder.publish();
            drop(batch);
            sys::poll_one(tap, PollFlags::POLLIN, None);
        }
    }
}
