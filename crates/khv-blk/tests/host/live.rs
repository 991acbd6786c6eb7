//! Changes to a running disk: its size and its limits.

use std::time::{Duration, Instant};

use khv_rig::{DEADLINE, wait_until};

use crate::driver::*;
use crate::site::{Kind, MIB, Site, assert_mentions, noise};

#[test]
fn the_guest_is_told_when_the_image_grows() {
    for kind in [Kind::Mmap, Kind::UringDirect] {
        let site = Site::empty(kind, MIB);
        let (_daemon, mut driver) = site.serve(&[]);
        site.run("truncate -s 3G disk.img");
        assert!(driver.frontend.wait_config_change(DEADLINE));
        assert_eq!(driver.config(CAPACITY), 3 << 21);
        let last = (3 << 21) - 1;
        assert_eq!(driver.write(last, &[7; 512]), OK);
        driver.assert_holds(last, &[7; 512]);
    }
}

#[test]
fn the_control_socket_grows_the_disk_and_the_guest_is_told() {
    for kind in Kind::all() {
        let mut bytes = noise(1, 3 * 512);
        let site = Site::holding(kind, &bytes);
        let (_daemon, mut driver) = site.serve(&[]);
        site.set("size", "2 MiB").unwrap();
        assert!(driver.frontend.wait_config_change(DEADLINE));
        assert_eq!(driver.config(CAPACITY), 4096);
        assert_eq!(driver.write(4095, &[7; 512]), OK);
        bytes.resize(4095 * 512, 0);
        bytes.extend([7; 512]);
        driver.assert_holds(0, &bytes);
        assert_same(&site.contents(), &bytes);
    }
}

#[test]
fn a_refused_resize_says_why_and_changes_nothing() {
    let site = Site::empty(Kind::Uring, MIB);
    let mut daemon = site.start(&[]);
    for (size, words) in [
        ("512K", "shrinking loses data"),
        ("2000000", "multiple of"),
        ("much", "much"),
    ] {
        assert_mentions(&site.set("size", size).unwrap_err(), &[words]);
    }
    daemon.terminate();
    let _daemon = site.start(&["--read-only"]);
    assert_mentions(&site.set("size", "2M").unwrap_err(), &["--read-only"]);
    assert_eq!(site.stat("size"), MIB);
    assert_eq!(site.image.metadata().unwrap().len(), MIB);
}

/// Only the least time is asserted, which no load on the machine can break.
#[test]
fn limits_hold_requests_back() {
    let site = Site::empty(Kind::Mmap, MIB);
    for limit in [["--iops", "100"], ["--bps", "400K"]] {
        let (mut daemon, mut driver) = site.serve(&limit);
        let start = Instant::now();
        // The first 10 are the burst.
        (0..41).for_each(|_| assert_eq!(driver.write(0, &[1; 4096]), OK));
        assert!(start.elapsed() >= Duration::from_millis(290), "{limit:?}");
        daemon.terminate();
    }
}

#[test]
fn a_request_waits_for_a_live_limit_until_it_is_lifted() {
    let site = Site::empty(Kind::Uring, MIB);
    let (_daemon, mut driver) = site.serve(&[]);
    site.set("bps", "1").unwrap();
    assert_eq!(driver.write(0, &[1; 4096]), OK);
    driver.submit(&header(IN, 0), 4096);
    wait_until("a second try", || site.stat("throttled").as_u64() > Some(1));
    assert_eq!(driver.frontend.rings[0].pop(), None);

    site.set("bps", "off").unwrap();
    assert_eq!(driver.finish(4096), (OK, vec![1; 4096]));
    assert_eq!(
        ["reads", "writes", "bytes_read", "errors"].map(|name| site.stat(name)),
        [1, 1, 4096, 0]
    );
}
