//! The io_uring engine, for raw images on disks.
//!
//! A batch takes one system call, and completions are read from shared memory. The kernel serves
//! cached reads inside that call. It would hand buffered writes to a thread on most file systems,
//! so we do those ourselves, like anything else that is unusual: unaligned, short or unsupported.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::{io, mem};

use io_uring::register::Restriction;
use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};

use super::{Action, Command, DEPTH, IoEngine, Store, Tag, share};
use crate::buffers::Buffers;
use crate::image::{FlushRecord, ImageFile};

/// The ring's only files. They stay open until its last request has ended, even after `kill -9`,
/// and a successor waits for two of them: the image with its lock, and a KHV guest's slot.
const IMAGE: Fixed = Fixed(0);
const FLUSH_FILE: Fixed = Fixed(1);
const HELD: Fixed = Fixed(2);

const REGISTER_FILES_UPDATE: u8 = 6;

const OPERATIONS: [u8; 6] = [
    opcode::Read::CODE,
    opcode::Readv::CODE,
    opcode::Write::CODE,
    opcode::Writev::CODE,
    opcode::Fsync::CODE,
    opcode::Fallocate::CODE,
];

/// The `user_data` of a flush. Every other is a tag.
const FLUSH: u64 = u64::MAX;

struct Slot {
    command: Command,
    /// Keeps its capacity from one request to the next.
    vectors: Vec<libc::iovec>,
}

// SAFETY: the vectors point to guest memory, which belongs to no thread.
unsafe impl Send for Slot {}

pub(crate) struct Uring {
    ring: IoUring,
    image: Arc<ImageFile>,
    flushes: Arc<FlushRecord>,
    slots: Box<[Slot]>,
    /// The requests that the running flush answers. See [`FlushRecord::flush`] for why one runs.
    flushing: Vec<Tag>,
    /// Those that came after it started.
    to_flush: Vec<Tag>,
}

impl Uring {
    pub fn new(
        image: Arc<ImageFile>,
        flushes: Arc<FlushRecord>,
        flush_file: &File,
    ) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_r_disabled();
        // Completions need not interrupt a thread that polls for them (Linux 5.19).
        let ring = (builder
            .clone()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .build(DEPTH as u32))
        .or_else(|_| builder.build(DEPTH as u32))?;
        let kernel = ring.submitter();
        let mut probe = Probe::new();
        kernel.register_probe(&mut probe)?;
        if !OPERATIONS
            .iter()
            .all(|&operation| probe.is_supported(operation))
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        kernel.register_files(&[image.file().as_raw_fd(), flush_file.as_raw_fd(), -1])?;
        // seccomp does not see what a ring does.
        let mut restrictions = Vec::from(OPERATIONS.map(Restriction::sqe_op));
        restrictions.push(Restriction::sqe_flags_required(
            squeue::Flags::FIXED_FILE.bits(),
        ));
        restrictions.push(Restriction::register_op(REGISTER_FILES_UPDATE));
        kernel.register_restrictions(&mut restrictions)?;
        kernel.register_enable_rings()?;
        let slot = |_| Slot {
            command: Command::FLUSH,
            vectors: Vec::with_capacity(1),
        };
        Ok(Self {
            ring,
            image,
            flushes,
            slots: (0..DEPTH).map(slot).collect(),
            flushing: Vec::with_capacity(DEPTH),
            to_flush: Vec::with_capacity(DEPTH),
        })
    }

    /// The ring's form of a command, unless we do better without the ring.
    fn prepare(&mut self, tag: Tag, command: Command, data: Buffers) -> Option<squeue::Entry> {
        let Command {
            action,
            offset,
            len,
            ..
        } = command;
        if action == Action::Flush
            || action == Action::Write && !self.image.is_direct()
            || !self.image.is_aligned(data, offset)
        {
            return None;
        }
        let slot = &mut self.slots[usize::from(tag)];
        slot.command = command;
        slot.vectors.clear();
        slot.vectors.extend(data.pieces());
        let (vectors, count) = (slot.vectors.as_ptr(), slot.vectors.len() as u32);
        let fallocate = |mode| {
            let mode = mode | libc::FALLOC_FL_KEEP_SIZE;
            opcode::Fallocate::new(IMAGE, len)
                .offset(offset)
                .mode(mode)
                .build()
        };
        Some(match (action, &slot.vectors[..]) {
            (Action::Read, [one]) => opcode::Read::new(IMAGE, one.iov_base.cast(), len as u32)
                .offset(offset)
                .build(),
            (Action::Write, [one]) => opcode::Write::new(IMAGE, one.iov_base.cast(), len as u32)
                .offset(offset)
                .build(),
            (Action::Read, _) => opcode::Readv::new(IMAGE, vectors, count)
                .offset(offset)
                .build(),
            (Action::Write, _) => opcode::Writev::new(IMAGE, vectors, count)
                .offset(offset)
                .build(),
            (Action::Zero { may_free: false }, _) => fallocate(libc::FALLOC_FL_ZERO_RANGE),
            _ => fallocate(libc::FALLOC_FL_PUNCH_HOLE),
        })
    }

    /// # Safety
    ///
    /// What the entry points to must stay valid until it completes.
    unsafe fn push(&mut self, entry: squeue::Entry, user_data: u64) {
        // SAFETY: by our own contract.
        let pushed = unsafe { self.ring.submission().push(&entry.user_data(user_data)) };
        pushed.expect("each entry stands for a tag, and the ring has room for all tags");
    }

    /// Holds back a success that must be flushed first.
    fn conclude(
        &mut self,
        tag: Tag,
        command: Command,
        result: io::Result<()>,
    ) -> Option<io::Result<()>> {
        if result.is_ok() && command.durable {
            self.to_flush.push(tag);
            return None;
        }
        Some(result)
    }

    fn needs_kernel(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.taskrun()
    }

    fn finish(&mut self, tag: Tag, code: i32) -> Option<io::Result<()>> {
        let Slot {
            command,
            ref vectors,
        } = self.slots[usize::from(tag)];
        // SAFETY: the request's outcome is not yet known, so its memory is still valid.
        let data = unsafe { Buffers::new(vectors) };
        let result = match code {
            _ if usize::try_from(code) == Ok(data.len()) => Ok(()),
            ..0 if !matches!(
                -code,
                libc::EAGAIN | libc::EINTR | libc::ECANCELED | libc::EINVAL | libc::EOPNOTSUPP
            ) =>
            {
                Err(io::Error::from_raw_os_error(-code))
            }
            _ => Store::Plain.execute(&self.image, command, data),
        };
        self.conclude(tag, command, result)
    }
}

