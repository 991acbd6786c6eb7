//! The packaged units, under this machine's systemd in the x86 guest.

use std::path::Path;

use khv_rig::Qemu;

const UNITS: [&str; 3] = [
    "khv-vsock@.socket",
    "khv-vsock@.service",
    "khv-vsock@.service.d/00-confine.conf",
];
/// systemd 255 and later start every process through this program.
const EXECUTOR: &str = "/usr/lib/systemd/systemd-executor";

/// Starts systemd in namespaces of its own, on a copy of the guest's files: units cannot change
/// their root while that is the initial RAM disk.
const BOOT: &str = r"
    mkdir -p /etc/systemd/system /usr/lib/systemd /system
    for target in default basic sysinit sockets; do
        printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/$target.target
    done
    echo root:x:0:0::/:/bin/sh >/etc/passwd
    printf '%s:x:%s:\n' root 0 kvm 900 khv 901 >/etc/group
    touch /etc/os-release
    ln -s /usr/local/bin/systemd-executor /usr/lib/systemd
    mount -t tmpfs -o mode=755 tmpfs /system
    cp -a /bin /etc /lib /lib64 /usr /system
    cd /system
    mkdir -p dev proc run sys tmp var/tmp
    mount --rbind /dev dev
    mount -t sysfs sysfs sys
    container=qemu unshare -f -m -p sh -c \
        'mount -t proc proc proc; mount --move . /; exec chroot . systemd --log-target=kmsg' &
    until [ -S /proc/$(pidof systemd)/root/run/systemd/private ]; do kill -0 $!; sleep 0.1; done";

/// Prints what the daemon sees in its folder, and its standing with the OOM killer.
const RESTARTS: &str = r#"
    unit=khv-vsock@vm folder=/run/khv-vsock/vm
    look() {
        socat -u OPEN:/dev/null UNIX-CONNECT:/run/khv/vhost-user/vm/vsock.sock
        systemctl start $unit
        pid=$(systemctl show --value --property=MainPID $unit)
        echo $(ls /proc/$pid/root$folder) $(cat /proc/$pid/oom_score_adj)
    }
    systemctl start $unit.socket
    socat UNIX-LISTEN:$folder/v_80,mode=666 OPEN:/dev/null &
    until [ -S $folder/v_80 ]; do kill -0 $!; sleep 0.1; done
    look
    kill -9 $pid
    while [ $(systemctl show --value --property=MainPID $unit) = $pid ]; do sleep 0.1; done
    look
    systemctl restart $unit
    look
    systemctl stop $unit.socket $unit
    systemctl start $unit.socket
    look
    stat -c '%F %a' $folder"#;

#[test]
fn the_hosts_listeners_outlive_every_restart_of_the_units() {
    let programs = ["/lib/systemd/systemd", "systemctl", "socat", "nsenter"];
    let mut machine = Qemu::new().program(env!("CARGO_BIN_EXE_khv-vsock"));
    let executor = Some(EXECUTOR).filter(|path| Path::new(path).exists());
    for program in programs.into_iter().chain(executor) {
        machine = machine.program(program);
    }
    let mut guest = machine.boot();
    let mut write = |path: &str, text: &str| {
        guest.run(&format!(
            "mkdir -p $(dirname {path}); cat >{path} <<'END'\n{text}\nEND"
        ));
    };
    for unit in UNITS {
        let source = xtask::workspace::path("packaging/systemd").join(unit);
        let text = std::fs::read_to_string(source).unwrap();
        write(&format!("/etc/systemd/system/{unit}"), &text);
    }
    write("/etc/restarts", RESTARTS);
    guest.run(BOOT);

    let seen = guest.run(
        "/usr/local/bin/nsenter --target $(pidof systemd) --mount --pid --root --wd \
         sh -e /etc/restarts || { dmesg | tail -n 30; false; }",
    );
    let each_time = "control v v.seqpacket v_80 -1000\n".repeat(4);
    assert_eq!(seen, format!("{each_time}directory 775\n"));
}
