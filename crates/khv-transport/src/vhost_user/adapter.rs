//! Any [`Device`](crate::Device) as a `VhostUserBackend`.
//!
//! The backend asks for no worker threads, and its rings only take notes in the [`Session`].

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use vhost::vhost_user::VhostUserProtocolFeatures as Protocol;
use vhost_user_backend::{
    VhostUserBackend, VhostUserDaemon, VringMutex, VringState, VringStateGuard, VringStateMutGuard,
    VringT,
};
use virtio_queue::Error as QueueError;
use vm_memory::{GuestAddressSpace, GuestMemoryAtomic, GuestMemoryMmap};
use vmm_sys_util::epoll::EventSet;

use super::habits::config_offset;
use super::session::{RingSetup, Session, notifier};
use crate::device::read_config;
use crate::signal::event_fd;
use crate::{MAX_QUEUE_SIZE, Result, error};

type Table = GuestMemoryAtomic<GuestMemoryMmap>;

#[derive(Clone)]
pub(super) struct Adapter(Arc<Mutex<Session>>);

thread_local! {
    /// The adapter whose rings are being made, and how many it has. `VringT::new` is told neither.
    static BUILDING: RefCell<Option<(Adapter, usize)>> = const { RefCell::new(None) };
}

impl Adapter {
    pub fn new(session: Session) -> Self {
        Self(Arc::new(Mutex::new(session)))
    }

    pub fn session(&self) -> MutexGuard<'_, Session> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn daemon(&self) -> Result<VhostUserDaemon<Self>> {
        BUILDING.set(Some((self.clone(), 0)));
        let table = Table::new(GuestMemoryMmap::new());
        let daemon = VhostUserDaemon::new("vhost-user".into(), self.clone(), table);
        BUILDING.set(None);
        daemon.map_err(|error| error::protocol(error.to_string()))
    }
}

impl VhostUserBackend for Adapter {
    type Bitmap = ();
    type Vring = Vring;

    fn num_queues(&self) -> usize {
        self.session().rings.len()
    }

    fn max_queue_size(&self) -> usize {
        MAX_QUEUE_SIZE.into()
    }

    fn queues_per_thread(&self) -> Vec<u64> {
        Vec::new()
    }

    fn features(&self) -> u64 {
        self.session().offered_features()
    }

    fn acked_features(&self, features: u64) {
        if let Err(error) = self.session().set_features(features) {
            tracing::warn!("{error}");
        }
    }

    fn protocol_features(&self) -> Protocol {
        let mut features = Protocol::MQ
            | Protocol::REPLY_ACK
            | Protocol::BACKEND_REQ
            | Protocol::CONFIGURE_MEM_SLOTS
            | Protocol::INFLIGHT_SHMFD
            | Protocol::LOG_SHMFD
            | Protocol::RESET_DEVICE;
        // QEMU warns of a backend that offers it for a device with no configuration space.
        let config = self.session().runner.device().config();
        features.set(Protocol::CONFIG, !config.is_empty());
        features
    }

    fn reset_device(&self) {
        self.session().reset();
    }

    fn set_event_idx(&self, _enabled: bool) {}

    fn get_config(&self, offset: u32, size: u32) -> Vec<u8> {
        let (mut session, mut data) = (self.session(), vec![0; size as usize]);
        let device = session.runner.device();
        let config = device.config();
        let offset = config_offset(offset, &config);
        device.config_requested(offset..offset + data.len());
        read_config(&config, offset, &mut data);
        session.config_read = Some(config);
        data
    }

    fn set_config(&self, offset: u32, data: &[u8]) -> io::Result<()> {
        let session = self.session();
        let offset = config_offset(offset, &session.runner.device().config());
        session.write_config(offset, data);
        Ok(())
    }

    fn update_memory(&self, table: Table) -> io::Result<()> {
        let table = GuestMemoryMmap::clone(&table.memory());
        self.session().set_memory(table).map_err(io::Error::other)
    }

