//! A port as the other end of the 16550 in KHV's firmware.

use std::sync::Arc;

use khv_transport::Signal;
use khv_transport::slot::Terminal;

use crate::Port;

/// Joins a [`Port`] to a KHV guest's serial line.
pub struct Line(pub Arc<Port>);

impl Terminal for Line {
    fn output(&mut self, bytes: &[u8]) {
        self.0.push_output(bytes);
    }

    fn input(&mut self, room: &mut [u8]) -> usize {
        let mut count = 0;
        self.0.pop_input(room.len(), |bytes| {
            count = bytes.len();
            room[..count].copy_from_slice(bytes);
            count
        });
        count
    }

    fn has_input(&self) -> &Signal {
        &self.0.for_guest
    }
}
