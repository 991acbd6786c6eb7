//! What the sample guest promises to those who test with it.

use khv_board_tests::Board;

#[test]
fn a_long_script_s_output_and_status_reach_the_log_with_no_device() {
    let board = Board::shared();
    let mut script: String = (1..=1000).map(|line| format!("echo {line}\n")).collect();
    script += "echo; echo '<6>%s \\' >&2; printf '%02000d\\n' 0; sleep 999 & printf last; exit 42";
    let output = board.guest(1).start(&script).try_finish();

    let mut expected: String = (1..=1000).map(|line| format!("{line}\n")).collect();
    let zeros = |count| "0".repeat(count);
    expected += &format!(
        "\n<6>%s \\\n{}\n{}\n{}\nlast\n",
        zeros(960),
        zeros(960),
        zeros(80)
    );
    assert_eq!((output.status, output.stdout), (42, expected));
}

#[test]
fn a_program_of_the_disk_runs_and_khv_stop_leaves_the_disk_clean() {
    let board = Board::shared();
    board.write(
        "program",
        "#!/bin/sh\nexec 3>/open\necho kept >&3\necho waiting\nsleep 999\n",
    );
    board.sh("copy-rootfs disk.img
         chmod +x program
         debugfs -w -R 'write program program' disk.img
         khv create 1 --harts 1 --memory 256M --append 'root=/dev/vda khv.exec=/program' \
             --kernel /usr/share/khv/Image --initrd /usr/share/khv/initrd.img
         khv-blk --guest 1 --disk disk.img &
         khv start 1
         await 'khv logs 1 | grep -q ^waiting'
         khv stop --timeout 120 1
         khv wait 1
         khv destroy 1");
    assert_eq!(board.sh("debugfs -R 'cat /open' disk.img"), "kept\n");
    assert!(!board.sh("dumpe2fs -h disk.img").contains("needs_recovery"));
}
