//! The emulated guest works, with QEMU's own devices.

use khv_rig::Qemu;

#[test]
fn a_guest_runs_scripts_and_host_programs_and_survives_a_migration() {
    let machine = Qemu::new().device("virtio-rng-pci").program("socat");
    let mut guest = machine.boot();
    assert_eq!(guest.run("head -c 9 /dev/hwrng | wc -c"), "9\n");
    assert_eq!(guest.try_run("echo 'é' >&2\nexit 3"), (3, "é\n".into()));
    guest.run("mkfifo /tmp/in; socat -u /tmp/in CREATE:/tmp/out & echo before > /tmp/note");

    let mut guest = guest.migrate(&machine);
    let script = "cat /tmp/note > /tmp/in; until [ -s /tmp/out ]; do sleep 0.1; done; cat /tmp/out";
    assert_eq!(guest.run(script), "before\n");
    guest.power_off();
}
