//! An io_uring that can only read, write and flush the files of one disk.
//!
//! A batch takes one system call, and completions are read from shared memory. The kernel serves
//! cached reads inside that call.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use io_uring::register::Restriction;
use io_uring::types::{Fixed, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};

use super::{DEPTH, Tag, Task};
use crate::command::Action;
use crate::image::ImageFile;

/// The ring's only files are the image, these two, and those that hold the data. They stay open
/// until its last request has ended, even after `kill -9`, and a successor waits for two of them:
/// the image with its lock, and a KHV guest's slot.
const FLUSH_FILE: Fixed = Fixed(1);
const HELD: Fixed = Fixed(2);
const FIRST_DATA_FILE: u32 = 3;

const REGISTER_FILES_UPDATE: u8 = 6;

const OPERATIONS: [u8; 5] = [
    opcode::Read::CODE,
    opcode::Readv::CODE,
    opcode::Write::CODE,
    opcode::Writev::CODE,
    opcode::Fsync::CODE,
];

/// The most tasks that one system call hands over.
const BATCH: u32 = 64;

pub(super) struct Uring {
    ring: IoUring,
}

impl Uring {
    /// See [`FlushRecord::flush`](crate::image::FlushRecord::flush) for why each ring has a file of
    /// its own to flush through, and runs one flush at a time.
    pub fn new(image: &ImageFile, data: &[&ImageFile], flush_file: &File) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_r_disabled().setup_cqsize(DEPTH as u32);
        // Completions need not interrupt a thread that polls for them (Linux 5.19).
        let ring = (builder
            .clone()
            .setup_coop_taskrun()
            .setup_taskrun_flag()
            .build(BATCH))
        .or_else(|_| builder.build(BATCH))?;
        let kernel = ring.submitter();
        let mut probe = Probe::new();
        kernel.register_probe(&mut probe)?;
        if !OPERATIONS
            .iter()
            .all(|&operation| probe.is_supported(operation))
        {
            return Err(io::ErrorKind::Unsupported.into());
        }
        let mut files = vec![image.file().as_raw_fd(), flush_file.as_raw_fd(), -1];
        files.extend(data.iter().map(|it| it.file().as_raw_fd()));
        kernel.register_files(&files)?;
        // seccomp does not see what a ring does.
        let mut restrictions = Vec::from(OPERATIONS.map(Restriction::sqe_op));
        restrictions.push(Restriction::sqe_flags_required(
            squeue::Flags::FIXED_FILE.bits(),
        ));
        restrictions.push(Restriction::register_op(REGISTER_FILES_UPDATE));
        kernel.register_restrictions(&mut restrictions)?;
        kernel.register_enable_rings()?;
        Ok(Self { ring })
    }

    /// Queues a flush, or a read or a write at `offset` of data file number `file`. Returns false if
    /// the kernel has no room for it.
    pub fn push(&mut self, tag: Tag, task: &Task, file: usize, offset: u64) -> bool {
        let (file, vectors) = (Fixed(FIRST_DATA_FILE + file as u32), task.vectors());
        let (len, count) = (task.command.len as u32, vectors.len() as u32);
        let entry = match (task.command.action, vectors) {
            (Action::Read, [one]) => opcode::Read::new(file, one.iov_base.cast(), len)
                .offset(offset)
                .build(),
            (Action::Write, [one]) => opcode::Write::new(file, one.iov_base.cast(), len)
                .offset(offset)
                .build(),
            (Action::Read, _) => opcode::Readv::new(file, vectors.as_ptr(), count)
                .offset(offset)
                .build(),
            (Action::Write, _) => opcode::Writev::new(file, vectors.as_ptr(), count)
                .offset(offset)
                .build(),
            (Action::Flush, _) => opcode::Fsync::new(FLUSH_FILE)
                .flags(FsyncFlags::DATASYNC)
                .build(),
            (Action::Discard | Action::Zero { .. }, _) => return false,
        };
        if self.ring.submission().is_full() {
            self.submit();
        }
        // SAFETY: a task's memory stays valid until its outcome is reported.
        unsafe { self.ring.submission().push(&entry.user_data(tag as u64)) }.is_ok()
    }

    fn needs_kernel(&mut self) -> bool {
        let queue = self.ring.submission();
        !queue.is_empty() || queue.taskrun()
    }

    /// Hands what is queued to the kernel, and lets it post what has finished.
    pub fn submit(&mut self) {
        if self.needs_kernel() {
            // This fails only for lack of memory. The entries stay queued for the next try.
            let _ = self.ring.submit();
        }
    }

    /// A task that has finished, with the count of its bytes or the negated error number.
    pub fn pop(&mut self) -> Option<(Tag, i32)> {
        let entry = self.ring.completion().next()?;
        Some((entry.user_data() as Tag, entry.result()))
    }

    /// Whether `submit` or `pop` has something to do. It makes no system call.
    pub fn is_ready(&mut self) -> bool {
        self.needs_kernel() || !self.ring.completion().is_empty()
    }

    /// Sleeps until a task has finished, or a signal has come.
    pub fn wait(&mut self) {
        let _ = self.ring.submit_and_wait(1);
    }

    /// Keeps `file` open for as long as any task can outlive the process.
    pub fn hold_open(&mut self, file: Option<BorrowedFd>) -> io::Result<()> {
        let file = file.map_or(-1, |file| file.as_raw_fd());
        self.ring
            .submitter()
            .register_files_update(HELD.0, &[file])
            .map(drop)
    }
}

/// It is readable when a task has finished.
impl AsFd for Uring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use io_uring::types::Fd;

    use super::*;

    const IMAGE: Fixed = Fixed(FIRST_DATA_FILE);

    #[test]
    fn the_ring_refuses_other_operations_and_other_files() {
        let (file, image) = ImageFile::for_test(&[]);
        let mut engine = Uring::new(&image, &[&image], file.as_file()).unwrap();
        let mut run = |entry| {
            // SAFETY: the entries below point to nothing.
            unsafe { engine.ring.submission().push(&entry).unwrap() };
            engine.ring.submit_and_wait(1).unwrap();
            engine.ring.completion().next().unwrap().result()
        };

        assert_eq!(run(opcode::Fsync::new(IMAGE).build()), 0);
        assert_eq!(
            run(opcode::Fsync::new(Fd(file.as_raw_fd())).build()),
            -nix::libc::EACCES
        );
        assert_eq!(
            run(opcode::SyncFileRange::new(IMAGE, 0).build()),
            -nix::libc::EACCES
        );
    }
}
