//! What each kind of request does, on every path to storage.

use std::os::unix::fs::MetadataExt;

use khv_rig::{Buffer, DEADLINE, Options};

use crate::driver::*;
use crate::site::{Kind, MIB, Site, noise};

#[test]
fn a_chain_is_two_byte_streams_wherever_descriptors_cut_them() {
    let every_byte: Vec<u32> = (1..100).collect();
    let cuts: [(&[u32], &[u32]); 4] = [
        (&[], &[]),
        (&[16], &[4096]),
        (&[7, 17, 4111], &[1, 4095]),
        (&every_byte, &every_byte),
    ];
    for kind in Kind::all() {
        let site = Site::holding(kind, &noise(0, MIB as usize));
        let (_daemon, mut driver) = site.serve(&[]);
        for (seed, (readable, writable)) in (1..).zip(cuts) {
            (driver.shape.readable_cuts, driver.shape.writable_cuts) =
                (readable.into(), writable.into());
            let data = noise(seed, 4096);
            assert_eq!(driver.write(8, &data), OK);
            assert_eq!(driver.flush(), OK);
            driver.assert_holds(8, &data);
        }
    }
}

#[test]
fn a_request_of_a_thousand_segments_is_served() {
    for kind in Kind::all() {
        let site = Site::empty(kind, 8 * MIB);
        let _daemon = site.start(&[]);
        let mut driver = Driver::with(
            &site.socket,
            Options {
                queue_size: 1024,
                ..options()
            },
        );
        driver.shape.readable_cuts = (0..1000).map(|page| 16 + page * 4096).collect();
        driver.shape.writable_cuts = (0..=1000).map(|page| page * 4096).collect();
        let data = noise(1, 1000 * 4096);
        assert_eq!(driver.write(8, &data), OK);
        driver.assert_holds(8, &data);
    }
}

#[test]
fn a_read_only_disk_flushes_identifies_itself_and_reads_but_never_changes() {
    let bytes = noise(1, MIB as usize);
    for kind in Kind::all() {
        let site = Site::holding(kind, &bytes);
        let before = std::fs::read(&site.image).unwrap();
        let (mut daemon, mut driver) = site.serve(&["--read-only"]);
        assert_eq!(driver.frontend.offered & (F_RO | F_DISCARD), F_RO);

        assert_eq!(driver.flush(), OK);
        assert_eq!(driver.request(&header(GET_ID, 0), 20).0, OK);
        assert_eq!(driver.write(0, &[1; 512]), IOERR);
        driver.assert_holds(0, &bytes);
        assert_eq!(driver.command(&range(DISCARD, 0, 256, 0)), IOERR);
        assert_eq!(driver.command(&range(WRITE_ZEROES, 0, 256, 0)), IOERR);
        assert!(daemon.terminate().success());
        assert_same(&std::fs::read(&site.image).unwrap(), &before);
    }
}

#[test]
fn direct_io_serves_buffers_that_are_not_aligned() {
    for kind in [Kind::UringDirect, Kind::SyncDirect, Kind::Qcow2Direct] {
        let site = Site::empty(kind, MIB);
        let (_daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.config(BLOCK_SIZE), 512);
        driver.shape.misalignment = 1;
        // More than the bounce buffer holds.
        let data = noise(1, 601 * 512);
        assert_eq!(driver.write(3, &data), OK);
        driver.assert_holds(3, &data);
        assert_same(&site.contents()[3 * 512..][..data.len()], &data);
    }
}

#[test]
fn an_image_of_1000_bytes_is_two_sectors_and_the_last_is_padded_with_zeros() {
    let bytes = noise(1, 1000);
    for kind in Kind::all() {
        let site = Site::holding(kind, &bytes);
        let (_daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.config(CAPACITY), 2);
        driver.assert_holds(0, &[&bytes[..], &[0; 24]].concat());
        assert_eq!(driver.read(2, 512), Err(IOERR));
        assert_eq!(driver.read(1, 1024), Err(IOERR));
        assert_eq!(driver.write(2, &[1; 512]), IOERR);

        assert_eq!(driver.write(1, &[7; 512]), OK);
        assert_same(&site.contents(), &[&bytes[..512], &[7; 512]].concat());
    }
}

