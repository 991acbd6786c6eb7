//! A guest's file, through `khv check`.

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use khv::config::Config;
use proptest::prelude::*;
use serde_json::{Value, json};
use tempfile::TempDir;

const TYPICAL: &str = r#"# A web server.
harts = 2
memory = "512M"
kernel = "boot/Image"
append = "root=/dev/vda"

[[disk]]
path = "a.img"
read_only = true
"#;

/// A folder with a kernel and two disks.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("boot")).unwrap();
    for name in ["boot/Image", "a.img", "b.img"] {
        fs::write(folder.path().join(name), common::image(4096, 4096)).unwrap();
    }
    folder
}

/// Checks the files from another folder. Gives the JSON or the errors, without the folder's name.
fn check_in(folder: &Path, files: &[(&str, &[u8])]) -> Result<Value, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_khv"));
    command
        .args(["check", "--no-board", "--json"])
        .current_dir("/");
    for (name, contents) in files {
        fs::write(folder.join(name), contents).unwrap();
        command.arg(folder.join(name));
    }
    let output = command.output().unwrap();
    let text = |bytes| {
        String::from_utf8(bytes)
            .unwrap()
            .replace(&format!("{}/", folder.display()), "")
    };
    match output.status.code() {
        Some(0) => Ok(serde_json::from_str(&text(output.stdout)).unwrap()),
        Some(1) => Err(text(output.stderr)),
        _ => panic!("{output:?}"),
    }
}

fn check(contents: impl AsRef<[u8]>) -> Result<Value, String> {
    check_in(folder().path(), &[("web.toml", contents.as_ref())]).map(|all| all[0].clone())
}

#[track_caller]
fn assert_says(errors: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(errors.contains(phrase), "no {phrase:?} in:\n{errors}");
    }
}

#[test]
fn a_typical_file_names_its_guest_and_finds_its_files_beside_itself() {
    let guest = check(TYPICAL).unwrap();
    assert_eq!(
        [&guest["name"], &guest["harts"], &guest["memory"]],
        [&json!("web"), &json!(2), &json!(512 << 20)]
    );
    assert_eq!(guest["boot"]["kernel"], "boot/Image");
    let disk = json!([
        "khv-blk",
        "--guest",
        "GUEST",
        "--slot=0",
        "--disk=a.img",
        "--read-only"
    ]);
    assert_eq!(guest["devices"][0]["command"], disk);
    assert_eq!(guest["devices"][1]["kind"], "console");
}