impl IoEngine for Uring {
    unsafe fn start(
        &mut self,
        tag: Tag,
        command: Command,
        data: Buffers,
    ) -> Option<io::Result<()>> {
        let Some(entry) = self.prepare(tag, command, data) else {
            let result = Store::Plain.execute(&self.image, command, data);
            return self.conclude(tag, command, result);
        };
        // SAFETY: the caller keeps the data valid, and the slot stays as it is until `finish`.
        unsafe { self.push(entry, tag.into()) };
        None
    }

    fn submit(&mut self) {
        if self.flushing.is_empty() && !self.to_flush.is_empty() {
            mem::swap(&mut self.flushing, &mut self.to_flush);
            let entry = opcode::Fsync::new(FLUSH_FILE)
                .flags(FsyncFlags::DATASYNC)
                .build();
            // SAFETY: it points to nothing.
            unsafe { self.push(entry, FLUSH) };
        }
        if self.needs_kernel() {
            // This fails only for lack of memory. The entries stay queued for the next try.
            let _ = self.ring.submit();
        }
    }

    fn poll(&mut self, finished: &mut dyn FnMut(Tag, io::Result<()>)) {
        loop {
            self.submit();
            while let Some(entry) = { self.ring.completion().next() } {
                if entry.user_data() == FLUSH {
                    let error =
                        (entry.result() < 0).then(|| io::Error::from_raw_os_error(-entry.result()));
                    let result = self.flushes.judge(error.map_or(Ok(()), Err));
                    self.flushing
                        .drain(..)
                        .for_each(|tag| finished(tag, share(&result)));
                } else if let Some(result) = self.finish(entry.user_data() as Tag, entry.result()) {
                    finished(entry.user_data() as Tag, result);
                }
            }
            if self.to_flush.is_empty() || !self.flushing.is_empty() {
                return;
            }
        }
    }

    fn is_ready(&mut self) -> bool {
        self.needs_kernel() || !self.ring.completion().is_empty()
    }

    fn hold_open(&mut self, file: Option<BorrowedFd>) -> io::Result<()> {
        let file = file.map_or(-1, |file| file.as_raw_fd());
        self.ring
            .submitter()
            .register_files_update(HELD.0, &[file])
            .map(drop)
    }

    fn wait(&mut self) {
        // After a signal the caller polls in vain, and waits again.
        let _ = self.ring.submit_and_wait(1);
    }

    fn completions(&self) -> Option<BorrowedFd<'_>> {
        Some(self.ring.as_fd())
    }
}

#[cfg(test)]
mod tests {
    use io_uring::types::Fd;

    use super::*;
    use crate::image::Access;

    #[test]
    fn the_ring_refuses_other_operations_and_other_files() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let access = Access {
            writable: true,
            direct: false,
        };
        let image = Arc::new(ImageFile::open(file.path(), access).unwrap());
        let flushes = Arc::new(FlushRecord::new(image.clone()));
        let mut engine = Uring::new(image, flushes, file.as_file()).unwrap();
        let mut run = |entry| {
            // SAFETY: the entries below point to nothing.
            unsafe { engine.push(entry, 0) };
            engine.ring.submit_and_wait(1).unwrap();
            engine.ring.completion().next().unwrap().result()
        };

        assert_eq!(run(opcode::Fsync::new(IMAGE).build()), 0);
        assert_eq!(
            run(opcode::Fsync::new(Fd(file.as_raw_fd())).build()),
            -libc::EACCES
        );
        assert_eq!(
            run(opcode::SyncFileRange::new(IMAGE, 0).build()),
            -libc::EACCES
        );
    }
}
