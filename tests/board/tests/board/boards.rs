//! Boards other than the default one. The probe tries each, and Linux does in the soaks.

use khv_board_tests::{Board, Builder, Interrupts, Kind};

fn plain_plic() -> Builder {
    Board::builder().interrupts(Interrupts::Plic)
}

fn imsics_smepmp_and_vectors() -> Builder {
    let board = Board::builder().interrupts(Interrupts::AplicImsic);
    board.cpu("rv64,smepmp=true,v=true,smstateen=true")
}

fn sifive_u() -> Builder {
    Board::builder().interrupts(Interrupts::SifiveU).harts(5)
}

fn vm_guests_without_sstc() -> Board {
    let board = plain_plic().cpu("rv64,sstc=false").boot();
    board.with_guests(Kind::Vm, "300M")
}

/// A probe on two harts is served by a daemon, and gets interrupts from it, its other hart and its timer.
fn assert_serves(board: &Board) {
    // khv-rng waits for the root's entropy, and `sifive_u` boots with none.
    board.sh("head -c 1 /dev/random >/dev/null");
    board.create_probe(1, "--harts 2", "ordered,10 signals,5 tick");
    board.serve(1, "khv-rng");
    let log = board.sh(
        "khv start 1; await 'khv logs 1 | grep -qE \"tick 2|panicked\"'
         khv logs 1; khv destroy 1",
    );
    assert!(
        log.starts_with("ordered\nsignalled 5\ntick 0\ntick 1\ntick 2\n"),
        "{log}"
    );
}

/// Gives its report.
fn assert_passes_selftest(board: &Board) -> String {
    let report = board.sh("khv selftest --dir .");
    for part in [
        "fence     root",
        "hand-over",
        "seal      none",
        "disk",
        "doorbell  it rang",
        "latency",
    ] {
        assert!(report.contains(&format!("ok       {part}")), "{report}");
    }
    report
}

/// A probe is served, is fenced in, and gets clean harts, which the root then has back.
fn assert_works(board: &Board) {
    assert_serves(board);
    let scenarios = "leftovers touch,0x80000000,0x80200000 signals,5";
    let first = board.probe("--harts 2", scenarios);
    assert_eq!(first.matches("causes 5 7 1").count(), 2);
    assert_eq!(board.probe("--harts 2", scenarios), first);
    assert_eq!(board.sh("nproc"), "4\n");
    board.assert_no_kernel_warning();
}

fn assert_owns_files_and_a_wired_device(board: &Board) {
    let log = board.probe("--hart-ids 2 --interrupts imsic", "own-file");
    assert_eq!(log, "found 0x0\nsent 0x20\n");
    assert_eq!(
        board.probe("--device /soc/rtc@101000", "alarms,2,1"),
        "alarm 1\nalarm 2\n"
    );
}

#[test]
fn on_a_plain_plic_the_doorbell_is_an_ipi_that_follows_the_roots_harts() {
    let board = plain_plic().boot();
    board.sh("! pidof khv-doorbell");
    assert_passes_selftest(&board);
    assert_doorbell_follows(&board);
}

#[test]
fn with_imsics_the_doorbell_is_a_message_that_follows_the_roots_harts() {
    let board = Board::builder().imsics().boot();
    assert_doorbell_follows(&board);
    board.sh("grep -q 'khv-doorbell .* khv$' /proc/interrupts");
}