#[test]
fn a_file_means_the_same_however_it_is_saved_or_typed() {
    let expected = check(TYPICAL);
    let utf16 = format!("\u{feff}{TYPICAL}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    assert_eq!(check(utf16), expected);
    assert_eq!(check(format!("\u{feff}{TYPICAL}")), expected);
    for (plain, other) in [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("512M", "512m"),
        ("512M", "512 MiB"),
        ("512M", "0.5G"),
        ("\"512M\"", "0x2000_0000"),
        ("= 2", "= \"2\""),
        ("read_only = true", "read-only = \"yes\""),
        ("[[disk]]", "[disk]"),
        ("\"root=/dev/vda\"", "[\"root=/dev/vda\"]"),
    ] {
        assert_eq!(
            check(TYPICAL.replace(plain, other)),
            expected,
            "with {other:?}"
        );
    }
}

#[test]
fn every_unknown_key_gets_its_line_its_column_and_the_nearest_name() {
    let errors = check(
        "kernal = 'x'\n  memroy = '1G'\ncpus = 2\n[[disk]]\npath = 'a.img'\nreadonly = true\nharts = 1\n",
    );
    assert_eq!(
        errors.unwrap_err(),
        "khv: web.toml:1:1: unknown key \"kernal\"\n  did you mean kernel?\n\
         khv: web.toml:2:3: unknown key \"memroy\"\n  did you mean memory?\n\
         khv: web.toml:3:1: unknown key \"cpus\"\n  did you mean harts?\n\
         khv: web.toml:6:1: unknown key \"readonly\" in [disk]\n  did you mean read_only?\n\
         khv: web.toml:7:1: unknown key \"harts\" in [disk]\n  \
         it is a key of the guest: move it above the first [table]\n"
    );
}

#[test]
fn a_bad_value_or_bad_syntax_is_placed_and_explained() {
    for (line, phrases) in [
        ("memory = 512M", &["web.toml:2:", "memory = \"512M\""][..]),
        ("memory = 512", &["did you mean 512M?"]),
        ("memory = '511M'", &["multiple of 2 MiB", "510M"]),
        ("memory = “512M”", &["web.toml:2:", "straight quotes"]),
        ("harts = 0", &["web.toml:2:9: harts", "from 1 to 32"]),
        (
            "name = 'a b'",
            &["web.toml:2:8: name", "start with a letter"],
        ),
        ("on_crash = 'dump'", &["restart, stop, keep"]),
        ("stop_timeout = 'off'", &["web.toml:2:16", "cannot be off"]),
        ("disk = '~/a.img'", &["needs a shell"]),
        ("[disk]\n[disk]", &["web.toml:3:", "[[disk]]"]),
        (
            "[[disk]]\ndirect = true",
            &["web.toml:2:1", "needs the key path"],
        ),
        ("net = { user = true, tap = 't' }", &["both user and tap"]),
        (
            "net = { tap = 't', mac = '01:00:00:00:00:01' }",
            &["multicast"],
        ),
        (
            "net = { tap = 't', host_loopback = true }",
            &["both host_loopback and tap"],
        ),
        (
            "disk = { path = 'a.img', iops = 1.000 }",
            &["web.toml:2:", "could mean 1 or 1000"],
        ),
        (
            "net = { tap = 't', rx_rate = '10mb/s' }",
            &["10 Mbit/s", "10 MiB/s"],
        ),
        (
            "disk = { path = 'a.img', backing = 'b.img' }",
            &["only a qcow2 image"],
        ),
        ("vhost_user = 'socket'", &["needs the key type"]),
        (
            "share = { path = 'boot', mount = '/a init=/b' }",
            &["one word"],
        ),
    ] {
        assert_says(
            &check(format!("kernel = 'boot/Image'\n{line}\n")).unwrap_err(),
            phrases,
        );
    }
    assert_says(
        &check(b"kernel = 'caf\xe9'").unwrap_err(),
        &["web.toml:1:14", "UTF-8"],
    );
    assert_says(&check("").unwrap_err(), &["no kernel"]);
}

#[test]
fn check_refuses_what_a_daemon_would() {
    let folder = folder();
    let script = "touch taken.pty taken.seqpacket
                  qemu-img create -qf qcow2 -o data_file=data split 1M
                  qemu-img create -qf qcow2 bad 1M
                  qemu-img create -qf qcow2 -b bad -F qcow2 top
                  printf '\\002' | dd of=bad bs=1 seek=79 conv=notrunc status=none";
    let made = Command::new("sh")
        .args(["-ec", script])
        .current_dir(&folder)
        .status();
    assert!(made.unwrap().success());
    for (line, cause) in [
        (
            "disk = { path = 'a.img', block_size = 1000 }",
            "power of two",
        ),
        (
            "disk = { path = 'a.img', data_file = 'data' }",
            "only a qcow2 image",
        ),
        ("disk = { path = 'a.img', format = 'qcow2' }", "qcow2"),
        ("disk = { path = 'a.img', queues = 0 }", "1 to 256"),
        ("net = { tap = 't', mtu = 65521 }", "68 to 65520"),
        ("net = { tap = 't', queues = 16 }", "1 to 15"),
        ("net = 'a/b'", "interface's name"),
        (
            "vsock = { uds_path = 'v', max_connections = 65537 }",
            "65536",
        ),
        ("vsock = { uds_path = 'v', buffer_size = '17M' }", "16"),
        ("vsock = { uds_path = 'v', peer = 'db' }", "CID"),
        ("vsock = { uds_path = 'v', guest_cid = 2 }", "3"),
        ("console.backlog = '65M'", "64"),
        ("console.size = 'big'", "80x24"),
        ("console.port = ['a', 'a']", "\"a\""),
        ("console.port = ['a', 'a.to-host']", "named like a file"),
        ("console = { pty = true, port = 'x=taken' }", "not a link"),
        ("vsock = 'taken'", "not a socket"),
        ("vsock = 'new/'", "names a folder"),
        (
            "disk = { path = 'split', format = 'qcow2' }",
            "data_file = ",
        ),
        (
            "disk = { path = 'top', format = 'qcow2', backing = 'bad' }",
            "corrupt",
        ),
        (
            "disk = { path = 'a.img', serial = \"a\\nb\" }",
            "control character",
        ),
        ("hart_ids = '1 2'", "not a list"),
        ("rng.rt_priority = 100", "99"),
        ("memory = '2M'\nsealed = true", "memory"),
    ] {
        let text = format!("kernel = 'boot/Image'\n{line}");
        let errors = check_in(folder.path(), &[("web.toml", text.as_bytes())]).expect_err(line);
        assert_says(&errors, &["web.toml", cause]);
    }
}

#[test]
fn control_characters_reach_the_terminal_as_text() {
    for line in [
        "kernel = \"k\\u001b[31m\"",
        "kernel = 'k'\ndisk = \"d\\u001b]0;X\\u0007\"",
        "\"\\u001b[2J\" = 1",
    ] {
        let errors = check(line).unwrap_err();
        assert!(
            errors.contains("1b") && !errors.contains(['\x1b', '\x07']),
            "{errors:?}"
        );
    }
}

#[test]
fn no_argument_and_no_json_string_can_drive_a_terminal() {
    let folder = folder();
    let name = "a\u{9b}\u{202e}.toml";
    fs::write(
        folder.path().join(name),
        "kernel = 'boot/Image'\nname = 'a'",
    )
    .unwrap();
    let run = |words: &[&str]| {
        let output = Command::new(env!("CARGO_BIN_EXE_khv"))
            .args(words)
            .current_dir(&folder)
            .output()
            .unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            !text.contains(['\u{9b}', '\u{202e}']) && !text.contains("\nforged"),
            "{text:?}"
        );
        text
    };
    let json: Value = serde_json::from_str(&run(&["check", "--no-board", "--json", name])).unwrap();
    assert!(json[0]["file"].as_str().unwrap().ends_with(name));
    for words in [
        &["check", "--no-board", name][..],
        &["x\nforged"],
        &["run", "--harts", "x\nforged"],
    ] {
        run(words);
    }
}

