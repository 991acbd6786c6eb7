//! khv-console and khv-rng, serving Debian's kernel.

use khv_board_tests::{Board, quote};

const REAL_TIME: &str = "--cpu 0 --rt-priority 1 --lock-memory";

/// Someone attached at one of guest 1's sockets, through `client`.
struct Terminal<'a> {
    board: &'a Board,
}

impl<'a> Terminal<'a> {
    fn attach(board: &'a Board, client: &str) -> Self {
        // Opened for writing too, so that the pipe does not end between two lines.
        board.sh(&format!(
            "rm -f keys; mkfifo keys; : >screen; {client} <>keys >screen & echo $! >terminal.pid"
        ));
        Self { board }
    }

    /// Waits until the screen shows `text`.
    #[track_caller]
    fn expect(&self, text: &str) {
        self.board
            .wait_until(&format!("grep -qF -- {} screen", quote(text)));
    }

    /// Types a line, and waits for `answer`, which must not be in the line itself.
    #[track_caller]
    fn ask(&self, line: &str, answer: &str) {
        self.board
            .sh(&format!("printf '%s\\n' {} >keys", quote(line)));
        self.expect(answer);
    }

    fn detach(self) {
        self.board.sh("kill $(cat terminal.pid) || true");
    }
}

/// Starts guest 1 with no script, so that it offers a shell on each console.
fn interactive(board: &Board, append: &str, daemons: &[&str]) {
    board.sh(&format!(
        "khv create 1 --harts 1 --memory 128M --append 'quiet {append}' \
         --kernel /usr/share/khv/Image --initrd /usr/share/khv/initrd.img"
    ));
    daemons
        .iter()
        .enumerate()
        .for_each(|(slot, daemon)| start(board, daemon, slot));
    board.sh("khv start 1");
}

/// Starts a daemon, and waits until it answers for `slot`. Its status goes to `SLOT.status`.
fn start(board: &Board, daemon: &str, slot: usize) {
    board.sh(&format!(
        "rm -f {slot}.status
         (set +e; {daemon} --guest 1 & echo $! >{slot}.pid; wait $!; echo $? >{slot}.status) &"
    ));
    board.wait_until(&format!("khv set 1 {slot} log-level=info"));
    let status = board.sh(&format!("cat /proc/$(cat {slot}.pid)/status"));
    // CAP_IPC_LOCK and CAP_SYS_NICE stay only for the flags that need them.
    let kept = if daemon.contains(REAL_TIME) {
        1 << 14 | 1 << 23
    } else {
        0
    };
    let capabilities = format!("CapPrm:\t{kept:016x}");
    for confined in ["Seccomp:\t2", "NoNewPrivs:\t1", &capabilities] {
        assert!(status.contains(confined), "{status}");
    }
}

fn kill(board: &Board, slot: usize) {
    board.sh(&format!(
        "kill -9 $(cat {slot}.pid); await 'test -s {slot}.status'"
    ));
}

/// Destroys guest 1, and asserts that its daemons exit cleanly and leave no socket.
fn destroy(board: &Board, daemons: usize) {
    board.sh("khv destroy 1");
    for slot in 0..daemons {
        assert_eq!(
            board.sh(&format!("await 'test -s {slot}.status'; cat {slot}.status")),
            "0\n"
        );
    }
    assert_eq!(board.sh("find /run/khv -type s"), "");
    board.assert_no_kernel_warning();
}

