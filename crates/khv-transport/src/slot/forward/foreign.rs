//! What the forwarder must know of each kind of device.

use virtio_bindings::virtio_ids::*;

use crate::{Result, error};

/// The feature bits that virtio leaves to each kind of device.
pub(super) const DEVICE_FEATURES: u64 = 0xff_ffff | u64::MAX << 50;

/// What a vhost-user backend does not say about itself.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Foreign {
    /// The virtio device ID.
    pub id: u32,
    /// How many queues the guest sees. By default, as many as the backend has.
    pub queues: Option<u16>,
    /// The largest ring that the guest may use.
    pub queue_size: u16,
    /// The configuration space.
    pub config: Vec<u8>,
    /// Whether `config` is only room for as many bytes of the backend's own.
    pub config_from_backend: bool,
    /// Features that `config` alone implements, such as a MAC address.
    pub(super) added_features: u64,
    /// Features of the backend that the guest is not offered.
    pub(super) hidden_features: u64,
}

impl Foreign {
    /// Any device, with `config_size` bytes of configuration space from the backend.
    pub fn new(id: u32, config_size: usize) -> Self {
        Self {
            id,
            queues: None,
            queue_size: 256,
            config: vec![0; config_size],
            config_from_backend: config_size != 0,
            added_features: 0,
            hidden_features: 0,
        }
    }

    /// A disk.
    pub fn block() -> Self {
        // Secure erase and zones have fields past the 60 bytes that every backend gives.
        Self {
            hidden_features: 1 << 16 | 1 << 17,
            ..Self::new(VIRTIO_ID_BLOCK, 60)
        }
    }

    /// A network card with one pair of queues.
    pub fn net(mac: [u8; 6]) -> Self {
        // Checksum and segmentation offloads and mergeable buffers need only the backend. The rest
        // need a control queue or fields of the configuration space, which a VMM would provide.
        const OFFLOADS: u64 = 0b11 | 0x1ff << 7 | 0b111 << 54;
        Self {
            queues: Some(2),
            config: mac.into(),
            added_features: 1 << 5,
            hidden_features: DEVICE_FEATURES & !OFFLOADS,
            ..Self::new(VIRTIO_ID_NET, 0)
        }
    }

    /// A virtiofs folder, which the guest mounts as `tag`.
    pub fn fs(tag: &str) -> Result<Self> {
        const TAG_SIZE: usize = 36;
        if tag.is_empty() || tag.len() > TAG_SIZE || tag.contains('\0') {
            return Err(error::protocol(format!(
                "the tag {tag:?} is not 1 to {TAG_SIZE} bytes of text"
            )));
        }
        let mut config = tag.as_bytes().to_vec();
        config.resize(TAG_SIZE, 0);
        config.extend(1u32.to_le_bytes());
        Ok(Self {
            // The high-priority queue and one request queue, and so no notification queue.
            queues: Some(2),
            queue_size: 1024,
            config,
            hidden_features: 1,
            ..Self::new(VIRTIO_ID_FS, 0)
        })
    }

    /// The part of a driver's write at `offset` that lies in the backend's configuration space.
    pub(super) fn for_backend<'a>(&self, offset: usize, data: &'a [u8]) -> Option<&'a [u8]> {
        let len = data.len().min(self.config.len().saturating_sub(offset));
        (self.config_from_backend && len != 0).then(|| &data[..len])
    }

    /// The configuration space as the guest sees it. Where that counts queues, it counts no more
    /// than the guest has, since a driver fails if it cannot set up as many as it is told of.
    pub(super) fn config_for(&self, queues: u16) -> Vec<u8> {
        let mut config = self.config.clone();
        let (field, most) = match self.id {
            VIRTIO_ID_BLOCK => (34..36, queues),
            // Each port has a pair of queues, and one more pair controls them.
            VIRTIO_ID_CONSOLE => (4..8, (queues / 2).saturating_sub(1)),
            // The control and the event queue come before the request queues.
            VIRTIO_ID_SCSI => (0..4, queues.saturating_sub(2)),
            _ => return config,
        };
        if let Some(field) = config.get_mut(field) {
            let told = (field.iter().rev()).fold(0, |told, &byte| told << 8 | u32::from(byte));
            field.copy_from_slice(&told.min(most.into()).to_le_bytes()[..field.len()]);
        }
        config
    }
}