#[test]
fn a_conflict_is_found_under_another_name() {
    let folder = folder();
    let _backend = std::os::unix::net::UnixListener::bind(folder.path().join("b")).unwrap();
    std::os::unix::fs::symlink("b", folder.path().join("link")).unwrap();
    for (one, two, cause) in [
        (
            "vhost_user = { path = 'b', type = 'rng' }",
            "vhost_user = { path = 'link', type = 'rng' }",
            "the socket b is also",
        ),
        (
            "vsock = 'v'",
            "vsock = 'v.seqpacket'",
            "the socket v.seqpacket is also",
        ),
        (
            "device = '/soc/rtc'",
            "device = '/soc/rtc/'",
            "the device /soc/rtc is also",
        ),
        ("memory_base = '4G'", "memory_base = '4100M'", "overlaps"),
    ] {
        let [one, two] = [one, two].map(|it| format!("kernel = 'boot/Image'\n{it}"));
        let errors = check_in(
            folder.path(),
            &[("one.toml", one.as_bytes()), ("two.toml", two.as_bytes())],
        );
        assert_says(&errors.expect_err(cause), &[cause]);
    }
}

#[test]
fn json_has_both_the_owned_devices_and_the_served_ones() {
    let guest = check("kernel = 'boot/Image'\ndevice = '/soc/rtc@101000'").unwrap();
    assert_eq!(guest["device"], json!(["/soc/rtc@101000"]));
    assert_eq!(guest["devices"][0]["kind"], "console");
}

#[test]
fn default_addresses_follow_the_name_unless_there_is_a_number() {
    let addresses = |name: &str, lines: &str| {
        let text = format!("kernel = 'Image'\nnet.bridge = 'br0'\nvsock = 'v'\n{lines}");
        let config = Config::parse(text.as_bytes(), Path::new(name)).unwrap();
        let words = config.devices.iter().flat_map(|device| device.command(1));
        Vec::from_iter(
            words.filter(|it| it.starts_with("--mac=") || it.starts_with("--guest-cid=")),
        )
    };
    let (web, other) = (addresses("web.toml", ""), addresses("db.toml", ""));
    assert_eq!(addresses("web.toml", "disk = ['a', 'b']"), web);
    assert!(web[0] != other[0] && web[1] != other[1], "{web:?}");
    assert_eq!(addresses("web.toml", "number = 4")[1], "--guest-cid=6");
}