#[test]
fn a_shell_on_the_console_survives_a_flood_a_detach_and_a_kill_and_reads_hwrng() {
    const READ_RANDOM: &str = "head -c 4096 /dev/hwrng | gzip | wc -c";

    let board = Board::shared();
    interactive(
        &board,
        "console=hvc0",
        &["khv-console --size 100x30", "khv-rng"],
    );
    let terminal = Terminal::attach(&board, "khv console 1");
    terminal.expect("# ");
    terminal.ask(
        "echo $(id -un) on $(tty), $(stty size)",
        "root on /dev/hvc0, 30 100",
    );
    board.sh("khv set 1 console size=132x43");
    terminal.ask("until stty size | grep 132; do sleep 0.1; done", "43 132");
    terminal.ask(
        &format!("[ $({READ_RANDOM}) -gt 4096 ] && echo random-$((1))"),
        "random-1",
    );

    // The flood starts with nobody attached, when /dev/hwrng answers again.
    kill(&board, 1);
    let flood = "head -c 1048576 /dev/zero | tr '\\0' x; echo flood-$((2))";
    terminal.ask(
        &format!("echo wait-$((1)); [ $({READ_RANDOM}) -gt 4096 ] && {flood}"),
        "wait-1",
    );
    terminal.detach();
    start(&board, "khv-rng", 1);
    khv_rig::wait_until("the flood to be consumed", || {
        let stats = board.json("sleep 0.2; khv stats 1 --json");
        stats["slots"][0]["daemon"]["device"]["ports"][0]["output_bytes"].as_u64() > Some(1 << 20)
    });
    let terminal = Terminal::attach(&board, "socat - unix:/run/khv/1/console");
    terminal.expect("flood-2");
    let replayed: usize = board.sh("wc -c <screen").trim().parse().unwrap();
    assert!((255 << 10..258 << 10).contains(&replayed), "{replayed}");

    // Killed while the guest spins on a write, as Linux's console does.
    terminal.ask(
        "i=0; while [ $((i += 1)) -le 1000 ]; do echo line-$i; done",
        "line-10",
    );
    kill(&board, 0);
    terminal.detach();
    start(&board, "khv-console", 0);
    let terminal = Terminal::attach(&board, "socat - unix:/run/khv/1/console");
    terminal.ask("echo alive-$i", "alive-1001");
    terminal.detach();
    destroy(&board, 2);
}

#[test]
fn a_shell_on_the_uart_survives_a_kill_and_a_reboot() {
    let board = Board::shared();
    interactive(&board, "", &["khv-console --uart"]);
    let attach = || Terminal::attach(&board, "socat - unix:/run/khv/1/uart");
    let terminal = attach();
    terminal.expect("# ");
    terminal.ask("echo $(id -un) on $(tty)", "root on /dev/ttyS0");
    // Longer than the FIFO.
    terminal.ask(
        &format!("echo $(echo {} | wc -c) bytes", "x".repeat(500)),
        "501 bytes",
    );

    terminal.ask("seq -s , 2000; n=7", "9,10,11");
    kill(&board, 0);
    terminal.detach();
    start(&board, "khv-console --uart", 0);
    let terminal = attach();
    terminal.ask("echo alive-$n", "alive-7");

    board.sh("khv stop --force 1; khv start 1; : >screen");
    terminal.expect("# ");
    terminal.ask("echo again-$n-$((1))", "again--1");
    terminal.detach();
    destroy(&board, 1);
}

#[test]
fn named_ports_reach_linux_with_their_names_and_the_console_its_size() {
    let board = Board::shared();
    let guest = board
        .guest(1)
        .daemon("khv-console --port log --port agent --size 100x30")
        .create(
            "set -e
         until grep -qs agent /sys/class/virtio-ports/vport*p2/name; do sleep 0.1; done
         cat /sys/class/virtio-ports/vport*p[12]/name
         stty size </dev/hvc0
         set -- /dev/vport*p1 /dev/vport*p2
         echo $(head -n 1 $2), world >$1",
        );
    board.sh("echo hello | socat -u - unix:/run/khv/1/port-agent");
    guest.start();
    assert_eq!(guest.finish(), "log\nagent\n30 100\n");
    assert_eq!(
        board.sh("socat -u unix:/run/khv/1/port-log,readbytes=13 -"),
        "hello, world\n"
    );
    guest.destroy();
}

#[test]
fn a_daemon_takes_the_slot_it_is_given_refuses_a_held_one_and_leaves_on_sigterm() {
    let board = Board::shared();
    let guest = board.guest(1).flags("--name plc").create("true");
    start(&board, &format!("khv-rng --slot 5 {REAL_TIME}"), 5);
    let second = board.try_sh("khv-console --guest plc --slot 5");
    assert_eq!(second.status, 1);
    assert!(
        second.stderr.starts_with("khv-console: ") && second.stderr.contains("slot 5"),
        "{}",
        second.stderr
    );

    guest.start();
    guest.finish();
    assert_eq!(
        board.sh("kill $(cat 5.pid); await 'test -s 5.status'; cat 5.status"),
        "0\n"
    );
    assert_eq!(board.sh("find /run/khv -type s"), "");
    guest.destroy();
}

#[test]
fn the_example_device_serves_a_guest() {
    let board = Board::shared();
    let guest = board.guest(1).daemon("dice --sides 2");
    assert_eq!(
        guest.run("head -c 256 /dev/hwrng | od -An -v -tu1 | xargs -n 1 | sort -u"),
        "1\n2\n"
    );
}
