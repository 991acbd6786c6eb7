//! The control queue (virtio 1.3, 5.1.6.5). QEMU serves its own; a KHV guest's is served here.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use khv_transport::slot::Keepsake;
use khv_transport::{Activation, Handler, Queue, Reader, Wake};
use virtio_bindings::virtio_net::*;

use crate::header::{Offloads, bit};
use crate::state::State;

pub(crate) struct Control {
    state: Arc<State>,
    features: u64,
    most_pairs: u16,
    /// The number of pairs, or 0 if it has not been written yet; then the offloads' feature bits.
    keepsake: Option<Keepsake>,
    pairs: u16,
    offloads: u64,
}

impl Control {
    pub fn new(
        state: Arc<State>,
        most_pairs: u16,
        keepsake: Option<Keepsake>,
        activation: &Activation,
    ) -> Self {
        let features = activation.features;
        let kept = keepsake.as_ref().filter(|_| activation.resumed);
        let (pairs, offloads) = match kept.map(|words| [0, 1].map(|word| words[word].load(Relaxed)))
        {
            Some([pairs, offloads]) if pairs != 0 => {
                ((pairs as u16).clamp(1, most_pairs), offloads & features)
            }
            _ => (1, features),
        };
        let control = Self {
            state,
            features,
            most_pairs,
            keepsake,
            pairs,
            offloads,
        };
        control.apply();
        control
    }

    fn apply(&self) {
        if let Some(words) = &self.keepsake {
            words[1].store(self.offloads, Relaxed);
            // Last, for a successor after a crash in between.
            words[0].store(self.pairs.into(), Release);
        }
        self.state.allow_pairs(self.pairs);
        self.state
            .set_offloads(Offloads::from_features(self.offloads));
    }

    /// `None` refuses the command.
    fn obey(&mut self, mut request: Reader) -> Option<()> {
        let has = |feature| self.features & bit(feature) != 0;
        match request.read_array()?.map(u32::from) {
            [VIRTIO_NET_CTRL_MQ, VIRTIO_NET_CTRL_MQ_VQ_PAIRS_SET] if has(VIRTIO_NET_F_MQ) => {
                let pairs = u16::from_le_bytes(request.read_array()?);
                self.pairs = (1..=self.most_pairs).contains(&pairs).then_some(pairs)?;
            }
            [
                VIRTIO_NET_CTRL_GUEST_OFFLOADS,
                VIRTIO_NET_CTRL_GUEST_OFFLOADS_SET,
            ] if has(VIRTIO_NET_F_CTRL_GUEST_OFFLOADS) => {
                let offloads = u64::from_le_bytes(request.read_array()?);
                let negotiated = self.features & Offloads::ALL.receive_features();
                self.offloads = (offloads & !negotiated == 0).then_some(offloads)?;
            }
            [VIRTIO_NET_CTRL_ANNOUNCE, VIRTIO_NET_CTRL_ANNOUNCE_ACK] => {}
            _ => return None,
        }
        self.apply();
        Some(())
    }
}

impl Handler for Control {
    fn process(&mut self, queues: &mut [Queue], _: &mut Wake) -> io::Result<()> {
        while let Some(chain) = queues[0].pop() {
            let status = self
                .obey(chain.reader())
                .map_or(VIRTIO_NET_ERR, |()| VIRTIO_NET_OK);
            let written = chain.writer().write(&[status as u8])?;
            queues[0].complete(chain, written as u32);
        }
        Ok(())
    }
}
