//! The packages in a Debian root with systemd, on the emulated board.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use khv_board_tests::{Board, Builder, quote};
use khv_install_tests::{exposure, getting_started};
use xtask::command::say;
use xtask::dist::{Architecture, Dist};

/// A name that needs every kind of quoting in a unit.
const DATA: &str = r"/srv/my data:50%i$HOME\.img";
const DATA_UNIT: &str = "khv-blk@db-1";
/// Those of `db`, and the sample guest's disk, console and vsock.
const DAEMONS: usize = 6 + 3;

/// Each pass writes its own number, so that a lost write cannot pass for the one before it.
const VERIFIED_WRITES: &str = "set -e
    ip address add 10.9.0.2/24 dev eth0; ip link set eth0 up
    echo writing; pass=0
    until grep -qx 65536 /sys/block/vdb/size; do
        pass=$((pass + 1))
        fio --name=verify --filename=/dev/vdb --direct=1 --ioengine=libaio --iodepth=32 --rate_iops=100 \
            --rw=randwrite --size=2m --verify=pattern --verify_pattern=$(printf 0x%08x $pass)%o \
            --verify_backlog=64 --verify_fatal=1 --verify_state_save=0 --output=/dev/null
    done
    ping -c 1 -w 60 10.9.0.1
    head -c 16 /dev/hwrng >/dev/null
    dmesg | grep -iE 'I/O error|not a head' && exit 1
    echo verified
    socat -u VSOCK-CONNECT:2:80,retry=3600 - | grep 'over vsock'";

/// Boots Debian with the packages in `/work`, and a later revision of `khv` in `/work/newer`.
fn debian(extra: &[&str]) -> Board {
    debian_on(Board::builder(), extra)
}

fn debian_on(board: Builder, extra: &[&str]) -> Board {
    let folder = tempfile::tempdir().unwrap();
    let mut dist = Dist {
        architectures: vec![Architecture::Riscv64],
        quick: true,
        ..Dist::default()
    };
    dist.build(folder.path()).unwrap();
    dist.revision += 1;
    dist.build_programs(&folder.path().join("newer")).unwrap();
    let board = board.debian(folder.path()).packages(extra).boot();
    board.set_deadline(Duration::from_secs(600));
    board
}

/// Shows systemd's side of a failure.
struct Journal<'a>(&'a Board);

impl Drop for Journal<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = "systemctl --failed; journalctl --no-hostname -o short-monotonic -n 60";
            eprintln!("{}", self.0.try_sh(script).stdout);
        }
    }
}

fn write_guest(board: &Board, name: &str, append: &str, script: &str, rest: &str) {
    board.write("script", script);
    let script = board.sh("base64 -w0 script");
    let text = format!(
        "kernel = '/usr/share/khv/Image'
         initrd = '/usr/share/khv/initrd.img'
         append = 'quiet {append} khv.run={script}'
         {rest}"
    );
    board.write(&format!("/etc/khv/{name}.toml"), text);
}

/// Types a line at the sample guest's shell, and returns what it prints.
fn in_sample(board: &Board, line: &str) -> String {
    // The console shows its earlier output again, so each line ends with a mark of its own.
    static MARKS: AtomicU32 = AtomicU32::new(100);
    let mark = MARKS.fetch_add(1, Ordering::Relaxed);
    board.sh(&format!(
        "rm -f screen; touch screen
         {{ await 'grep -q \"# \" screen'; echo {}; await 'grep -q mark-{mark} screen'; }} |
             khv console --linger 0 sample >screen
         grep -q mark-{mark} screen; cat screen",
        quote(&format!("{line}; echo mark-$(({mark}))"))
    ))
}

fn property(board: &Board, unit: &str, name: &str) -> String {
    let value = board.sh(&format!("systemctl show --value --property={name} {unit}"));
    value.trim().into()
}

fn number(board: &Board, guest: &str) -> String {
    let link = board.sh(&format!("readlink /run/khv/names/{guest}"));
    link.trim().into()
}

