//! Outliving a mapping whose file has shrunk, or whose guest has been destroyed.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, compiler_fence};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{io, mem, ptr};

use nix::libc;
use std::num::NonZero;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

use crate::Signal;

/// Room for two memory tables of the 509 regions that vhost-user allows, four times over.
const CAPACITY: usize = 4096;

/// Sequentially consistent throughout. The store of `len` pairs with the handler's load of it.
struct Entry {
    start: AtomicUsize,
    /// 0 while the entry is free.
    len: AtomicUsize,
    alarm: AtomicI32,
    tripped: AtomicBool,
}

static ENTRIES: [Entry; CAPACITY] = [const {
    Entry {
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        alarm: AtomicI32::new(0),
        tripped: AtomicBool::new(false),
    }
}; CAPACITY];
/// How many entries have tripped. While none has, nobody needs to look at them.
static TRIPPED: AtomicUsize = AtomicUsize::new(0);
static CLAIMING: Mutex<()> = Mutex::new(());
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Turns `SIGBUS` in one mapping into a flag: the whole mapping becomes private zeros, and the
/// access carries on. Faults elsewhere go to the handler that was installed before.
#[derive(Debug)]
pub struct FaultGuard {
    entry: usize,
    _alarm: Option<Signal>,
}

impl FaultGuard {
    /// Guards `len` bytes at `start`. A fault also raises `alarm`.
    ///
    /// # Safety
    ///
    /// The range must be a whole mapping that outlives the guard, and whose users can bear its
    /// contents turning to zeros at any time.
    pub unsafe fn new(start: *mut u8, len: usize, alarm: Option<Signal>) -> io::Result<Self> {
        let _claiming = CLAIMING.lock().unwrap_or_else(PoisonError::into_inner);
        PREVIOUS.get_or_init(install);
        let free = ENTRIES.iter().position(|entry| entry.len.load(SeqCst) == 0);
        let index = free.ok_or_else(|| io::Error::other(format!("over {CAPACITY} mappings")))?;
        let entry = &ENTRIES[index];
        let fd = alarm.as_ref().map_or(-1, |alarm| alarm.as_fd().as_raw_fd());
        entry.alarm.store(fd, SeqCst);
        entry.tripped.store(false, SeqCst);
        entry.start.store(start as usize, SeqCst);
        entry.len.store(len, SeqCst);
        Ok(Self {
            entry: index,
            _alarm: alarm,
        })
    }

    /// Whether the mapping has faulted. Ask after reading, before trusting what was read.
    #[inline]
    pub fn tripped(&self) -> bool {
        any_tripped() && ENTRIES[self.entry].tripped.load(SeqCst)
    }
}

impl Drop for FaultGuard {
    fn drop(&mut self) {
        let entry = &ENTRIES[self.entry];
        let tripped = entry.tripped.swap(true, SeqCst);
        entry.len.store(0, SeqCst);
        TRIPPED.fetch_sub(tripped.into(), SeqCst);
    }
}

#[inline]
pub(crate) fn any_tripped() -> bool {
    // The handler runs on the thread that faults, between the access and this look.
    compiler_fence(SeqCst);
    TRIPPED.load(Relaxed) != 0
}

fn install() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and `on_fault` is async-signal-safe.
    unsafe {
        let (mut action, mut previous): (libc::sigaction, _) = mem::zeroed();
        action.sa_sigaction = on_fault as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut previous);
        previous
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`.
    let address = unsafe { (*info).si_addr() } as usize;
    let mut guarded = None;
    // Two memory tables can share a mapping, and then each has an entry for it.
    for entry in &ENTRIES {
        let (len, start) = (entry.len.load(SeqCst), entry.start.load(SeqCst));
        // A second look at the length rules out an entry that changed hands in between.
        if address.wrapping_sub(start) >= len || entry.len.load(SeqCst) != len {
            continue;
        }
        guarded = Some((start as *mut c_void, len));
        if !entry.tripped.swap(true, SeqCst) {
            TRIPPED.fetch_add(1, SeqCst);
        }
        let alarm = entry.alarm.load(SeqCst);
        if alarm >= 0 {
            // SAFETY: the guard keeps the eventfd open.
            unsafe { libc::eventfd_write(alarm, 1) };
        }
    }
    // After the flags, so that no thread reads the zeros without also seeing those.
    if let Some((start, len)) = guarded {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
        if NonZero::new(len).is_some_and(|len| {
            // SAFETY: the guard's creator allowed this range to be replaced.
            unsafe { mmap_anonymous(NonZero::new(start.addr()), len, access, flags) }.is_ok()
        }) {
            return;
        }
    }
    type Action = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    match PREVIOUS.get() {
        Some(previous)
            if previous.sa_flags & libc::SA_SIGINFO != 0 && previous.sa_sigaction > 1 =>
        {
            // SAFETY: SA_SIGINFO says that the handler has this type.
            let action: Action = unsafe { mem::transmute(previous.sa_sigaction) };
            action(signal, info, context);
        }
        // The access faults again on return, and then meets the earlier disposition.
        // SAFETY: it was the disposition before.
        Some(previous) => _ = unsafe { libc::sigaction(signal, previous, ptr::null_mut()) },
        None => {}
    }
}
