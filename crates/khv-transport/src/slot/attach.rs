//! Taking a slot through `/dev/khvN`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use khv_abi::ioctl::{self, Bind, Request, Status};
use khv_abi::pages::{MESSAGE_CONFIG, SLOT_SIZE};
use khv_abi::traits::{TRAIT_LEGACY_VIRTIO, TRAIT_VIRTIO_PCI};
use khv_abi::window::WINDOW_BARS;
use khv_abi::{MAX_QUEUES, MAX_SLOTS};
use khv_client::{Context, GuestNode};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryMmap};

use super::page::Page;
use super::pci_state::Bus;
use super::{Slot, State};
use crate::area::Area;
use crate::{Error, History, Memory, Result, Signal};

/// The ioctls that [`Slot::adopt`] makes.
pub const ADOPTION_IOCTLS: [u32; 2] = [Status::NUMBER, Bind::NUMBER];

impl Slot {
    /// Takes slot `slot` of `guest`; or else the one that has this `identity`, or a free one.
    ///
    /// The identity names the device, such as `blk:/srv/root.img`, so that a restarted daemon finds
    /// its slot. This waits a few seconds for a predecessor that is still dying.
    pub fn open(guest: u32, slot: Option<u32>, identity: &str) -> Result<Self> {
        Self::attach(guest, slot, identity).context(|| format!("cannot attach to guest {guest}"))
    }

    fn attach(guest: u32, slot: Option<u32>, identity: &str) -> Result<Self> {
        if let Some(slot) = slot.filter(|&slot| slot as usize >= MAX_SLOTS) {
            return Err(Error::invalid(format!("there is no slot {slot}"))
                .remedy(format!("slots are numbered from 0 to {}", MAX_SLOTS - 1)));
        }
        let node = GuestNode::open(guest)?;
        let (file, memory_file) = (node.file().clone(), node.reopen()?.file().clone());
        let (attached, status) = (node.attach(slot, identity)?, node.status()?);
        if status.shared_size == 0 {
            return Err(Error::invalid("it is sealed, and shares no memory")
                .remedy("create it with --shared-memory"));
        }
        let idle = !khv_client::State::of(&status).is_active();
        let history = match attached.resumed != 0 && !idle {
            true => History::Running,
            false => History::Fresh,
        };
        Self::map(guest, attached.slot, history, [file, memory_file], &status)
    }

    /// What another process needs to [adopt](Self::adopt) the slot.
    pub fn parts(&self) -> (History, [BorrowedFd<'_>; 2]) {
        (self.history, [self.file.as_fd(), self.memory_file.as_fd()])
    }

    /// Takes over slot `number` of `guest`, which another process has opened and does not serve.
    /// No file is opened, so a sandbox need only allow [`ADOPTION_IOCTLS`].
    pub fn adopt(guest: u32, number: u32, history: History, files: [OwnedFd; 2]) -> Result<Self> {
        let (files, mut status) = (files.map(|fd| Arc::new(fd.into())), Status::default());
        ioctl::call(&files[1], &mut status)
            .doing("query it")
            .and_then(|()| Self::map(guest, number, history, files, &status))
            .context(|| format!("cannot attach to guest {guest}"))
    }

    fn map(
        guest: u32,
        number: u32,
        history: History,
        [file, memory_file]: [Arc<File>; 2],
        status: &Status,
    ) -> Result<Self> {
        let page = Page::map(&memory_file)?;
        let private = status.memory_size - status.shared_size;
        let (base, start) = (status.memory_base + private, ioctl::MAP_MEMORY + private);
        let source = FileOffset::from_arc(memory_file.clone(), start);
        let range = (
            GuestAddress(base),
            status.shared_size as usize,
            Some(source),
        );
        let memory = GuestMemoryMmap::from_ranges_with_files([range]).map_err(io::Error::other);
        let memory = memory.and_then(|memory| Memory::guarded(memory, None));

        let offset = ioctl::MAP_SLOTS + u64::from(number) * SLOT_SIZE;
        let pages = Area::map(&file, offset, SLOT_SIZE as usize, None).doing("map the slot")?;
        let bound = |what, index| {
            let signal = Signal::new().doing("create an eventfd")?;
            let fd = signal.as_fd().as_raw_fd();
            ioctl::call(&file, &mut Bind { what, index, fd })
                .doing("bind an eventfd to the slot")?;
            Ok::<_, Error>(signal)
        };
        let bus = || {
            Ok::<_, Error>(Bus {
                bars: status.window_base + u64::from(WINDOW_BARS),
                files: page.files(),
                messages: (0..=MESSAGE_CONFIG)
                    .map(|index| bound(ioctl::BIND_MESSAGE, index))
                    .collect::<Result<_>>()?,
            })
        };
        let state = State::new(pages);
        Ok(Self {
            guest,
            number,
            memory: memory.doing("map the guest's memory")?,
            memory_file,
            memory_range: (base, status.shared_size),
            memory_offset: start,
            sealed: private != 0,
            legacy: page.has_trait(TRAIT_LEGACY_VIRTIO),
            bus: page
                .has_trait(TRAIT_VIRTIO_PCI)
                .then(bus)
                .transpose()?
                .map(Box::new),
            notes: state.notes(),
            history,
            state,
            announced: Signal::new().doing("create an eventfd")?,
            control: bound(ioctl::BIND_CONTROL, 0)?,
            interrupts: [
                bound(ioctl::BIND_INTERRUPT, 0)?,
                bound(ioctl::BIND_INTERRUPT, 1)?,
            ],
            notifies: (0..MAX_QUEUES)
                .map(|queue| bound(ioctl::BIND_NOTIFY, queue))
                .collect::<Result<_>>()?,
            file,
        })
    }

    /// The number and the identity of each other slot of the guest that has a device or a daemon.
    pub fn neighbours(&self) -> Vec<(u32, String)> {
        let mut status = Status::default();
        // It fails only for a guest that has been destroyed, and so has no slots.
        let _ = ioctl::call(&self.memory_file, &mut status);
        let slots = (0..).zip(
            status
                .slots
                .iter()
                .map(|it| khv_client::sys::text(&it.identity)),
        );
        slots
            .filter(|(number, identity)| *number != self.number && !identity.is_empty())
            .collect()
    }

    /// The notifies of a device with `count` queues.
    pub(super) fn notifies(&self, count: u16) -> Result<&[Signal]> {
        self.notifies.get(..count.into()).ok_or_else(|| {
            Error::invalid(format!(
                "cannot attach to guest {}: the device has {count} queues",
                self.guest
            ))
            .remedy(format!(
                "a slot carries at most {MAX_QUEUES}; ask for fewer"
            ))
        })
    }
}