fn wait_for_writes(board: &Board) {
    let socket = format!("/run/khv/{}/1.sock", number(board, "db"));
    board.write("request", "{\"command\":\"stats\"}\n");
    board.wait_until(&format!(
        "socat -t 60 - UNIX-CONNECT:{socket} <request | grep -qE '\"writes\":[0-9]{{3}}'"
    ));
}

/// Which files a probe sees.
enum View {
    Daemons,
    Everything,
}

/// Runs `script` as a running daemon's user and in its control group, and returns its output.
fn as_daemon(board: &Board, unit: &str, view: View, script: &str) -> String {
    let pid = property(board, unit, "MainPID");
    let enter = match view {
        View::Daemons => format!("nsenter --target {pid} --mount --root --wd"),
        View::Everything => String::new(),
    };
    board.sh(&format!(
        "echo $$ >\"/sys/fs/cgroup$(sed s/^0::// /proc/{pid}/cgroup)/cgroup.procs\"
         {enter} setpriv $(stat -c '--reuid=%u --regid=%g' /proc/{pid}) --clear-groups sh -c {} 2>&1 || true",
        quote(script)
    ))
}

fn assert_scores_2_or_lower(board: &Board, units: &[&str]) {
    for unit in units {
        let report = board.sh(&format!("systemd-analyze security {unit}.service"));
        say(&format!("{unit} scores {}", exposure(&report)));
        assert!(exposure(&report) <= 2.0, "{report}");
    }
}

#[test]
fn getting_started_works_on_debian_and_its_units_reload_and_clean_up() {
    let board = debian(&[]);
    let _journal = Journal(&board);
    getting_started_leads_to_a_shell(&board);
    a_reload_adds_a_disk_and_refuses_a_mistake(&board);
    board.sh("systemctl stop khv-guest@sample; test ! -e /dev/khv1");
    assert_eq!(access(&board, "sample"), "644\n");
    assert_eq!(access(&board, "extra"), "600\n");
    a_disk_for_qemu_is_open_only_while_it_is_served(&board);
    let note = board.sh("debugfs -R 'cat root/note' /var/lib/khv/sample.img");
    assert_eq!(note, "kept-2\n");
    board.assert_no_kernel_warning();
}

/// An image's mode, and then its entries for named users and groups and their mask.
fn access(board: &Board, image: &str) -> String {
    board.sh(&format!(
        "cd /var/lib/khv; stat -c %a {image}.img
         getfacl --omit-header {image}.img | sed -nE '/^(mask|[a-z]+:[^:])/p'"
    ))
}

/// What [`access`] gives for an image of mode 600 while a daemon may write to it.
const OPEN: &str = "660\ngroup:khv:rw-\nmask::rw-\n";

