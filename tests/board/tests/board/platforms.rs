//! What real platforms do and QEMU's does not, imitated in the firmware's source or the device tree.

use khv_board_tests::{Board, Kind};

const CREATE: &str = "khv create 1 --memory 16M --kernel /usr/share/khv/tests/probe";
const INIT: &str = "lib/sbi/sbi_init.c";

#[track_caller]
fn assert_cannot_run_guests(board: &Board, cause: &str) {
    for command in ["khv doctor", CREATE] {
        let output = board.try_sh(command);
        assert_eq!(output.status, 1);
        assert!(
            (output.stdout + &output.stderr).contains(cause),
            "{command}"
        );
    }
}

/// The K3 has the first, and T-Head's cores the second.
#[test]
fn guests_run_beside_a_locked_entry_where_addresses_read_back_short_and_the_root_boots_one_cpu() {
    let board = Board::builder()
        .edit_firmware(
            INIT,
            "\trc = sbi_hart_init(scratch, true);",
            "sbi_domain_root_add_memrange(0x7000000, 0x100000, 0x100000,
                 SBI_DOMAIN_MEMREGION_MMIO | SBI_DOMAIN_MEMREGION_ENF_PERMISSIONS);
             rc = sbi_hart_init(scratch, true);",
        )
        .edit_firmware(
            "lib/sbi/khv/pmp.c",
            "csr_read_num(CSR_PMPADDR0 + i)",
            "(csr_read_num(CSR_PMPADDR0 + i) & ~511UL)",
        )
        .append("maxcpus=1")
        .boot();
    assert!(board.sh("khv doctor").contains("15 entries"));
    let log = board.probe("--harts 3", "touch,0x80200000 signals,5");
    assert_eq!(log, "touch 0x80200000: causes 5 7 1\nsignalled 5\n");
    board.sh("khv selftest --dir .");
    board.assert_no_kernel_warning();
}

/// As the EIC7700 does. Memory is opened again later, as its own code would.
#[test]
fn a_platform_that_locks_memory_away_from_the_firmware_boots_and_is_refused() {
    let board = Board::builder()
        .edit_firmware(
            INIT,
            "\trc = sbi_ecall_init();",
            "pmp_set(0, 0, scratch->fw_start, 20); pmp_set(5, 0, 0, 31); pmp_set(14, PMP_L, 0, 39);
             rc = sbi_ecall_init(); pmp_set(13, 0, 0, 64);",
        )
        .harts(2)
        .boot();
    assert_cannot_run_guests(&board, "locks PMP entries");
}

#[test]
fn where_linux_does_not_reserve_the_firmwares_memory_no_guest_runs_and_the_overlay_mends_that() {
    let board = Board::builder()
        .plain_tree()
        .edit_firmware(
            "lib/sbi/khv/layout.c",
            "\"khv-control\", khv.control,",
            "\"khv-control\", khv.control - (32 << 20),",
        )
        .packages(&["device-tree-compiler"])
        .boot();
    assert_cannot_run_guests(&board, "does not reserve it");
    let refusal = board.try_sh(CREATE).stderr;
    let (_, address) = refusal.split_once("at 0x").unwrap();
    let (address, _) = address.split_once(',').unwrap();

    let named = board.sh(&format!(
        "khv board overlay khv.dtbo; fdtoverlay -i /sys/firmware/fdt -o new.dtb khv.dtbo
         fdtget new.dtb /khv memory-region | cut -d' ' -f1
         fdtget new.dtb /reserved-memory/khv-control@{address} phandle
         fdtget -tx new.dtb /khv khv,guarded"
    ));
    let lines = Vec::from_iter(named.lines());
    assert_eq!(lines, [lines[1], lines[0], "0 100000 0 1000"]);
}

#[test]
fn the_selftest_names_a_fence_that_the_firmware_leaves_out() {
    let board = Board::builder()
        .edit_firmware(
            "lib/sbi/khv/devices.c",
            "plan->count = 0;",
            "plan->count = 0; khv_pmp_add(plan, &khv.pool, KHV_PMP_RWX);",
        )
        .edit_firmware(
            "lib/sbi/khv/seal.c",
            "is_any_shut && i",
            "!is_any_shut && false && i",
        )
        .harts(2)
        .boot();
    let report = board.try_sh("khv selftest --dir .");
    let failed = Vec::from_iter(report.stdout.lines().filter(|it| it.starts_with("failed")));
    assert!(report.status == 1 && failed.len() == 2, "{}", report.stdout);
    assert!(failed[0].contains("guests: a guest on hart 0 can read the rest of the pool"));
    assert!(failed[1].contains("can write a register that resets the board, at 0x100000"));
}