#[test]
fn check_finds_every_conflict_in_one_run() {
    let folder = folder();
    fs::hard_link(folder.path().join("a.img"), folder.path().join("link.img")).unwrap();
    let one = "kernel = 'missing'\nnumber = 3\nhart_ids = [1, 2]\nmax_harts = 1\nnet = 'tap0'\n\
               disk = [{ path = 'a.img', slot = 4 }, { path = 'none.img', slot = 4 }]";
    let two = "kernel = 'boot/Image'\nname = 'one'\nnumber = 3\nhart_ids = '2-3'\nnet = 'tap0'\n\
               disk = 'link.img'\nshare = 'b.img'";
    let errors = check_in(
        folder.path(),
        &[("one.toml", one.as_bytes()), ("two.toml", two.as_bytes())],
    );
    assert_says(
        &errors.unwrap_err(),
        &[
            "one.toml: its maximum of 1 hart is below its minimum of 2",
            "one.toml: the kernel missing: No such file",
            "one.toml: disk none.img: No such file",
            "one.toml: slot 4 is used twice",
            "two.toml: share b.img: it is not a folder",
            "two.toml: hart 2 is also used by one.toml",
            "two.toml: the name one is also used by one.toml",
            "two.toml: the number 3 is also used by one.toml",
            "two.toml: the disk link.img is also used by one.toml",
            "two.toml: the tap tap0 is also used by one.toml",
        ],
    );
    let readers = [
        ("one.toml", TYPICAL.as_bytes()),
        ("two.toml", TYPICAL.as_bytes()),
    ];
    assert!(check_in(folder.path(), &readers).is_ok());
}

