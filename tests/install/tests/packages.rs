//! What is installed on the host. Each of these needs a whole build of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use khv_install_tests::{getting_started, sh};
use khv_rig::{Process, Qemu};
use serde_json::Value;
use xtask::command::{Run, quote};
use xtask::dist::VERSION;
use xtask::workspace::{self, Workspace, cargo};

/// The crates of `crates/` that are published, and whether each has a program.
fn published() -> Vec<(String, bool)> {
    let json = cargo(&["metadata", "--no-deps", "--format-version=1"]).capture();
    let metadata: Value = serde_json::from_str(&json.unwrap()).unwrap();
    let describe = |package: &Value| {
        let mut targets = package["targets"].as_array().unwrap().iter();
        let has_program = targets.any(|target| target["kind"][0] == "bin");
        (package["name"].as_str().unwrap().to_owned(), has_program)
    };
    let packages = metadata["packages"].as_array().unwrap().iter();
    Vec::from_iter(packages.filter(|it| it["publish"].is_null()).map(describe))
}

fn programs() -> impl Iterator<Item = String> {
    (published().into_iter()).filter_map(|(name, has_program)| has_program.then_some(name))
}

fn target() -> PathBuf {
    Workspace::load().unwrap().work("crates")
}

/// Cargo, with the crates from elsewhere built once for all of these tests and their next run.
fn users_cargo(args: &[&str]) -> Command {
    let mut cargo = cargo(args);
    cargo.env("CARGO_TARGET_DIR", target());
    cargo.env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo
}

fn assert_serves_a_disk_to_qemu(khv_blk: &Path) {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    sh(
        folder,
        "echo from the host >disk.img; truncate -s 1M disk.img",
    );
    let mut daemon = Command::new(khv_blk);
    daemon.args(["--socket-path=blk.sock", "--disk=disk.img"]);
    let mut daemon = Process::spawn(daemon.current_dir(folder));
    daemon.wait_for_socket(folder.join("blk.sock"));

    let mut guest = Qemu::new()
        .vhost_user("disk", folder.join("blk.sock"))
        .device("vhost-user-blk-pci,chardev=disk")
        .boot();
    let script = "head -n 1 /dev/vda; echo from the guest | dd of=/dev/vda conv=fsync status=none";
    assert_eq!(guest.run(script), "from the host\n");
    guest.power_off();
    assert!(daemon.terminate().success());
    assert_eq!(sh(folder, "head -n 1 disk.img"), "from the guest\n");
}

/// Runs the build of `docs/getting-started.md`, and copies what it makes out of the checkout.
fn dist() -> tempfile::TempDir {
    let files = sh(&workspace::path(""), &getting_started("Build the packages"));
    let folder = tempfile::tempdir().unwrap();
    for file in files.lines().map(Path::new) {
        fs::copy(file, folder.path().join(file.file_name().unwrap())).unwrap();
    }
    folder
}

#[test]
#[ignore = "a soak"]
fn soak_dist_the_installed_amd64_package_has_its_manuals_and_serves_qemu() {
    let folder = dist();
    let folder = folder.path();
    // Into a root of its own, which has none of the packages that the units need.
    sh(
        folder,
        "mkdir -p root/var/lib/dpkg; touch root/var/lib/dpkg/status
         dpkg --root=\"$PWD/root\" --log=log --force-script-chrootless,not-root,depends --install khv_*_amd64.deb
         grep -q ^khv: root/etc/group",
    );
    let usr = folder.join("root/usr");
    for name in programs() {
        let script = format!(
            "man -l share/man/man1/{name}.1.gz | grep -q -e --version
             bash -c 'source share/bash-completion/completions/{name}; complete -p {name}'
             test -s share/zsh/vendor-completions/_{name} -a -s share/fish/vendor_completions.d/{name}.fish
             ldd bin/{name} 2>&1 | grep -qE 'statically linked|not a dynamic'"
        );
        sh(&usr, &script);
    }
    for file in xtask::files::list(&usr.join("share/qemu/vhost-user")).unwrap() {
        let descriptor: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
        let binary = descriptor["binary"].as_str().unwrap();
        let answer = sh(folder, &format!("root{binary} --print-capabilities"));
        let answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(answer["type"], descriptor["type"], "{binary}");
    }
    assert_serves_a_disk_to_qemu(&usr.join("bin/khv-blk"));

    let version = sh(
        folder,
        "tar -xf khv-*-riscv64.tar.gz; qemu-riscv64 khv-*-riscv64/bin/khv -V",
    );
    assert_eq!(version, format!("khv {VERSION}\n"));
}