/// A PCI function's memory is a second view of the board's. With Smepmp, later versions of OpenSBI
/// would use the first PMP entry for the root's console calls.
#[test]
fn the_root_cannot_read_a_sealed_guest_through_an_alias() {
    let memory = tempfile::NamedTempFile::new().unwrap();
    let backend = |id| {
        format!(
            "memory-backend-file,id={id},size=1G,share=on,mem-path={}",
            memory.path().display()
        )
    };
    let board = Board::builder()
        .memory("1G")
        .opensbi(&xtask::firmware::shipped_source().unwrap())
        .cpu("rv64,smepmp=true")
        .append("earlycon=sbi keep_bootcon")
        .qemu_args(&["-object", &backend("ram"), "-machine", "memory-backend=ram"])
        .qemu_args(&[
            "-object",
            &backend("alias"),
            "-device",
            "ivshmem-plain,memdev=alias,addr=8",
        ])
        .device_tree("&{/khv} { khv,aliases = <4 0 0 0x40000000>; };")
        .boot();
    let base = board.layout().pool.start;
    let alias = base - 0x8000_0000 + 0x4_0000_0000;
    board.create_probe(1, &format!("--sealed --memory-base {base:#x}"), "idle");
    board.sh("echo 1 >/sys/bus/pci/devices/0000:00:08.0/enable; khv start 1");
    board.wait_for_log(1, "idle");
    assert_ne!(board.read_memory(base, 8), [0; 8]);
    assert_eq!(board.read_memory(alias, 8), board.read_memory(base, 8));
    let reads = |before: &str| {
        board
            .try_sh(&format!("{before}; taskset 1 devmem {alias:#x}"))
            .status
            < 128
    };
    assert!(!reads(":"));
    assert!(!reads(
        "khv stop 1; khv destroy 1; taskset 1 sh -c 'echo \"<3>a call\" >/dev/kmsg'"
    ));
    let report = board.sh("khv selftest --dir .");
    assert!(report.contains("aliases: no hart reaches"), "{report}");
}

/// RAM stands in for the registers.
#[test]
fn a_boards_own_devices_and_extensions_reach_a_guest_as_it_can_use_them() {
    let board = Board::builder()
        .cpu("rv64,zkr=true")
        .append("iomem=relaxed")
        .device_tree(
            r#"/ {
                aliases { serial0 = "/soc/serial@10000000"; serial1 = "/bus/serial@10000"; };
                reserved-memory { fake@a0000000 { reg = <0 0xa0000000 0 0x200000>; no-map; }; };
                baud: baud { compatible = "fixed-clock"; #clock-cells = <0>; clock-frequency = <24000000>; };
                bus {
                    compatible = "simple-bus"; #address-cells = <1>; #size-cells = <1>;
                    ranges = <0 0 0xa0000000 0x200000>; dma-ranges = <0 0 0 0xd0000000>; dma-noncoherent;
                    lines: reset@0 { compatible = "snps,dw-high-reset"; reg = <0 4>; #reset-cells = <1>; };
                    serial@10000 {
                        compatible = "snps,dw-apb-uart"; reg = <0x10000 0x1000>; reg-shift = <2>; reg-io-width = <4>;
                        clocks = <&baud>; clock-names = "baudclk"; resets = <&lines 0>;
                    };
                    engine@20000 { compatible = "khv,test-engine"; reg = <0x20000 0x1000>; };
                    watchdog@30000 { compatible = "khv,test-watchdog"; reg = <0x30000 0x100>; status = "disabled"; };
                };
            };"#,
        )
        .boot();
    board.create_probe(1, "--device /bus/serial@10000", "off");
    assert_eq!(
        board.sh("devmem 0xa0000000"),
        "0x00000000\n",
        "it is held in reset"
    );
    let source = board.sh("khv show 1 --dts; khv destroy 1");
    for words in [
        "clock-frequency = <0x16e3600>",
        "clocks = <&clock0_0>",
        "\"baudclk\"",
        "dma-noncoherent",
    ] {
        assert_eq!(source.matches(words).count(), 1, "{words} in {source}");
    }

    let engine = format!("{CREATE} --trusted --device /bus/engine@20000");
    board.assert_refused(
        &format!("{engine} --memory-base 0xe0000000"),
        &["0x0..0xd0000000"],
    );
    board.assert_refused(
        &format!("{CREATE} --sealed"),
        &["/bus/watchdog@30000 (at 0xa0030000)"],
    );
    assert!(
        board
            .sh("khv board overlay")
            .contains("0x0 0xa0030000 0x0 0x1000>")
    );

    let board = board.with_guests(Kind::Vm, "32M");
    board.assert_refused(&format!("{engine} --cluster vms"), &["bare-metal guest"]);
    board.create_probe(1, "", "off");
    assert!(
        board.sh("cat /proc/cpuinfo").contains("zkr")
            && !board.sh("khv show 1 --dts").contains("zkr")
    );
    board.assert_no_kernel_warning();
}