#[test]
fn disks_keep_their_order_around_a_fixed_slot_and_sixteen_devices_are_the_most() {
    let guest = check(
        "kernel = 'boot/Image'\nrng = { slot = 1 }\nconsole = false\ndisk = ['b.img', 'a.img']",
    )
    .unwrap();
    let slots = guest["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["slot"].clone(), it["command"][4].clone()));
    assert_eq!(
        json!(Vec::from_iter(slots)),
        json!([[0, "--disk=b.img"], [2, "--disk=a.img"], [1, null]])
    );

    let disks = |count| {
        format!(
            "kernel = 'boot/Image'\n{}",
            "[[disk]]\npath = 'a.img'\nread_only = true\n".repeat(count)
        )
    };
    assert!(check(disks(15)).is_ok());
    assert_says(&check(disks(16)).unwrap_err(), &["17 devices", "16 slots"]);
}

/// The flags after `--slot` of the first device of a guest with these lines.
fn flags(lines: &str) -> Value {
    let guest = check(format!("kernel = 'boot/Image'\nconsole = false\n{lines}")).unwrap();
    json!(guest["devices"][0]["command"].as_array().unwrap()[4..])
}

#[test]
fn a_guest_that_can_grow_follows_its_need_unless_its_balloon_says_otherwise() {
    for (balloon, expected) in [
        ("", json!(["--auto"])),
        ("balloon = true", json!(["--auto"])),
        ("balloon.auto = true", json!(["--auto"])),
        (
            "balloon.headroom = 4096",
            json!(["--headroom=4096", "--auto"]),
        ),
        ("balloon.auto = false", json!([])),
        ("balloon.size = '128M'", json!(["--size=128M"])),
    ] {
        let lines = format!("cluster = 'pen'\nmin_memory = '64M'\n{balloon}");
        assert_eq!(flags(&lines), expected, "with {balloon:?}");
    }
    assert_eq!(flags("cluster = 'pen'\nballoon = true"), json!([]));
}

#[test]
fn a_size_that_a_running_balloon_is_given_ends_its_auto() {
    for lines in ["", "balloon.auto = true"] {
        let text = format!(
            "kernel = 'Image'\nconsole = false\ncluster = 'pen'\nmin_memory = '64M'\n{lines}"
        );
        let mut config = Config::parse(text.as_bytes(), Path::new("web.toml")).unwrap();
        config.devices[0].set("size", &["96M"]).unwrap();
        assert_eq!(config.devices[0].command(1)[4..], ["--size=96M"]);
    }
}

#[test]
fn no_two_disks_share_a_serial_and_the_first_with_a_name_keeps_it() {
    let serials = |disks: &str| {
        let text = format!("kernel = 'Image'\nconsole = false\ndisk = [{disks}]");
        let config = Config::parse(text.as_bytes(), Path::new("web.toml")).unwrap();
        let words = config.devices.iter().flat_map(|disk| disk.command(1));
        let serials = words.filter_map(|word| Some(word.strip_prefix("--serial=")?.to_owned()));
        serials.collect::<Vec<_>>().join(" ")
    };
    for (disks, expected) in [
        ("'a/disk'", ""),
        ("'a/root', 'a/data'", "root data"),
        ("'a/disk', 'b/disk', 'c/disk'", "disk disk-1 disk-2"),
        ("'a/disk', 'b/disk', 'disk-1'", "disk disk-2 disk-1"),
        ("'disk', { path = 'x', serial = 'disk' }", "disk-0 disk"),
        ("{ path = 'a/disk', serial = 'x' }, 'b/disk'", "x disk"),
        (
            "'debian-13-generic-riscv64-a', 'debian-13-generic-riscv64-b'",
            "debian-13-generic-ri debian-13-generic--1",
        ),
        ("'a/xéééééééééé', 'b/xéééééééééé'", "xéééééééé-1"),
    ] {
        assert_eq!(serials(disks), expected);
    }
    let twice = "kernel = 'boot/Image'\n\
                 disk = [{ path = 'a.img', serial = 'off' }, { path = 'b.img', serial = 'off' }]";
    assert_says(&check(twice).unwrap_err(), &["serial off is used twice"]);
}

#[test]
fn check_gives_the_words_that_allow_each_backing_file_and_finds_one_that_is_written() {
    let folder = folder();
    let script = "qemu-img create -qf qcow2 -b ../a.img -F raw boot/middle
                  qemu-img create -qf qcow2 -b boot/middle -F qcow2 top";
    let mut shell = Command::new("sh");
    let made = shell.args(["-ec", script]).current_dir(&folder).status();
    assert!(made.unwrap().success());
    let check = |lines: &str| {
        let text =
            format!("kernel = 'boot/Image'\n[[disk]]\npath = 'top'\nformat = 'qcow2'\n{lines}");
        check_in(folder.path(), &[("web.toml", text.as_bytes())])
    };

    let first = r#"backing = "boot/middle""#;
    let both = r#"backing = ["boot/middle", "a.img"]"#;
    assert_says(&check("").unwrap_err(), &[first, "--backing boot/middle"]);
    assert_says(&check(first).unwrap_err(), &[both, "--backing a.img"]);
    assert_says(
        &check("backing = 'boot'").unwrap_err(),
        &["not been allowed"],
    );
    let command = &check(both).unwrap()[0]["devices"][0]["command"];
    assert_eq!(
        command.as_array().unwrap()[6..],
        ["--backing=boot/middle", "--backing=a.img"]
    );
    let written = check("backing = '.'\n[[disk]]\npath = 'a.img'").unwrap_err();
    assert_says(
        &written,
        &["the disk a.img is used twice, as the backing file"],
    );
}

#[test]
fn a_daemons_cpus_keep_their_order() {
    assert_eq!(flags("rng.cpu = [3, 1, 1]"), json!(["--cpu=3,1,1"]));
    assert_eq!(flags("rng.cpu = '4, 1-2'"), json!(["--cpu=4,1-2"]));
}

#[test]
fn json_gives_hart_ids_as_the_file_does() {
    let guest = check("kernel = 'boot/Image'\nhart_ids = [2, 3]").unwrap();
    assert_eq!(guest["hart_ids"], json!([2, 3]));
}

#[test]
fn the_manuals_examples_parse() {
    let manual = fs::read_to_string(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../docs/guest-toml.md"
    ))
    .unwrap();
    let examples: Vec<_> = manual.split("```toml\n").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        Config::parse(
            example.split("```").next().unwrap().as_bytes(),
            Path::new("web.toml"),
        )
        .unwrap();
    }
}

proptest! {
    #![proptest_config(common::seeded())]

    #[test]
    fn a_damaged_file_is_read_or_gets_an_error_that_names_it(
        edits in prop::collection::vec((0..TYPICAL.len(), "[\\[\\]{}=.,\"'\n#0-9a-z\u{e9}\u{201c} -]{1,3}"), 1..4),
    ) {
        let mut bytes = TYPICAL.as_bytes().to_vec();
        for (at, text) in edits {
            bytes.splice(at..=at, text.bytes());
        }
        for error in Config::parse(&bytes, Path::new("web.toml")).err().unwrap_or_default() {
            prop_assert!(error.to_string().starts_with("web.toml:"));
        }
    }
}
