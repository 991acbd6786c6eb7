//! `khv exec`, `khv wait --ready` and `--cloud-init`, with the sample guest.

use khv_board_tests::Board;

const SAMPLE: &str = "kernel = '/usr/share/khv/Image'\ninitrd = '/usr/share/khv/initrd.img'\n";
/// Turns the status of a refusal by `khv exec` into that of other commands.
const EXEC_TRUE: &str = "khv exec 1 true || exit $(($? - 124))";

#[test]
fn a_guest_under_khv_run_takes_commands_once_it_is_ready_and_again_after_a_reboot() {
    let board = Board::shared();
    let empty = board.inventory();
    board.write("web.toml", format!("{SAMPLE}append = 'quiet'"));
    board.write("user-data", "\u{feff}#cloud-config\r\npassword: first\r\n");
    board.sh("khv wait --ready web & waiter=$!
              khv run web.toml --no-console --cloud-init user-data >run.log 2>&1 &
              wait $waiter");

    let output =
        board.try_sh("echo in | khv exec web -- sh -c 'cat; echo \"$0\" >&2; exit 9' 'a  $b'");
    assert_eq!(
        (output.status, &*output.stdout, &*output.stderr),
        (9, "in\n", "a  $b\n")
    );
    board.sh("head -c 300000 /dev/urandom >bytes
              for n in 1 2 3; do khv exec web cat <bytes >copy$n & pids=\"$pids $!\"; done
              for pid in $pids; do wait $pid; done
              for n in 1 2 3; do cmp bytes copy$n; done");
    let screen = board.sh(r#"echo 'khv exec web printf "a\033[2J"' >session
                             socat -u EXEC:'sh session',pty -"#);
    assert_eq!(screen, "a\\u{1b}[2J");

    // The command reads none of its input.
    board.sh(
        "khv exec web -- sh -c 'echo $$; exec sleep 1000' </dev/zero >pid &
              await test -s pid; kill -KILL $!
              khv exec web -- sh -c \"while [ -e /proc/$(cat pid) ]; do usleep 100000; done\"",
    );

    // A program that may use the guest's other services gets no greeting.
    let greeting = |socket: &str| {
        board.sh(&format!(
            "echo CONNECT 859 | socat -t 60 - UNIX-CONNECT:{socket} | tail -n +2 | head -c 1"
        ))
    };
    assert_eq!(greeting("/run/khv/1/vsock"), "");
    assert_eq!(greeting("/run/khv/1/vsock.privileged"), "H");
    assert_eq!(board.sh("stat -c %a /run/khv/1/vsock.privileged"), "600\n");

    // Its successor serves the same seed to the running guest.
    let seed = board.json("khv show web --json")["slots"][1]["pid"].clone();
    let text = board.sh(&format!(
        "kill -KILL {seed}; khv exec web -- strings /dev/vda"
    ));
    for line in ["CIDATA", "password: first\n", "\"local-hostname\":\"web\""] {
        assert!(text.contains(line), "{text}");
    }

    board.sh("khv exec web -- touch /run/old
              khv exec web -- sh -c 'reboot; sleep 1000' || test $? = 125
              khv wait --ready web
              khv exec web -- test ! -e /run/old");

    // A daemon that is started by hand gets the guest's one vsock device, and leads to the agent too.
    board.sh("khv-vsock --guest web --uds-path v &
              await \"khv show web | grep -q '^15 .*ready.* $! '\"
              khv wait --ready web; khv exec web true");
    board.sh("khv stop web; await '! pidof khv khv-vsock'");
    assert_eq!(board.inventory(), empty);
}

#[test]
fn a_created_guest_takes_commands_once_the_daemon_that_the_error_names_runs() {
    let board = Board::shared();
    board.sh("cd /usr/share/khv; khv create 1 --kernel Image --initrd initrd.img --append quiet");
    board.assert_refused(EXEC_TRUE, &["has not been started"]);
    // Once its shell prompts, the guest has looked at its slots.
    board.sh("khv-console --guest 1 & khv start 1
              await 'khv stats 1 | grep -q \"output_bytes  *[1-9]\"'");
    for command in [EXEC_TRUE, "khv wait --ready 1"] {
        board.assert_refused(command, &["no vsock device", "`khv-vsock --guest 1 &`"]);
    }
    board.sh("khv-vsock --guest 1 & khv wait --ready 1");
    assert_eq!(board.sh("khv exec 1 -- uname -s"), "Linux\n");

    let panic = board.try_sh("khv exec 1 -- sh -c 'echo c >/proc/sysrq-trigger'");
    assert_eq!(panic.status, 125);
    assert_eq!(board.try_sh("khv wait 1").status, 4);
    assert_eq!(board.try_sh("khv wait --ready 1").status, 4);
}

#[test]
fn a_guest_with_no_agent_or_a_seal_gives_an_error_and_a_wait_ends_with_the_guest() {
    let board = Board::shared();
    board.create_probe(1, "", "idle");
    board.serve(1, "khv-vsock");
    let late = board.try_sh("khv wait --ready 1 --timeout 0");
    assert!(late.status == 124 && late.stderr.contains("not been started"));
    board.sh("khv start 1");
    board.assert_refused(EXEC_TRUE, &["no agent answers", "khv-guest-tools"]);
    let stopped = board.try_sh("khv wait --ready 1 & khv stop 1; wait $!");
    assert_eq!(stopped.status, 7, "{}", stopped.stderr);

    board.create_probe(2, "--sealed", "idle");
    board.sh("khv start 2");
    for command in [&EXEC_TRUE.replace("exec 1", "exec 2"), "khv wait --ready 2"] {
        board.assert_refused(command, &["it is sealed", "--allow-sealed"]);
    }
    board.sh("khv stop 2");
}
