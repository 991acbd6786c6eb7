//! The firmware's UART and clock, and the machine `virt`.

use khv_board_tests::{Board, Kind, test_both_kinds};
use xtask::apt;

const SAMPLE: &str = "--kernel /usr/share/khv/Image --initrd /usr/share/khv/initrd.img";

test_both_kinds! {
    the_uart_sends_with_its_daemon_stopped_and_takes_keys,
    the_clock_has_the_roots_date_and_its_alarm_stays_with_the_guest,
    a_guest_of_the_machine_virt_has_its_own_command_line_and_only_harts_that_start,
}

fn the_uart_sends_with_its_daemon_stopped_and_takes_keys(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    let letters = String::from_iter(('a'..='z').cycle().take(5000));
    for machine in ["default", "virt"] {
        board.create_probe(1, &format!("--machine {machine}"), "flood,5000 echo");
        let shown = board.sh("khv-console --guest 1 --uart & daemon=$!
             await 'khv show 1 | grep -q ready'; kill -STOP $daemon; khv start 1
             await '[ $(khv stats 1 | awk \"/^traps/ { print \\$2 }\") -ge 10000 ]'
             kill -CONT $daemon; : >shown
             { echo more than one word; await 'grep -q WORD shown'; } |
                 socat - unix:/run/khv/1/uart >shown
             khv wait 1; cat shown");
        assert_eq!(shown, letters.clone() + "MORE THAN ONE WORD\n");
        // Only there is it the console, which the log has too.
        let log = board.sh("khv logs 1; khv destroy 1");
        assert_eq!(log, if machine == "virt" { &shown } else { "" });
    }
}

fn assert_clock_works(board: &Board) {
    let now = || board.sh("date +%s").trim().parse::<u64>().unwrap();
    let (before, log, after) = (now(), board.probe("", "clock"), now());
    let date = log.strip_prefix("date ").unwrap().strip_suffix("\nrang\n");
    assert!((before..=after).contains(&date.unwrap().parse().unwrap()));
    // It has left an alarm set.
    board.create_probe(1, "", "idle slots");
    board.sh("khv start 1");
    board.wait_for_log(1, "idle");
    let log = board.sh("khv stop 1; khv logs 1");
    assert_eq!(log, "idle\npending 0x0 status 0x0 sip 0x0\n");
}

fn the_clock_has_the_roots_date_and_its_alarm_stays_with_the_guest(kind: Kind) {
    assert_clock_works(&Board::shared().with_guests(kind, "32M"));
}

#[test]
fn without_sstc_the_alarm_shares_one_timer_with_the_guest() {
    assert_clock_works(&Board::builder().cpu("rv64,sstc=false").boot());
}

#[test]
fn linux_has_the_date_and_khv_run_shows_its_console() {
    let board = Board::shared();
    let shown = board.sh(&format!(
        "script=$(echo 'echo year $(date +%Y) >/dev/console; date -s 2001-01-01; hwclock -w' | base64 -w0)
         khv run {SAMPLE} --append \"quiet khv.run=$script\""
    ));
    // The guest has set its own clock, and not the board's.
    let year = board.sh("cut -c -4 /sys/class/rtc/rtc0/date");
    assert!(shown.contains(&format!("year {}", year.trim())), "{shown}");
}

fn a_guest_of_the_machine_virt_has_its_own_command_line_and_only_harts_that_start(kind: Kind) {
    let board = Board::shared().with_guests(kind, "32M");
    board.create_probe(1, "--machine virt --harts 2", "off");
    let source = board.sh("khv show 1 --dts");
    assert!(source.contains("bootargs = \"probe=off\";"), "{source}");
    assert_eq!(source.matches("device_type = \"cpu\"").count(), 2);

    // The header gives the tree's addresses, before and after a run.
    let header = board.sh("khv show 1 --header");
    for name in ["UART", "RTC", "VIRTIO0"] {
        let (_, rest) = header.split_once(&format!("KHV_{name}_BASE 0x")).unwrap();
        let node = format!("@{} {{", rest.lines().next().unwrap());
        assert!(source.contains(&node), "{node} in {source}");
    }
    assert_eq!(
        board.sh("khv start 1; khv wait 1; khv show 1 --header"),
        header
    );
}

#[test]
fn a_program_that_knows_virts_addresses_reads_a_disk_and_ends_by_the_finisher() {
    let board = Board::shared().with_guests(Kind::Vm, "32M");
    board.sh("printf 'disk, ' >disk.img; truncate -s 1M disk.img");
    board.create_probe(1, "--machine virt", "virt");
    board.serve(1, "khv-blk --disk disk.img");
    assert_eq!(board.finish_probe(1), "disk, 2048 sectors\n");

    for (command, status) in [("0x5555", 0), ("0x7777", 3), ("0x13333", 4)] {
        board.create_probe(1, "--machine virt", &format!("finish,{command} spin"));
        assert_eq!(board.try_sh("khv start 1; khv wait 1").status, status);
        board.sh("khv destroy 1");
    }
}

#[test]
fn debians_u_boot_for_virt_runs_unchanged_and_reads_a_disk() {
    let board = Board::shared().with_guests(Kind::Vm, "160M");
    let package = apt::RISCV.unpack(&["u-boot-qemu"]).unwrap();
    board.copy_in(package.join("usr/lib/u-boot/qemu-riscv64_smode/u-boot.bin"));
    let shown = board.sh(
        "mkdir files; echo from the disk >files/note; mke2fs -qt ext4 -d files disk.img 4M >/dev/null
         : >shown
         { await 'grep -q \"Hit any key\" shown'; echo
           await 'grep -q \"=> \" shown'
           echo 'virtio scan; load virtio 0 $loadaddr note; md.b $loadaddr d; poweroff'
         } | khv run --cluster vms --machine virt --memory 128M --kernel u-boot.bin --disk disk.img >shown
         cat shown",
    );
    assert!(shown.contains("from the disk"), "{shown}");
}

#[test]
fn the_remedy_for_an_image_that_is_linked_for_virt_works() {
    let board = Board::shared();
    let package = apt::RISCV.unpack(&["u-boot-qemu"]).unwrap();
    board.copy_in(package.join("usr/lib/u-boot/qemu-riscv64_smode/uboot.elf"));
    let refusal = board
        .try_sh("khv create 1 --memory 64M --kernel uboot.elf")
        .stderr;
    assert!(refusal.contains("linked for 0x80200000"), "{refusal}");
    let quoted = Vec::from_iter(refusal.split('`').skip(1).step_by(2));
    board.sh(&format!(
        "{}; khv create 1 --kernel uboot.elf {}; khv start 1",
        quoted[0], quoted[1]
    ));
    board.wait_for_log(1, "Hit any key");
}
