//! What `khv run` keeps and passes on to the daemons that it supervises.

use std::process::Command;

use khv_board_tests::Board;

const PROBE: &str = "--kernel /usr/share/khv/tests/probe --memory 16M";

#[test]
fn a_daemon_that_refuses_a_replaced_image_is_tried_slowly_and_serves_it_after_a_reboot() {
    let board = Board::shared();
    board.sh(&format!(
        "truncate -s 1M disk.img next.img
         khv run {PROBE} --disk disk.img --append 'probe=disk,10,0 probe=idle probe=reboot' \
             >run.log 2>&1 &
         await 'grep -q idle run.log'
         mv next.img disk.img
         kill -KILL $(pidof khv-blk)
         await '[ $(grep -c ^khv-blk: run.log) -ge 4 ]'"
    ));
    let log = board.sh("cat run.log");
    let said = |words| log.matches(words).count();
    assert!(said("was using another file") >= 4, "{log}");
    assert_eq!(said("starting it again"), 1, "{log}");
    assert_eq!(said("before it was ready"), 1, "{log}");
    assert_eq!(board.state("1"), "running");
    board.sh("cmp -n 1048576 disk.img /dev/zero");

    board.sh("khv stop --timeout 1h 1 >/dev/null 2>&1 &
         await '[ $(grep -c \"verified 10\" run.log) = 2 ]'
         grep -q 'runs again' run.log; grep -q 0000009 disk.img");
}

#[test]
fn run_allows_a_backing_file_only_when_told_and_gives_two_disks_two_serials() {
    let folder = tempfile::tempdir().unwrap();
    let script = "mkdir -p vm/a vm/b; cd vm; truncate -s 1M base
                  for disk in a b; do qemu-img create -qf qcow2 -b ../base -F raw $disk/disk; done";
    let mut shell = Command::new("sh");
    let made = shell.args(["-ec", script]).current_dir(&folder).status();
    assert!(made.unwrap().success());
    let board = Board::shared();
    board.copy_in(folder.path().join("vm"));

    let run = format!(
        "khv run {PROBE} --append 'probe=disk,10,0 probe=idle' --disk vm/a/disk --disk vm/b/disk"
    );
    board.assert_refused(&format!("{run} --backing vm"), &["add --format qcow2"]);
    board.assert_refused(
        &format!("{run} --format qcow2 --backing vm/a"),
        &["--backing /work/vm/base"],
    );
    board.sh(&format!(
        "{run} --format qcow2 --backing vm/base >run.log 2>&1 &
         await 'grep -q \"verified 10\" run.log'"
    ));
    let serials = "for pid in $(pidof khv-blk); do tr '\\0' '\\n' </proc/$pid/cmdline; done";
    assert_eq!(
        board.sh(&format!("{serials} | grep serial | sort")),
        "--serial=disk\n--serial=disk-1\n"
    );
}