fn a_reload_adds_a_disk_and_refuses_a_mistake(board: &Board) {
    let supervisor = property(board, "khv-guest@sample", "MainPID");
    board.sh("umask 077; truncate -s 1M /var/lib/khv/extra.img
         sed -i -E 's|^disk = (.*)|disk = [\\1, \"/var/lib/khv/extra.img\"]|' /etc/khv/sample.toml
         systemctl reload khv-guest@sample");
    assert_eq!(access(board, "extra"), OPEN);
    let screen = in_sample(board, "khv-rescan; cat /sys/block/vdb/size");
    assert!(screen.contains("2048\r\n"), "{screen}");

    board.sh("echo 'no_such_key = 1' >>/etc/khv/sample.toml");
    assert_eq!(board.try_sh("systemctl reload khv-guest@sample").status, 1);
    board.wait_until("journalctl -u khv-guest@sample | grep -q no_such_key");
    assert_eq!(property(board, "khv-guest@sample", "MainPID"), supervisor);
}

fn a_disk_for_qemu_is_open_only_while_it_is_served(board: &Board) {
    let serve = || {
        assert_speaks_vhost_user(board, "blk");
        let served = access(board, "vm");
        board.sh("systemctl stop khv-blk@vm.socket khv-blk@vm.service");
        [served, access(board, "vm")]
    };
    board.sh("umask 077; truncate -s 1M /var/lib/khv/vm.img");
    assert_eq!(serve(), [OPEN, "600\n"]);
    // An administrator's own entry stays.
    board.sh("setfacl --modify=group:khv:rw /var/lib/khv/vm.img");
    assert_eq!(serve(), [OPEN, OPEN]);
}

#[test]
#[ignore = "a soak"]
fn soak_debian_installs_the_packages_and_runs_two_guests_as_services() {
    let began = Instant::now();
    let board = debian(&[]);
    let _journal = Journal(&board);
    type Step = (&'static str, fn(&Board));
    let steps: [Step; 8] = [
        ("getting started", getting_started_leads_to_a_shell),
        ("a reboot", a_reboot_stops_the_guest_first_and_starts_two),
        ("restarts", restarts_and_kills_go_unnoticed),
        ("a backup", a_backup_is_incremental_after_a_units_restart),
        ("an upgrade", an_upgrade_restarts_only_the_daemons),
        ("isolation", each_daemon_reaches_only_its_own),
        ("systemd's verdict", systemd_finds_no_fault),
        ("the end", a_guest_that_ends_leaves_nothing),
    ];
    for (name, step) in steps {
        say(&format!("{name}, after {} s", began.elapsed().as_secs()));
        step(&board);
    }
    board.assert_no_kernel_warning();
}

fn getting_started_leads_to_a_shell(board: &Board) {
    // The reader presses Enter at the guest's console, and then leaves.
    let commands = getting_started("On a RISC-V board");
    let output = board.sh(&format!("echo | {{\n{commands}}}"));
    assert!(output.contains("running"), "{output}");
    // With no sync, so that only a clean shutdown keeps it.
    in_sample(board, "echo kept-$((1 + 1)) >/root/note");
}

fn a_reboot_stops_the_guest_first_and_starts_two(board: &Board) {
    let devices = format!(
        "disk = ['/var/lib/khv/db.img', {{ path = '{DATA}', direct = true, lock_timeout = '1min' }}]
         net = {{ bridge = 'br0' }}
         vsock = '/run/vsock/db/v'
         rng = true"
    );
    write_guest(board, "db", "root=/dev/vda", VERIFIED_WRITES, &devices);
    board.write(
        "/etc/systemd/system/bridge.service",
        "[Unit]\nBefore=network.target\nWants=network.target\n[Service]\nType=oneshot\n\
         ExecStart=ip link add br0 up type bridge\nExecStart=ip address add 10.9.0.1/24 dev br0\n\
         [Install]\nWantedBy=multi-user.target\n",
    );
    board.sh(&format!(
        "umask 077; cp /usr/share/khv/rootfs.img /var/lib/khv/db.img
         mkdir -p /srv; truncate -s 16M {}
         systemctl enable --no-reload bridge khv-guest@db",
        quote(DATA)
    ));
    board.reboot("systemctl reboot");

    let shutdown = board.sh("journalctl --boot=-1 --output=cat");
    assert!(shutdown.contains("(sample) to power off"), "{shutdown}");
    // A daemon ends by itself with its guest, so one that systemd had to stop was stopped too soon.
    for sign in ["by force", "Stopping khv-blk@"] {
        assert!(!shutdown.contains(sign), "{shutdown}");
    }
    assert_eq!(board.sh("systemctl is-system-running --wait"), "running\n");
    let states = board.sh("khv list | grep -c running");
    assert_eq!(states, "2\n");
    let screen = in_sample(board, "cat /root/note; dmesg | grep -c 'recover[y]'");
    assert!(screen.contains("kept-2\r\n0\r\n"), "{screen}");
}

fn restarts_and_kills_go_unnoticed(board: &Board) {
    board.wait_until("khv logs db | grep -q writing");
    for unit in [DATA_UNIT, DATA_UNIT, "khv-guest@db"] {
        wait_for_writes(board);
        let pid = property(board, unit, "MainPID");
        board.sh(&format!(
            "kill -9 {pid}
             await 'systemctl show -p MainPID -p SubState {unit} >state &&
                    grep -q =running state && ! grep -q ={pid}$ state'"
        ));
        if unit == DATA_UNIT {
            wait_for_writes(board);
            board.sh(&format!("systemctl restart {unit}"));
        }
    }
    wait_for_writes(board);
}

fn a_backup_is_incremental_after_a_units_restart(board: &Board) {
    const BACKUP: &str = "khv backup db --to /var/backups/db --incremental 2>&1";
    assert!(board.sh(BACKUP).contains("has no backup yet"));
    board.sh(&format!("systemctl restart {DATA_UNIT}"));
    wait_for_writes(board);
    let said = board.sh(BACKUP);
    assert!(
        said.contains("incremental") && !said.contains("full"),
        "{said}"
    );
    board.sh("rm -r /var/backups/db");
}

fn an_upgrade_restarts_only_the_daemons(board: &Board) {
    let pids = |units: &str| {
        board.sh(&format!(
            "systemctl show --value -p MainPID {units} | grep . | sort"
        ))
    };
    let (daemons, guests) = ("'khv-[bcnrv]*@*.service'", "'khv-guest@*'");
    let before = (pids(daemons), pids(guests));
    board.sh("dpkg --install newer/khv_*.deb");

    let after = pids(daemons);
    assert_eq!(after.lines().count(), DAEMONS);
    for pid in after.lines() {
        assert!(!before.0.lines().any(|old| old == pid), "{pid} is old");
    }
    assert_eq!(pids(guests), before.1);
    wait_for_writes(board);

    board.sh("khv set db 1 size=32M; await -t 300 'khv logs db | grep -qx verified'");
}

fn each_daemon_reaches_only_its_own(board: &Board) {
    let (own, other) = (number(board, "sample"), number(board, "db"));
    let opens = |paths: &str| {
        format!(
            "for path in {paths}; do
                 if error=$( (: <$path) 2>&1); then echo opens; else echo \"${{error##*: }}\"; fi
             done"
        )
    };
    let (absent, denied) = ("No such file\n", "Permission denied\n");
    let nodes = format!("/dev/khv /dev/khv{own} /dev/khv{other}");
    let files = format!("/var/lib/khv/sample.img /var/lib/khv/db.img /run/khv/{other}/0.sock");
    board.write("/usr/probe", opens(&format!("{nodes} /var/lib/khv/db.img")));
    assert_eq!(
        board.sh("setpriv --reuid=1000 --regid=1000 --clear-groups sh /usr/probe"),
        denied.repeat(4)
    );

    let paths = format!("{nodes} {files} /dev/net/tun /etc/passwd");
    assert_eq!(
        as_daemon(board, "khv-blk@sample-0", View::Daemons, &opens(&paths)),
        format!("{absent}opens\n{absent}opens\n{}", absent.repeat(4))
    );
    // Even if it could see the node, and although its group owns that.
    assert_eq!(
        as_daemon(board, "khv-blk@sample-0", View::Everything, &opens(&nodes)),
        "Permission denied\nopens\nOperation not permitted\n"
    );

    // No two daemons share a user, so one's tap is closed to all the others.
    let users = board.sh(
        "for pid in $(systemctl show --value -p MainPID 'khv-[bcnrv]*@*.service'); do
             grep -q '^CapBnd:.0*$' /proc/$pid/status; awk '/^Uid:/ { print $2 }' /proc/$pid/status
         done | grep -vx 0 | sort -u | wc -l",
    );
    assert_eq!(users, format!("{DAEMONS}\n"));
    let pid = property(board, "khv-net@db-2", "MainPID");
    assert_eq!(
        board.sh(&format!("cat /sys/class/net/khv{other}-2/owner")),
        board.sh(&format!("awk '/^Uid:/ {{ print $2 }}' /proc/{pid}/status"))
    );
}

fn systemd_finds_no_fault(board: &Board) {
    let verdict = board.sh("cd /usr/lib/systemd/system
         systemd-analyze verify --man=no $(ls -d khv-* | grep -v '\\.d$' | sed s/@/@vm/) \
             khv-blk@db-1.service khv-net@db-2.service 2>&1");
    assert_eq!(verdict, "");
    assert_scores_2_or_lower(board, &[DATA_UNIT, "khv-net@db-2", "khv-vsock@db-3"]);
}

fn a_guest_that_ends_leaves_nothing(board: &Board) {
    let db = number(board, "db");
    let log = board.sh("khv logs --follow db >log & await grep -q verified log
         echo over vsock | socat -u - UNIX-LISTEN:/run/vsock/db/v_80,group=khv,mode=660
         await -t 300 '! systemctl is-active khv-guest@db >/dev/null'; cat log");
    assert!(log.contains("khv.run: exit status 0"), "{log}");
    assert_eq!(log.matches("khv.run: start").count(), 1, "{log}");

    board.sh("dpkg --remove khv");
    let left = board.sh(&format!(
        "systemctl list-units --no-legend --state=active,failed 'khv-*.service'
         ls /dev /sys/class/net /run/systemd/system | grep -E '^khv[0-9-]' || true
         test ! -e /run/khv/{db}/0.sock"
    ));
    assert_eq!(left, "");
}

/// Asks a socket unit for its daemon's features, which is a frontend's first message.
fn assert_speaks_vhost_user(board: &Board, daemon: &str) {
    let reply = board.sh(&format!(
        "systemctl start khv-{daemon}@vm.socket; rm -f reply
         {{ printf '\\1\\0\\0\\0\\1\\0\\0\\0\\0\\0\\0\\0'; await test -s reply; }} |
             setpriv --reuid=1000 --regid=kvm --clear-groups \
             socat - UNIX-CONNECT:/run/khv/vhost-user/vm/{daemon}.sock >reply
         od -An -tu4 -N12 reply"
    ));
    assert_eq!(Vec::from_iter(reply.split_whitespace()), ["1", "5", "8"]);
}

/// `khv-blk@vm` must be serving a frontend that keeps an in-flight area.
fn a_loosened_limit_outlives_a_kill(board: &Board) {
    let ask = "socat -t 60 - UNIX-CONNECT:/run/khv-blk/vm/control";
    board.write(
        "set",
        "{\"command\":\"set\",\"name\":\"iops\",\"value\":\"9000\"}\n",
    );
    board.write("stats", "{\"command\":\"stats\"}\n");
    assert_eq!(board.sh(&format!("{ask} <set")), "{\"ok\":null}\n");
    let pid = property(board, "khv-blk@vm", "MainPID");
    board.sh(&format!("kill -9 {pid}; await test ! -e /proc/{pid}"));
    board.wait_until(&format!("{ask} <stats | grep -q '\"iops\":9000'"));
}

#[test]
#[ignore = "a soak"]
fn soak_every_other_kind_of_unit_works() {
    let board = debian(&["passt", "virtiofsd"]);
    let _journal = Journal(&board);
    board.sh(
        "dpkg --install khv_*.deb khv-firmware_*.deb khv-modules-*.deb khv-sample-guest_*.deb
         umask 077; truncate -s 8M /var/lib/khv/vm.img; umask 022
         ip link add br0 up type bridge; ip address add 10.9.0.1/24 dev br0
         ip route add default via 10.9.0.254
         echo BRIDGE=br0 >/etc/khv/khv-net@vm.conf
         echo OPTIONS=--iops=5000 >/etc/khv/khv-blk@vm.conf",
    );
    for daemon in ["blk", "net", "vsock", "rng"] {
        assert_speaks_vhost_user(&board, daemon);
    }
    board.sh("test -e /sys/class/net/br0/brif/vm");
    let script = "khv-net --tap other --socket-path /tmp/s";
    board.sh("khv service tap other");
    let stolen = as_daemon(&board, "khv-net@vm", View::Daemons, script);
    assert!(stolen.contains("Operation not permitted"), "{stolen}");

    board.sh(
        "echo MEMORY=512M >/etc/khv/khv-cluster@pen.conf; systemctl enable khv-cluster@pen
         echo on a block device >block.img; truncate -s 1M block.img
         ln -s $(losetup --find --show block.img) /dev/by-another-name
         echo ann:x:1000:1000::/home/ann:/bin/sh >>/etc/passwd; echo ann:x:1000: >>/etc/group
         mkdir -p /home/ann/www; chown -R 1000:1000 /home/ann; chmod 700 /home/ann
         socat -u TCP-LISTEN:8000,bind=127.0.0.1 CREATE:heard &",
    );
    write_guest(
        &board,
        "vm.1",
        "",
        "set -e; head -n 1 /dev/vda; echo by the guest >/mnt/share/note
         test $(cat /sys/block/vdb/size) = 16384
         ip address add 10.9.0.1/24 dev eth0; ip link set eth0 up
         echo through passt | nc 10.9.0.254 8000
         echo finished; sleep 1000",
        "cluster = 'pen'\nmin_memory = '192M'\nuart = { pty = true }\nshare = '/home/ann/www'
         disk = { path = '/dev/by-another-name', read_only = true, rt_priority = 5, lock_memory = true }
         net = { user = true, host_loopback = true }
         vhost_user = { path = '/run/khv/vhost-user/vm/blk.sock', type = 'block' }",
    );
    board.sh("systemctl start khv-guest@vm.1; await -t 300 'khv logs vm.1 | grep -qE \"finished|exit status\"'");
    let log = board.sh("khv logs vm.1");
    assert!(
        log.contains("on a block device\n") && log.contains("finished"),
        "{log}"
    );
    assert_eq!(
        board.sh("cat heard; stat -c %u /home/ann/www/note"),
        "through passt\n1000\n"
    );
    let units =
        board.sh("systemctl list-units --plain --no-legend 'khv-*@vm.1-*' | sed 's/.service .*//'");
    assert_scores_2_or_lower(&board, &Vec::from_iter(units.lines()));
    a_loosened_limit_outlives_a_kill(&board);

    // An edit takes effect at the next start, and a device that cannot start leaves no guest.
    board.sh("sed -i 's/rt_priority = 5/block_size = 3000/' /etc/khv/vm.1.toml");
    assert_eq!(board.try_sh("systemctl restart khv-guest@vm.1").status, 1);
    board.sh(
        "test ! -e /dev/khv1; journalctl -u 'khv-*@vm.1*' | grep -q 3000
         systemctl stop khv-cluster@pen; systemctl start khv-hartd; systemctl is-active khv-hartd",
    );
}

#[test]
#[ignore = "a soak"]
fn soak_a_switch_starts_for_its_first_port_and_guests_outlive_its_restart() {
    let board = debian(&[]);
    let _journal = Journal(&board);
    board.sh(
        "dpkg --install khv_*.deb khv-firmware_*.deb khv-modules-*.deb khv-sample-guest_*.deb
         echo TAP=lan0 >/etc/khv/khv-switch@lan.conf; echo SWITCH=lan >/etc/khv/khv-port@vm.conf",
    );
    let script = "ip address add 10.9.0.2/24 dev eth0; ip link set eth0 up; ping -q 10.9.0.1";
    let heard = "ip neighbour show dev lan0 | grep -q 10.9.0.2";
    write_guest(&board, "web", "", script, "net = { switch = 'lan' }");
    board.sh("systemctl start khv-guest@web; ip address add 10.9.0.1/24 dev lan0");
    board.wait_until(heard);
    assert_speaks_vhost_user(&board, "port");
    board.sh("systemctl restart khv-switch@lan; ip neighbour flush dev lan0");
    board.wait_until(heard);
    board.wait_until("khv metrics | grep -q '^khv_switch_ports.* 3$'");
    assert_scores_2_or_lower(&board, &["khv-switch@lan", "khv-port@vm", "khv-net@web-0"]);
}

#[test]
#[ignore = "a soak"]
fn soak_a_service_has_its_own_nvme_disk_and_gains_and_loses_a_virtio_pci_one() {
    let drive = "if=none,id=nvme,driver=null-co,read-zeroes=on,size=8M";
    let board = Board::builder().imsics();
    let board = debian_on(
        board.qemu_args(&[
            "-drive",
            drive,
            "-device",
            "nvme,serial=1,drive=nvme,addr=8",
        ]),
        &[],
    );
    let _journal = Journal(&board);
    board
        .sh("dpkg --install khv_*.deb khv-firmware_*.deb khv-modules-*.deb khv-sample-guest_*.deb");
    let keys = "hart_ids = [2]\ntransport = 'pci'\ndevice = '0000:00:08.0'\n";
    write_guest(&board, "web", "", "sleep 10000", keys);
    board.sh("systemctl start khv-guest@web; khv wait --ready web");
    let await_in_guest = |test: &str| {
        board.sh(&format!(
            "khv exec web -- sh -c 'until {test}; do usleep 100000; done' </dev/null"
        ))
    };
    await_in_guest("head -c 512 /dev/nvme0n1 >/dev/null");
    assert_scores_2_or_lower(&board, &["khv-pci@web-15"]);

    board.sh("truncate -s 1M /var/tmp/a.img; echo 'disk = \"/var/tmp/a.img\"' >>/etc/khv/web.toml; khv reload web");
    await_in_guest("head -c 512 /dev/vda >/dev/null");
    board.sh("khv detach web block; ! pidof khv-blk");
    await_in_guest("[ ! -e /dev/vda ]");
    board.sh("systemctl stop khv-guest@web");
    board.wait_until("! pidof khv-pci");
}

#[test]
#[ignore = "a soak"]
fn soak_systemd_in_a_guest_pets_the_watchdog_which_bites_when_systemd_hangs() {
    let board = debian(&[]);
    let _journal = Journal(&board);
    board.write(
        "/etc/systemd/system.conf.d/watchdog.conf",
        "[Manager]\nRuntimeWatchdogSec=16\n",
    );
    // It outlasts the watchdog's time. systemd takes the signal for a crash, and freezes.
    board.write(
        "/etc/systemd/system/hang.service",
        "[Unit]\nDefaultDependencies=no\n[Service]\nExecStart=sh -c 'sleep 20; \
         echo \"<3>alive with $$(cat /sys/class/watchdog/watchdog0/timeout) s\" >/dev/kmsg; \
         kill -ABRT 1'\n",
    );
    // The guest's disk is a copy of the root's.
    board.sh("sync; e2image -raf /dev/vda /var/tmp/debian.img
         dpkg --install khv_*.deb khv-firmware_*.deb khv-modules-*.deb khv-sample-guest_*.deb
         modprobe khv; cd /usr/share/khv
         khv create 1 --watchdog 10s --kernel Image --initrd initrd.img \
             --append 'quiet root=/dev/vda init=/usr/lib/systemd/systemd systemd.unit=hang.service'
         khv-blk --guest 1 --disk /var/tmp/debian.img &
         khv start 1");
    assert_eq!(board.try_sh("khv wait 1").status, 4);
    let log = board.sh("khv logs 1");
    for words in ["alive with 16 s", "the watchdog was not petted in time"] {
        assert!(log.contains(words), "{log}");
    }
}

#[test]
#[ignore = "a soak"]
fn soak_dkms_builds_both_modules_on_the_board() {
    let board = debian(&["dkms", "gcc", "linux-headers-riscv64", "pahole"]);
    board.set_deadline(Duration::from_secs(3600));
    board.sh("dpkg --install khv_*.deb khv-dkms_*.deb || { cat /var/lib/dkms/khv/*/build/make.log; false; }
         modprobe khv; modinfo -n khv | grep dkms; khv harts
         modprobe khv-channel; modinfo -n khv-channel | grep dkms
         rmmod khv-channel khv; dpkg --remove khv-dkms; test -z \"$(dkms status)\"");
}
