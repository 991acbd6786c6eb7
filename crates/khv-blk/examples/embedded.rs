//! A disk inside a VMM, with no socket and no daemon.
//!
//! The VMM owns the guest's memory, the device's registers and the eventfds. Here `khv_rig` stands
//! in for it and for the guest's driver.

use std::error::Error;
use std::sync::Arc;

use khv_blk::{Config, Disk};
use khv_rig::{Buffer, Ring};
use khv_transport::{Layout, Memory, Options, QueueConfig, Runner};

fn main() -> Result<(), Box<dyn Error>> {
    let image = tempfile::NamedTempFile::new()?;
    std::fs::write(&image, "Hello from sector 0")?;
    let guest = khv_rig::Memory::new(1 << 20);

    // When the VMM builds the machine. The memory is any `vm_memory::GuestMemoryMmap`.
    let disk = Arc::new(Disk::open(&image, &Config::default())?);
    let mut runner = Runner::new(
        disk,
        Memory::new(guest.mapping().clone()),
        Options::default(),
    );

    // When the driver reads the configuration space, and accepts features.
    let mut sectors = [0; 8];
    runner.read_config(0, &mut sectors);
    assert_eq!(u64::from_le_bytes(sectors), 1);
    let features = runner.offered_features();
    runner.set_features(features)?;

    // When it sets DRIVER_OK. Under KVM, `kick` is an ioeventfd and `call` an irqfd.
    let mut ring = Ring::new(&guest, 8, features);
    let khv_rig::Layout {
        size,
        descriptors,
        available,
        used,
    } = ring.layout();
    let queue = QueueConfig {
        layout: Layout {
            size,
            descriptors,
            available,
            used,
        },
        kick: ring.kick_fd.try_clone()?,
        call: Some(ring.call_fd.try_clone()?),
        error: None,
    };
    runner.start_queue(0, queue)?;

    // Requests now bypass the VMM. A header of zeros asks for sector 0.
    let (header, data) = (guest.alloc(16), guest.alloc(513));
    ring.request(&[Buffer::readable(header, 16), Buffer::writable(data, 513)]);
    let text = String::from_utf8(guest.read_vec(data, 19))?;
    assert_eq!(text, "Hello from sector 0");
    println!("{text}");

    // When the driver resets the device. This returns once no I/O is in flight.
    runner.reset();
    Ok(())
}

#[test]
fn an_embedded_disk_serves_a_read_with_no_socket() {
    main().unwrap();
}