#[test]
fn written_zeroes_read_back_as_zeros_and_spare_their_neighbours() {
    for (kind, flags) in Kind::all().flat_map(|kind| [(kind, 0), (kind, UNMAP)]) {
        let mut bytes = noise(1, MIB as usize);
        let site = Site::holding(kind, &bytes);
        let (_daemon, mut driver) = site.serve(&[]);
        driver.assert_holds(0, &bytes);
        for (sector, sectors) in [(1, 1), (5, 1000), (2047, 1)] {
            assert_eq!(
                driver.command(&range(WRITE_ZEROES, sector, sectors, flags)),
                OK
            );
            bytes[sector as usize * 512..][..sectors as usize * 512].fill(0);
        }
        driver.assert_holds(0, &bytes);
    }
}

#[test]
fn discards_give_space_back_unless_they_are_switched_off() {
    for kind in Kind::all() {
        let site = Site::empty(kind, 4 * MIB);
        let allocated = || site.image.metadata().unwrap().blocks() * 512 / MIB;
        let (mut daemon, mut driver) = site.serve(&["--discard", "off"]);
        assert_eq!(driver.write(0, &noise(1, 4 << 20)), OK);
        assert_eq!(driver.command(&range(DISCARD, 0, 8192, 0)), UNSUPP);
        assert_eq!(driver.command(&range(WRITE_ZEROES, 0, 2048, UNMAP)), OK);
        assert_eq!(allocated(), 4);
        daemon.terminate();

        let (_daemon, mut driver) = site.serve(&[]);
        assert_eq!(driver.command(&range(DISCARD, 2048, 2048, 0)), OK);
        assert_eq!(allocated(), 3);
        assert_eq!(driver.command(&range(WRITE_ZEROES, 4096, 4096, UNMAP)), OK);
        assert_eq!(allocated(), 1);
    }
}

#[test]
fn unknown_types_and_flags_are_unsupported() {
    let site = Site::holding(Kind::Mmap, &[1; 4096]);
    let (_daemon, mut driver) = site.serve(&[]);
    let two_ranges = [range(DISCARD, 0, 1, 0), vec![0; 16]].concat();
    for request in [
        header(2, 0),
        header(14, 0),
        header(OUT | 1 << 31, 0),
        range(DISCARD, 0, 8, UNMAP),
        range(DISCARD, 0, 8, 2),
        range(WRITE_ZEROES, 0, 8, UNMAP | 1 << 31),
        two_ranges,
    ] {
        assert_eq!(driver.command(&request), UNSUPP, "{request:?}");
    }
    driver.assert_holds(0, &[1; 4096]);
}

#[test]
fn requests_of_a_wrong_size_or_place_fail_and_change_nothing() {
    let site = Site::holding(Kind::Uring, &[1; 4096]);
    let (_daemon, mut driver) = site.serve(&[]);
    let write = |sector, len| [header(OUT, sector), vec![2; len]].concat();
    let requests = [
        (header(OUT, 0)[..15].to_vec(), 0),
        (write(0, 511), 0),
        (write(7, 1024), 0),
        (write(1 << 55, 512), 0),
        (write(u64::MAX, 512), 0),
        (header(IN, 0), 513),
        (header(OUT, 0), 512),
        ([header(IN, 0), vec![0; 512]].concat(), 0),
        (header(DISCARD, 0), 0),
        (range(DISCARD, 7, 2, 0), 0),
        (range(WRITE_ZEROES, u64::MAX, 2, 0), 0),
        (range(WRITE_ZEROES, 0, u32::MAX, 0), 0),
    ];
    for (readable, room) in &requests {
        assert_eq!(
            driver.request(readable, *room),
            (IOERR, vec![POISON; *room])
        );
    }
    assert_eq!(site.stat("errors"), requests.len());
    assert_eq!(site.contents(), [1; 4096]);
}

