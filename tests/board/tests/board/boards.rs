//! Boards other than the default one.

use khv_board_tests::{Board, Interrupts, Kind};

/// A Linux guest on two harts reads its disk; a probe is fenced in, and gets clean harts.
fn assert_works(board: &Board) {
    let sum = board.sh("head -c 1048576 /dev/urandom >disk.img; md5sum <disk.img");
    let guest = board.guest(1).harts(2).daemon("khv-blk --disk disk.img");
    assert_eq!(guest.run("nproc; md5sum </dev/vda"), format!("2\n{sum}"));

    let scenarios = "leftovers touch,0x80000000,0x80200000 signals,5";
    let first = board.probe("--harts 2", scenarios);
    assert_eq!(first.matches("causes 5 7 1").count(), 2);
    assert_eq!(board.probe("--harts 2", scenarios), first);
    assert_eq!(board.sh("nproc"), "4\n");
    board.assert_no_kernel_warning();
}

#[test]
fn a_board_with_a_plain_plic_and_no_doorbell_is_polled() {
    let board = Board::builder().interrupts(Interrupts::Plic).boot();
    board.sh("pidof khv-doorbell");
    assert_works(&board);
}

#[test]
fn a_board_with_imsics_smepmp_and_vectors_works() {
    let board = Board::builder().interrupts(Interrupts::AplicImsic);
    let board = board.cpu("rv64,smepmp=true,v=true,smstateen=true").boot();
    assert!(board.serial_log().contains("smepmp"));
    assert_works(&board);
}

#[test]
fn vm_guests_work_without_sstc_and_without_a_doorbell() {
    let board = Board::builder().interrupts(Interrupts::Plic);
    let board = board.cpu("rv64,sstc=false").boot();
    let board = board.with_guests(Kind::Vm, "300M");
    let guest = board.guest(1).harts(2).daemon("khv-rng");
    let script =
        "grep -c sstc /proc/cpuinfo || true; sleep 1; head -c 64 /dev/hwrng | wc -c; nproc";
    assert_eq!(guest.run(script), "0\n64\n2\n");
}

#[test]
fn sifive_u_works_and_its_hart_without_s_mode_is_refused() {
    let board = Board::builder().interrupts(Interrupts::SifiveU);
    let board = board.harts(5).boot();
    board.sh("pidof khv-doorbell");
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
