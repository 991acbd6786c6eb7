//! Building from an OpenSBI tree and a kernel's headers that the user gives.

use khv_board_tests::Board;
use khv_install_tests::sh;
use xtask::dist::{Architecture, Dist};
use xtask::kernel::Kernel;
use xtask::{files, firmware, opensbi};

#[test]
fn a_folder_that_is_not_opensbi_or_is_too_old_is_refused_by_name() {
    let tree = tempfile::tempdir().unwrap();
    let refusal = || format!("{:#}", opensbi::version(tree.path()).unwrap_err());
    assert!(refusal().contains("is not OpenSBI's source"));
    let header = "#define OPENSBI_VERSION_MAJOR 1\n#define OPENSBI_VERSION_MINOR 5\n";
    files::write(&tree.path().join("include/sbi/sbi_version.h"), header).unwrap();
    assert!(refusal().contains("is OpenSBI 1.5\n  KHV has patches for 1.6, 1.8, 1.9"));
}

#[test]
#[ignore = "a soak"]
fn soak_the_opensbi_of_debian_unstable_is_packaged_and_runs_a_guest() {
    let tree = firmware::shipped_source().unwrap();
    let (major, minor) = opensbi::version(&tree).unwrap();
    assert!((major, minor) > (1, 6));

    let out = tempfile::tempdir().unwrap();
    let dist = Dist {
        architectures: vec![Architecture::Riscv64],
        opensbi: Some(tree.clone()),
        kernel_headers: Some(Kernel::riscv().unwrap().headers()),
        quick: true,
        ..Dist::default()
    };
    dist.build(out.path()).unwrap();
    sh(
        out.path(),
        &format!(
            "dpkg-deb --field khv-firmware_*.deb Description | grep 'OpenSBI {major}.{minor} '
             dpkg-deb --extract khv-modules-*.deb module; cp module/usr/lib/modules/*/extra/khv.ko ."
        ),
    );

    // With Smepmp, which later versions of OpenSBI set up in another way.
    let builder = Board::builder().opensbi(&tree).cpu("rv64,smepmp=on");
    let board = builder.without_module().boot();
    let banner = format!("OpenSBI v{major}.{minor}");
    assert!(board.serial_log().contains(&banner));
    board.copy_in(out.path().join("khv.ko"));
    board.sh("insmod khv.ko; copy-rootfs disk.img");
    let before = board.inventory();
    let guest = board.guest(1).harts(2).append("root=/dev/vda");
    assert_eq!(guest.daemon("khv-blk --disk disk.img").run("nproc"), "2\n");
    assert_eq!(board.inventory(), before);
    board.assert_no_kernel_warning();
}
