//! `Sender`, and when a driver notifies.

use khv_guest::virtio::{Dma, SendError, Sender, Slot};
use khv_guest::virtio_drivers::device::common::Feature;
use khv_guest::virtio_drivers::queue::VirtQueue;
use khv_guest::virtio_drivers::transport::{DeviceType, Transport};
use khv_guest::{Machine, Periodic, println};

use crate::handlers::MILLISECOND;

/// Sets an entropy device up as the stock drivers do. They reach the barrier only through `notify`, so
/// they must want to call it after every request, whatever the device says.
pub fn barrier() {
    let mut slot = Slot::find(DeviceType::EntropySource).unwrap().polled();
    let features = slot.begin_init(Feature::VERSION_1 | Feature::RING_EVENT_IDX);
    let event_idx = features.contains(Feature::RING_EVENT_IDX);
    let mut queue = VirtQueue::<Dma, 8>::new(&mut slot, 0, false, event_idx).unwrap();
    slot.finish_init();
    for _ in 0..100 {
        let mut byte = [0];
        let done = queue.add_notify_wait_pop(&[], &mut [&mut byte], &mut slot);
        assert_eq!(done, Ok(1));
        assert!(queue.should_notify());
    }
}

/// Tries each millisecond to send the next number, for ever, and logs each change of outcome.
/// Every tenth line is longer than a buffer.
pub fn count(machine: &Machine, way: &str) {
    let console = || Slot::find(DeviceType::Console).unwrap();
    let sender = match way {
        "console" => Sender::console(console()),
        "vsock" => Sender::vsock(Slot::find(DeviceType::Socket).unwrap(), 5000),
        name => Sender::port(machine, console(), name),
    };
    let mut sender = match sender {
        Ok(sender) => sender,
        Err(error) => return println!("{error}"),
    };
    let too_long = [0; Sender::LONGEST + 1];
    assert_eq!(sender.send(&too_long), Err(SendError::TooLong));
    assert_eq!(write!(sender, "{:513}", 0), Err(SendError::TooLong));

    let mut long = [b'-'; 1201];
    long[1200] = b'\n';
    let mut timer = Periodic::new(machine, MILLISECOND);
    let (mut next, mut last, mut refusals) = (0, None, 0);
    loop {
        timer.wait();
        let outcome = match next % 10 {
            9 => sender.send(&long),
            _ => writeln!(sender, "{next}"),
        };
        next += usize::from(outcome.is_ok());
        refusals = if outcome.is_ok() { 0 } else { refusals + 1 };
        if last.replace(outcome) != Some(outcome) {
            println!("{outcome:?}");
        } else if refusals % 500 == 499 {
            println!("still {outcome:?} at {next}");
        }
    }
}
