//! The kernel module itself: its device nodes, and its build options.

use khv_board_tests::Board;
use xtask::kernel::Kernel;
use xtask::workspace::Workspace;

const CREATE: &str = "khv create 1 --memory 4M --kernel /usr/share/khv/tests/probe";

#[test]
fn a_guest_outlives_the_file_system_of_the_nodes_that_it_was_made_through() {
    let board = Board::shared();
    // As in a container. A guest's node has the same number each time that it is the only one.
    board.sh(&format!(
        "number() {{ tr : ' ' </sys/class/misc/$1/dev; }}
         {CREATE}; node=$(number khv1); khv destroy 1
         unshare -m sh -ec \"mount -t tmpfs none /dev; cd /dev
             mknod khv c $(number khv); mknod khv1 c $node; mknod null c 1 3; mknod urandom c 1 9
             {CREATE} --append probe=off\""
    ));
    board.finish_probe(1);
    assert!(!board.sh("dmesg").contains("Busy inodes"));
    board.assert_no_kernel_warning();
}

#[test]
fn a_module_that_is_built_without_a_feature_refuses_it_and_runs_other_guests() {
    const NO_VM_GUESTS: &str = "KHV_VM_GUESTS=n";
    const NO_PASS_THROUGH: &str = "KHV_PASS_THROUGH=n";
    const NO_CHANNELS: &str = "KHV_CHANNELS=n";
    const NO_DEBUGGING: &str = "KHV_DEBUGGING=n";

    let (kernel, workspace) = (Kernel::riscv().unwrap(), Workspace::load().unwrap());
    let board = Board::builder().without_module().boot();
    for options in [
        &[
            NO_VM_GUESTS,
            NO_PASS_THROUGH,
            NO_CHANNELS,
            NO_DEBUGGING,
            "KHV_IMSIC=n",
        ][..],
        &[NO_VM_GUESTS],
        &[NO_PASS_THROUGH],
    ] {
        let module = kernel.module_with(&workspace, "kernel-module", "khv.ko", options);
        board.copy_in(module.unwrap());
        board.sh("insmod khv.ko");
        board.probe("--harts 2", "signals,2");

        let cluster = "khv cluster create vms --memory 32M";
        if options.contains(&NO_VM_GUESTS) {
            board.assert_refused(cluster, &["KHV_VM_GUESTS=y"]);
        } else {
            board.sh(cluster);
            board.probe("--cluster vms", "off");
            board.sh("khv cluster destroy vms");
        }
        let clock = "--device /soc/rtc@101000";
        if options.contains(&NO_PASS_THROUGH) {
            board.assert_refused(&format!("{CREATE} {clock}"), &["KHV_PASS_THROUGH=y"]);
        } else {
            board.probe(clock, "alarms,1,1");
        }
        if options.contains(&NO_CHANNELS) {
            board.assert_refused("khv channel create link --size 4K", &["KHV_CHANNELS=y"]);
        }
        if options.contains(&NO_DEBUGGING) {
            board.sh(CREATE);
            board.assert_refused("khv start 1 --wait", &["KHV_DEBUGGING=y"]);
            board.sh("khv destroy 1");
        }
        board.sh("await 'rmmod khv'");
    }
    board.assert_no_kernel_warning();
}