/// The doorbell's CPU goes offline under a guest that does I/O.
fn assert_doorbell_follows(board: &Board) {
    // Any hart can win the boot, so the guest's may have any CPU number.
    board.sh("truncate -s 1M disk.img");
    board.create_probe(1, "", "disk,200,0");
    board.serve(1, "khv-blk --disk disk.img --poll off");
    board.sh("khv start 1; cd /sys/devices/system/cpu
              set -- $(grep -l 1 cpu*/online)
              for online in $1 $2 $3 $1 $2; do echo 0 >$online; echo 1 >$online; done
              khv wait 1; khv destroy 1; rmmod khv; insmod /opt/khv/khv.ko");
    assert_works(board);
}

#[test]
fn firmware_that_cannot_tell_its_layout_or_ring_by_an_ipi_is_polled() {
    let board = plain_plic()
        .edit_firmware("lib/sbi/khv/root_calls.c", "KHV_FIRMWARE_FEATURES", "0")
        .boot();
    board.sh("pidof khv-doorbell");
    assert_works(&board);
    assert_eq!(board.probe("--sealed", "off"), "");
}

#[test]
fn the_shipped_firmware_passes_the_selftest_and_takes_its_memory_from_a_plain_tree() {
    let source = xtask::firmware::shipped_source().unwrap();
    let board = imsics_smepmp_and_vectors()
        .opensbi(&source)
        .plain_tree()
        .boot();
    assert!(board.serial_log().contains("smepmp") && !board.serial_log().contains("OpenSBI v1.6"));
    let report = assert_passes_selftest(&board);
    assert!(report.contains("512 MiB, with 512 MiB free"), "{report}");
    board.sh("! pidof khv-doorbell; ls -d /proc/device-tree/reserved-memory/khv-pool@*");
    assert_works(&board);
    assert_owns_files_and_a_wired_device(&board);
}

#[test]
fn the_module_builds_and_runs_on_the_newest_backported_kernel() {
    let board = plain_plic().backported_kernel().boot();
    assert!(!board.sh("uname -r").starts_with("6.12."));
    assert_passes_selftest(&board);
    assert_serves(&board.with_guests(Kind::Vm, "64M"));
}

#[test]
fn a_board_with_imsics_smepmp_and_vectors_works() {
    let board = imsics_smepmp_and_vectors().boot();
    assert!(board.serial_log().contains("smepmp"));
    assert_works(&board);
    assert_owns_files_and_a_wired_device(&board);
    let shown = board.sh("khv cluster create vms --memory 80M
                          khv create 1 --memory 64M --cluster vms --kernel /usr/share/khv/Image; khv show 1");
    assert!(shown.contains("no guest interrupt files"), "{shown}");
}

#[test]
fn vm_guests_work_without_sstc_on_a_plain_plic() {
    assert_serves(&vm_guests_without_sstc());
}

#[test]
fn a_cpu_without_the_hypervisor_extension_works_and_refuses_a_cluster_by_name() {
    let board = Board::builder().cpu("rv64,h=false").boot();
    let isa = board.sh("awk '/^isa/ { print $3; exit }' /proc/cpuinfo");
    assert!(isa.starts_with("rv64imafdc_"), "{isa}");
    let refused = board.try_sh("khv cluster create vms --memory 64M");
    assert_ne!(refused.status, 0);
    assert!(refused.stderr.contains("H extension"), "{}", refused.stderr);
    assert_works(&board);
}

#[test]
fn a_sifive_u54_works() {
    assert_works(&Board::builder().cpu("sifive-u54").boot());
}

#[test]
fn sifive_u_works_and_its_hart_without_s_mode_is_refused() {
    let board = sifive_u().boot();
    assert_passes_selftest(&board);
    // Its harts have no time CSR. The firmware's short path for that counts nothing.
    board.create_probe(1, "", "times");
    board.sh("khv start 1; khv wait 1");
    assert_eq!(board.total(1, "emulations"), 1);
    board.sh("khv destroy 1");
    let create = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe --hart-ids 0";
    board.assert_refused(create, &["hart 0", "S-mode"]);
    assert_works(&board);
}

#[test]
fn a_cpu_with_no_pmp_is_refused_by_name() {
    let board = Board::builder().cpu("rv64,pmp=false").boot();
    let refused = board.try_sh("khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe");
    assert_ne!(refused.status, 0);
    assert!(refused.stderr.contains("PMP"), "{}", refused.stderr);
    assert_eq!(board.sh("nproc"), "4\n");
}

#[test]
#[ignore = "a soak"]
fn soak_linux_on_two_harts_reads_its_disk_under_every_other_interrupt_controller() {
    for board in [plain_plic(), imsics_smepmp_and_vectors(), sifive_u()] {
        let board = board.boot();
        let sum = board.sh("head -c 1048576 /dev/urandom >disk.img; md5sum <disk.img");
        let guest = board.guest(1).harts(2).daemon("khv-blk --disk disk.img");
        assert_eq!(guest.run("nproc; md5sum </dev/vda"), format!("2\n{sum}"));
        assert_works(&board);
    }
}

#[test]
#[ignore = "a soak"]
fn soak_linux_runs_as_a_vm_guest_without_sstc_on_a_plain_plic() {
    let board = vm_guests_without_sstc();
    let guest = board.guest(1).harts(2).daemon("khv-rng");
    let script =
        "grep -c sstc /proc/cpuinfo || true; sleep 1; head -c 64 /dev/hwrng | wc -c; nproc";
    assert_eq!(guest.run(script), "0\n64\n2\n");
}