#[test]
fn a_request_with_no_status_fails_only_its_queue_and_leaves_the_daemon_idle() {
    let site = Site::holding(Kind::Uring, &[1; 4096]);
    let daemon = site.start(&["--queues", "2"]);
    let mut driver = Driver::with(
        &site.socket,
        Options {
            queues: 2,
            ..options()
        },
    );
    let request = driver.frontend.memory.alloc_with(&header(FLUSH, 0));
    let ring = &mut driver.frontend.rings[0];
    for _ in 0..3 {
        ring.add(&[Buffer::readable(request, 16)]);
    }
    ring.kick();
    assert!(ring.wait_error(DEADLINE));
    daemon.wait_until_idle();
    assert_eq!(daemon.output().lines().count(), 1, "{}", daemon.output());

    driver.queue = 1;
    driver.assert_holds(0, &[1; 4096]);
    driver.frontend.reboot();
    driver.queue = 0;
    driver.assert_holds(0, &[1; 4096]);
}

#[test]
fn the_guest_sees_the_serial_block_sizes_and_queues_that_were_asked_for() {
    let site = Site::empty(Kind::Mmap, MIB);
    let (mut daemon, mut driver) = site.serve(&[]);
    assert_eq!(
        driver.request(&header(GET_ID, 0), 20).1,
        b"disk.img\0\0\0\0\0\0\0\0\0\0\0\0"
    );
    assert_eq!(
        [BLOCK_SIZE, PHYSICAL_EXP, NUM_QUEUES].map(|field| driver.config(field)),
        [512, 0, 256]
    );
    daemon.terminate();

    let flags =
        "--serial abcdefghijklmnopqrst --block-size 4k --physical-block-size 64K --queues 3";
    let (_daemon, mut driver) = site.serve(&flags.split(' ').collect::<Vec<_>>());
    assert_eq!(
        driver.request(&header(GET_ID, 0), 20).1,
        b"abcdefghijklmnopqrst"
    );
    assert_eq!(driver.request(&header(GET_ID, 0), 4).1, b"abcd");
    let fields = [CAPACITY, BLOCK_SIZE, PHYSICAL_EXP, NUM_QUEUES];
    assert_eq!(fields.map(|field| driver.config(field)), [2048, 4096, 4, 3]);
}

#[test]
fn rings_of_every_size_from_2_to_32768_are_served_when_full() {
    let bytes = noise(1, MIB as usize);
    for kind in [Kind::Mmap, Kind::UringDirect] {
        let site = Site::holding(kind, &bytes);
        let _daemon = site.start(&[]);
        for queue_size in (1..=15).map(|bits| 1 << bits) {
            let mut driver = Driver::with(
                &site.socket,
                Options {
                    queue_size,
                    ..options()
                },
            );
            let (memory, ring) = (&driver.frontend.memory, &mut driver.frontend.rings[0]);
            let count = u64::from(queue_size / 2);
            let area = memory.alloc(4096 + count as usize * 1024);
            for index in 0..count {
                let request = memory.alloc_with(&header(IN, index % 2048));
                memory.fill(area + index * 1024, 513, POISON);
                ring.add(&[
                    Buffer::readable(request, 16),
                    Buffer::writable(area + index * 1024, 513),
                ]);
            }
            ring.kick();
            (0..count).for_each(|_| assert_eq!(ring.wait().len, 513));
            for index in 0..count {
                let expected = [&bytes[index as usize % 2048 * 512..][..512], &[OK]].concat();
                assert_same(&memory.read_vec(area + index * 1024, 513), &expected);
            }
        }
    }
}
