//! khv-balloon over vhost-user, against the test driver.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use khv_balloon::MOST_PAGES;
use khv_client::control;
use khv_daemon::{Value, json};
use khv_rig::{Base, Buffer, DEADLINE, Daemon, Frontend, Memory, Options, wait_until};

const MUST_TELL_HOST: u64 = 1 << 0;
const STATS: u64 = 1 << 1;
const DEFLATE_ON_OOM: u64 = 1 << 2;
const REPORTING: u64 = 1 << 5;

const PAGE: u64 = 4096;
const MIB: u64 = 1 << 20;

const PROGRAM: &str = env!("CARGO_BIN_EXE_khv-balloon");

fn start(flags: &str) -> Daemon {
    Daemon::start(PROGRAM, flags.split_whitespace())
}

fn connect(balloon: &Daemon, device_features: u64, queues: usize) -> Frontend {
    let options = Options {
        device_features,
        queues,
        ..Options::default()
    };
    Frontend::start(&balloon.socket, options)
}

fn figures(balloon: &Daemon) -> Value {
    control::stats(&balloon.socket).unwrap().device.take()
}

fn set_size(balloon: &Daemon, size: &str) -> Result<(), String> {
    control::set(&balloon.socket, &[("size", size)]).map_err(|error| error.to_string())
}

/// The bytes that the memory file has blocks for.
fn allocated(guest: &Frontend) -> u64 {
    guest.memory.file().metadata().unwrap().blocks() * 512
}

/// Fills pages with ones, and returns the number of the first.
fn dirty(guest: &Frontend, pages: u64) -> u64 {
    let address = guest.memory.alloc((pages * PAGE) as usize);
    guest.memory.fill(address, (pages * PAGE) as usize, 1);
    address / PAGE
}

/// What each of these pages is filled with.
fn contents(guest: &Frontend, first: u64, count: u64) -> Vec<u8> {
    let filling = |page| {
        let bytes = guest.memory.read_vec(page * PAGE, PAGE as usize);
        assert!(
            bytes.iter().all(|&byte| byte == bytes[0]),
            "page {page} is torn"
        );
        bytes[0]
    };
    (first..first + count).map(filling).collect()
}

fn readable(guest: &Frontend, bytes: &[u8]) -> Buffer {
    Buffer::readable(guest.memory.alloc_with(bytes), bytes.len() as u32)
}

fn numbers(guest: &Frontend, pages: impl IntoIterator<Item = u64>) -> Buffer {
    let bytes = pages
        .into_iter()
        .flat_map(|page| (page as u32).to_le_bytes());
    readable(guest, &Vec::from_iter(bytes))
}

fn statistics(entries: &[(u16, u64)]) -> Vec<u8> {
    let entry = |(tag, value): &(u16, u64)| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat();
    entries.iter().flat_map(entry).collect()
}

#[test]
fn inflating_frees_the_memory_files_blocks_and_deflating_gives_usable_zeros() {
    let balloon = start("");
    let mut guest = connect(&balloon, MUST_TELL_HOST, 2);
    let first = dirty(&guest, 4096);
    let request = [numbers(&guest, (first..first + 4096).rev())];
    let before = allocated(&guest);
    assert_eq!(guest.rings[0].request(&request), 0);
    // The ring's own pages have been touched meanwhile.
    assert!(before - allocated(&guest) >= 16 * MIB - 4 * PAGE);

    assert_eq!(guest.rings[1].request(&request), 0);
    assert_eq!(contents(&guest, first, 4096), [0; 4096]);
    let figures = figures(&balloon);
    assert_eq!([&figures["inflated"], &figures["deflated"]], [16 * MIB; 2]);
}

#[test]
fn only_the_named_pages_go_whatever_the_layout_and_the_lies() {
    let balloon = start("");
    let mut guest = connect(&balloon, MUST_TELL_HOST, 2);
    let (first, end) = (dirty(&guest, 6), guest.memory.end() / PAGE);
    guest.memory.fill((end - 2) * PAGE, 2 * PAGE as usize, 1);
    let outside = [0, Memory::BASE / PAGE - 1, end, u32::MAX.into()];
    let inside = [first + 4, first + 1, first + 1, first + 2, end - 1];
    let mut request = numbers(&guest, outside.into_iter().chain(inside).chain([first]));
    // The last number is cut short.
    request.len -= 1;
    for _ in 0..2 {
        guest.rings[0].request(&request.split(&[1, 6, 7]));
    }
    assert_eq!(contents(&guest, first, 6), [1, 0, 0, 1, 0, 1]);
    assert_eq!(contents(&guest, end - 2, 2), [1, 0]);
    assert_eq!(figures(&balloon)["ignored"], 2 * 4 * PAGE);
}

#[test]
fn a_request_over_the_limit_fails_its_queue_until_a_reset_and_frees_nothing() {
    let mut balloon = start("");
    let mut guest = connect(&balloon, 0, 2);
    let page = dirty(&guest, 1);
    let too_long = numbers(&guest, vec![page; MOST_PAGES + 1]);
    guest.rings[0].add(&[too_long]);
    guest.rings[0].kick();
    balloon.wait_for_output("65537 pages, and the limit is 65536");
    assert_eq!(contents(&guest, page, 1), [1]);

    guest.reboot();
    let longest = numbers(&guest, vec![page; MOST_PAGES]);
    guest.rings[0].request(&[longest]);
    assert_eq!(contents(&guest, page, 1), [0]);
}