/// A disk whose first sector prints `text` on the serial port and switches the machine off.
fn boot_disk(text: &str) -> Vec<u8> {
    // The BIOS sends the rest of its own output at the next tick of the timer.
    let mut disk = vec![0xfb, 0xf4, 0xf4, 0xf4]; // sti; hlt; hlt; hlt
    disk.extend([0xba, 0xf8, 0x03]); // mov dx, 0x3f8
    for byte in text.bytes() {
        disk.extend([0xb0, byte, 0xee]); // mov al, byte; out dx, al
    }
    // mov dx, 0x604; mov ax, 0x2000; out dx, ax; jmp $
    disk.extend([0xba, 0x04, 0x06, 0xb8, 0x00, 0x20, 0xef, 0xeb, 0xfe]);
    disk.resize(510, 0);
    disk.extend([0x55, 0xaa]);
    disk.resize(1 << 20, 0);
    disk
}

#[test]
#[ignore = "a soak"]
fn soak_dist_getting_started_boots_a_guest_on_a_server() {
    let folder = dist();
    fs::write(
        folder.path().join("disk.img"),
        boot_disk("up from the disk"),
    )
    .unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-ec", &getting_started("On an x86 server")]);
    let mut shell = Process::spawn(
        shell
            .current_dir(&folder)
            .stdin(std::process::Stdio::null()),
    );
    assert!(shell.wait().success());
    assert!(shell.output().contains("up from the disk"));
}

#[test]
#[ignore = "a soak"]
fn soak_cargo_installs_each_program_from_a_clone_and_khv_blk_serves_qemu() {
    let folder = tempfile::tempdir().unwrap();
    // What is in the checkout now, committed or not.
    let snapshot = format!(
        "git init --quiet clone; cd clone
         git --work-tree={} add --all
         git -c user.name=test -c user.email=test@localhost commit --quiet --message=snapshot",
        quote(&workspace::path("").to_string_lossy())
    );
    sh(folder.path(), &snapshot);
    let url = format!("file://{}/clone", folder.path().display());
    for name in programs() {
        users_cargo(&["install", "--debug", "--root=.", "--git", &url, &name])
            .current_dir(&folder)
            .capture()
            .unwrap();
        let version = sh(folder.path(), &format!("bin/{name} --version"));
        assert_eq!(version, format!("{name} {VERSION}\n"));
    }
    assert_serves_a_disk_to_qemu(&folder.path().join("bin/khv-blk"));
}

#[test]
#[ignore = "a soak"]
fn soak_cargo_packages_every_crate_and_an_outside_project_builds_against_them() {
    let crates = published();
    users_cargo(&["package", "--locked", "--allow-dirty"])
        .args(crates.iter().map(|(name, _)| format!("--package={name}")))
        .capture()
        .unwrap();

    let project = tempfile::tempdir().unwrap();
    let (mut needed, mut found, mut program) = (String::new(), String::new(), String::new());
    for (name, _) in &crates {
        let archive = target().join(format!("package/{name}-{VERSION}.crate"));
        sh(
            project.path(),
            &format!("tar -xf {}", quote(&archive.to_string_lossy())),
        );
        if !project
            .path()
            .join(format!("{name}-{VERSION}/src/lib.rs"))
            .exists()
        {
            continue;
        }
        needed += &format!("{name} = '{VERSION}'\n");
        found += &format!("{name} = {{ path = '{name}-{VERSION}' }}\n");
        program += &format!("use {} as _;\n", name.replace('-', "_"));
    }
    program += r#"fn main() {
        let disk = khv_blk::Disk::open("disk.img", &Default::default()).unwrap();
        println!("{}", khv_units::Size(disk.size()));
    }"#;
    let manifest = format!(
        "[package]\nname = 'outside'\nedition = '2024'\n[dependencies]\n{needed}[patch.crates-io]\n{found}"
    );
    xtask::files::write(&project.path().join("Cargo.toml"), manifest).unwrap();
    xtask::files::write(&project.path().join("src/main.rs"), program).unwrap();
    sh(project.path(), "truncate -s 3M disk.img");
    let output = users_cargo(&["run"]).current_dir(&project).capture();
    assert_eq!(output.unwrap(), "3 MiB\n");
}
