//! khv-rng over vhost-user, against the test driver and against Linux in QEMU.

use std::collections::HashSet;
use std::time::Instant;

use khv_client::control;
use khv_rig::{Base, Buffer, Daemon, Frontend, Qemu};
use khv_rng::LARGEST_REQUEST;

fn start(rate: &str) -> Daemon {
    Daemon::start(env!("CARGO_BIN_EXE_khv-rng"), ["--rate", rate])
}

fn connect(rng: &Daemon) -> Frontend {
    Frontend::start(&rng.socket, Default::default())
}

#[test]
fn a_buffer_of_any_layout_is_filled_up_to_the_largest_request() {
    let rng = start("off");
    let mut guest = connect(&rng);
    let address = guest.memory.alloc(1 << 20);
    let pieces = Buffer::writable(address, 1 << 20).split(&[1, 100, 4000]);
    assert_eq!(guest.rings[0].request(&pieces) as usize, LARGEST_REQUEST);

    let bytes = guest.memory.read_vec(address, 1 << 20);
    let (random, rest) = bytes.split_at(LARGEST_REQUEST);
    assert_eq!(
        random.chunks(8).collect::<HashSet<_>>().len(),
        LARGEST_REQUEST / 8
    );
    assert!(rest.iter().all(|&byte| byte == 0));
}

#[test]
fn a_request_with_nothing_to_fill_is_completed_empty() {
    let rng = start("off");
    let mut guest = connect(&rng);
    let address = guest.memory.alloc(64);
    assert_eq!(guest.rings[0].request(&[Buffer::readable(address, 64)]), 0);
    assert_eq!(guest.memory.read_vec(address, 64), [0; 64]);
}

#[test]
fn the_rate_is_never_exceeded_and_can_be_lifted_while_requests_wait() {
    let rng = start("10K");
    let mut guest = connect(&rng);
    let buffer = [Buffer::writable(guest.memory.alloc(4096), 4096)];
    let (start, mut bytes) = (Instant::now(), 0);
    while bytes < 8192 {
        bytes += guest.rings[0].request(&buffer);
    }
    // A full bucket, and the debt of the last request, are a tenth of a second's worth each.
    assert!(f64::from(bytes) <= 10_240.0 * (start.elapsed().as_secs_f64() + 0.2));

    control::set(&rng.socket, &[("rate", "1")]).unwrap();
    (0..200).for_each(|_| _ = guest.rings[0].add(&buffer));
    guest.rings[0].kick();
    assert_eq!(guest.rings[0].wait().len, 1);
    rng.wait_until_idle();

    let refusal = control::set(&rng.socket, &[("rate", "fast")])
        .unwrap_err()
        .to_string();
    assert!(
        refusal.starts_with("cannot set rate: \"fast\" is not a rate"),
        "{refusal}"
    );
    assert_eq!(control::stats(&rng.socket).unwrap().device["rate"], 1);
    control::set(&rng.socket, &[("rate", "off")]).unwrap();
    (1..200).for_each(|_| _ = guest.rings[0].wait());
}

#[test]
fn requests_that_wait_at_a_kill_are_each_completed_once_by_the_successor() {
    let mut rng = start("100");
    let mut guest = connect(&rng);
    let buffer = [Buffer::writable(guest.memory.alloc(8), 8)];
    (0..20).for_each(|_| _ = guest.rings[0].add(&buffer));
    guest.rings[0].kick();
    guest.rings[0].wait();

    rng.kill_and_restart();
    guest.reconnect(&rng.socket, Base::Used);
    (1..20).for_each(|_| assert_eq!(guest.rings[0].wait().len, 8));
}

#[test]
fn linux_in_qemu_reads_hwrng_before_and_after_resetting_the_device() {
    const READ: &str = "grep -q virtio_rng /sys/class/misc/hw_random/rng_current
        head -c 16384 /dev/hwrng | gzip | wc -c";

    let rng = start("1M");
    // No `reconnect-ms`: QEMU 10.0 would set this device up before it has connected.
    let chardev = format!("socket,id=rng,path={}", rng.socket.display());
    let qemu = Qemu::new().args(["-chardev", &chardev]);
    let mut guest = qemu.device("vhost-user-rng-pci,chardev=rng").boot();

    assert!(guest.run(READ).trim().parse::<u32>().unwrap() > 16_384);
    guest.run("cd /sys/bus/virtio/drivers/virtio_rng; echo virtio0 >unbind; echo virtio0 >bind");
    assert!(guest.run(READ).trim().parse::<u32>().unwrap() > 16_384);
    let stats = khv_daemon::json!(control::stats(&rng.socket).unwrap());
    assert!(stats["queues"][0]["bytes_to_guest"].as_u64().unwrap() >= 32_768);
}