    fn stop_vring(&self, queue: u32) -> io::Result<()> {
        let mut session = self.session();
        session.stop_ring(queue as usize);
        // The next start is no longer one that the frontend has asked to have disabled.
        let enabled = &mut session.rings[queue as usize].enabled;
        enabled.take_if(|enabled| !*enabled);
        Ok(())
    }

    fn handle_event(&self, _: u16, _: EventSet, _: &[Vring], _: usize) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone)]
pub(super) struct Vring {
    adapter: Adapter,
    index: usize,
    /// The crate looks at this, and finds a ring with no kick, which it leaves alone.
    idle: VringMutex,
}

impl Vring {
    fn note<T>(&self, change: impl FnOnce(&mut RingSetup) -> T) -> T {
        change(&mut self.adapter.session().rings[self.index])
    }
}

impl<'a> VringStateGuard<'a, Table> for Vring {
    type G = MutexGuard<'a, VringState<Table>>;
}

impl<'a> VringStateMutGuard<'a, Table> for Vring {
    type G = MutexGuard<'a, VringState<Table>>;
}

impl VringT<Table> for Vring {
    fn new(table: Table, max_size: u16) -> Result<Self, QueueError> {
        let idle = VringMutex::new(table, max_size)?;
        BUILDING.with_borrow_mut(|building| {
            let (adapter, count) = building.as_mut().ok_or(QueueError::QueueNotReady)?;
            *count += 1;
            Ok(Self {
                adapter: adapter.clone(),
                index: *count - 1,
                idle,
            })
        })
    }

    fn get_ref(&self) -> MutexGuard<'_, VringState<Table>> {
        self.idle.get_ref()
    }

    fn get_mut(&self) -> MutexGuard<'_, VringState<Table>> {
        self.idle.get_mut()
    }

    /// Only for a reset, or a frontend without protocol features: the relay takes SET_VRING_ENABLE.
    fn set_enabled(&self, enabled: bool) {
        self.note(|ring| ring.enabled = enabled.then_some(true));
    }

    fn set_queue_size(&self, size: u16) {
        self.note(|ring| ring.layout.size = size);
    }

    fn set_queue_info(
        &self,
        descriptors: u64,
        available: u64,
        used: u64,
    ) -> Result<(), QueueError> {
        self.note(|ring| {
            let layout = &mut ring.layout;
            (layout.descriptors, layout.available, layout.used) = (descriptors, available, used);
            ring.placed = true;
        });
        Ok(())
    }

    fn queue_next_avail(&self) -> u16 {
        self.note(|ring| ring.base)
    }

    fn set_queue_next_avail(&self, base: u16) {
        self.note(|ring| ring.base = base);
    }

    fn set_kick(&self, file: Option<File>) {
        let kick = file.map(|file| event_fd(file.into()));
        self.note(|ring| (ring.kick, ring.needs_restart) = (kick, true));
    }

    fn set_call(&self, file: Option<File>) {
        self.note(|ring| (ring.call, ring.call_changed) = (file.map(notifier), true));
    }

    fn set_err(&self, file: Option<File>) {
        self.note(|ring| (ring.error, ring.needs_restart) = (file.map(notifier), true));
    }

    // The workers read the used index and the features for themselves.

    fn queue_used_idx(&self) -> Result<u16, QueueError> {
        Ok(0)
    }

    fn set_queue_next_used(&self, _index: u16) {}

    fn set_queue_event_idx(&self, _enabled: bool) {}

    fn set_queue_ready(&self, _ready: bool) {}

    // The rest is for the crate's worker threads, of which there are none.

    fn add_used(&self, _head: u16, _len: u32) -> Result<(), QueueError> {
        Err(QueueError::QueueNotReady)
    }

    fn signal_used_queue(&self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn enable_notification(&self) -> Result<bool, QueueError> {
        Err(QueueError::QueueNotReady)
    }

    fn disable_notification(&self) -> Result<(), QueueError> {
        Err(QueueError::QueueNotReady)
    }

    fn needs_notification(&self) -> Result<bool, QueueError> {
        Err(QueueError::QueueNotReady)
    }

    fn read_kick(&self) -> io::Result<bool> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
