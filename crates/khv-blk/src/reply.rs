//! Giving a request back to the driver with its status.

use std::io::{self, Write};

use khv_transport::{Chain, Queue};
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};

use crate::command::{Action, Command};
use crate::counters::Counters;

/// Counts and completes a request that has been to the storage.
#[inline]
pub(crate) fn finish(
    queue: &mut Queue,
    counters: &Counters,
    chain: Chain,
    command: &Command,
    result: io::Result<()>,
) {
    match result {
        Ok(()) => {
            counters.succeeded(command);
            let read = if command.action == Action::Read {
                command.len as usize
            } else {
                0
            };
            complete(queue, chain, VIRTIO_BLK_S_OK, read);
        }
        Err(error) => {
            counters.errors.add(1);
            tracing::error!("cannot {command}: {error}");
            complete(queue, chain, VIRTIO_BLK_S_IOERR, 0);
        }
    }
}

/// The status is the last writable byte.
#[inline]
pub(crate) fn complete(queue: &mut Queue, chain: Chain, status: u32, data_written: usize) {
    let writer = chain.writer();
    let _ = writer.skip(writer.len() - 1).write(&[status as u8]);
    queue.complete(chain, data_written as u32 + 1);
}