#[test]
fn free_pages_are_reported_in_linuxs_queue_or_in_the_specifications() {
    let balloon = start("");
    for (stats, queue) in [(0, 2), (STATS, 3), (0, 4), (STATS, 4)] {
        let mut guest = connect(&balloon, REPORTING | stats, queue + 1);
        let first = dirty(&guest, 1028);
        let report = [
            Buffer::writable(first * PAGE, 4 * MIB as u32),
            // Only the whole page in the middle of this can go.
            Buffer::writable((first + 1025) * PAGE + 8, 2 * PAGE as u32),
        ];
        let before = allocated(&guest);
        assert_eq!(guest.rings[queue].request(&report), 0);
        assert!(
            before - allocated(&guest) >= 4 * MIB - 4 * PAGE,
            "queue {queue}"
        );
        assert_eq!(contents(&guest, first + 1023, 5), [0, 1, 1, 0, 1]);
    }
}

#[test]
fn statistics_are_asked_for_again_and_again_also_by_a_successor() {
    let mut balloon = start("--stats-interval 10ms");
    let mut guest = connect(&balloon, STATS | REPORTING, 4);
    for free in 1..=4 {
        let mut bytes = statistics(&[(999, 1), (4, free), (6, 7 * MIB)]);
        bytes.extend([5, 0, 1]);
        let pieces = readable(&guest, &bytes).split(&[3, 15]);
        guest.rings[2].add(&pieces);
        if free == 3 {
            balloon.kill();
            guest.rings[2].publish();
            balloon.kill_and_restart();
            guest.reconnect(&balloon.socket, Base::Used);
        }
        guest.rings[2].kick();
        assert_eq!(guest.rings[2].wait().len, 0);
        let mut figures = figures(&balloon)["guest"].take();
        if free == 1 || free == 3 {
            assert!(figures.is_null(), "a report of unknown age was believed");
        } else {
            figures.as_object_mut().unwrap().remove("age_ms").unwrap();
            assert_eq!(figures, json!({ "free": free, "available": 7 * MIB }));
        }
    }
}

#[test]
fn with_statistics_off_one_report_is_kept_and_the_daemon_sleeps() {
    let balloon = start("--stats-interval off");
    let mut guest = connect(&balloon, STATS, 3);
    let report = readable(&guest, &statistics(&[(5, MIB)]));
    guest.rings[2].request(&[report]);
    guest.rings[2].add(&[report]);
    guest.rings[2].kick();
    wait_until("the report", || figures(&balloon)["guest"]["total"] == MIB);
    balloon.wait_until_idle();
    assert!(guest.rings[2].pop().is_none());
}

#[test]
fn a_new_size_reaches_the_driver_and_only_actual_is_the_drivers_to_write() {
    let balloon = start("--memory 256M --size 192M");
    let mut guest = connect(&balloon, 0, 2);
    let config = |wanted: u32, actual: u32| [wanted, actual].map(u32::to_le_bytes).concat();
    assert_eq!(guest.config(0, 8), config(16384, 0));

    while guest.wait_config_change(Duration::ZERO) {}
    set_size(&balloon, "128 MiB").unwrap();
    assert!(guest.wait_config_change(DEADLINE));
    guest.set_config(0, &config(7, 0x100));
    guest.set_config(5, &[0x80, 0, 0, 9, 9]);
    assert_eq!(guest.config(0, 8), config(32768, 32768));
    assert_eq!(figures(&balloon)["size"], 128 * MIB);

    guest.set_config(4, &u32::MAX.to_le_bytes());
    assert_eq!(figures(&balloon)["size"], 0);
    drop(guest);
    assert_eq!(connect(&balloon, 0, 2).config(0, 8), config(32768, 0));
}

#[test]
fn a_size_that_cannot_be_is_refused_with_the_remedy_and_changes_nothing() {
    let balloon = start("--memory 256M");
    for (size, words) in [
        ("1G", "1 GiB is more than the guest's maximum of 256 MiB"),
        ("0", "cannot run in no memory"),
        ("auto", "only a guest of a cluster"),
        ("half", "\"half\""),
    ] {
        let refusal = set_size(&balloon, size).unwrap_err();
        assert!(refusal.contains(words), "{refusal}");
    }
    assert_eq!(figures(&balloon)["target"], 256 * MIB);

    for (flags, words) in [
        ("--size 1G", "--memory SIZE"),
        ("--memory 17T", "4K to 16T"),
    ] {
        let mut refused = Daemon::spawn(PROGRAM, flags.split_whitespace());
        assert_eq!(refused.wait().code(), Some(1));
        assert!(refused.output().contains(words));
        assert!(!refused.socket.exists());
    }
}

#[test]
fn deflate_on_oom_and_free_page_reporting_are_offered_unless_switched_off() {
    let offered = |flags| connect(&start(flags), 0, 2).offered & 0xff_ffff;
    let always = MUST_TELL_HOST | STATS;
    assert_eq!(offered(""), always | DEFLATE_ON_OOM | REPORTING);
    assert_eq!(
        offered("--deflate-on-oom off --free-page-reporting off"),
        always
    );
}
