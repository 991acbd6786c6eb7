//! Running scripts in the sample guest.

use crate::{Board, Output, QUICK_BOOT, quote};

const START: &str = "khv.run: start\n";
const END: &str = "khv.run: exit status ";

/// Describes a sample guest. Without changes it has 1 hart, 256 MiB and no device.
#[must_use]
pub struct GuestBuilder<'a> {
    board: &'a Board,
    id: u32,
    harts: u32,
    memory: String,
    kernel: String,
    append: String,
    flags: String,
    daemons: Vec<String>,
}

/// A sample guest that has been created.
pub struct Guest<'a> {
    board: &'a Board,
    id: u32,
}

impl Board {
    /// Describes a sample guest with this number.
    pub fn guest(&self, id: u32) -> GuestBuilder<'_> {
        GuestBuilder::new(self, id).flags(self.kind.get().flags())
    }
}

impl<'a> GuestBuilder<'a> {
    fn new(board: &'a Board, id: u32) -> Self {
        let (append, flags, daemons) = Default::default();
        Self {
            board,
            id,
            harts: 1,
            memory: "256M".into(),
            kernel: "/usr/share/khv/Image".into(),
            append,
            flags,
            daemons,
        }
    }

    /// The number of harts.
    pub fn harts(mut self, harts: u32) -> Self {
        self.harts = harts;
        self
    }

    /// The memory, such as `512M`.
    pub fn memory(mut self, size: &str) -> Self {
        self.memory = size.into();
        self
    }

    /// Another kernel, by its path in the root. It must have its drivers built in.
    pub fn kernel(mut self, path: &str) -> Self {
        self.kernel = quote(path);
        self
    }

    /// Adds to the kernel command line, which starts with `quiet`.
    pub fn append(mut self, words: &str) -> Self {
        self.append += &format!(" {words}");
        self
    }

    /// Adds flags for `khv create`, as shell text.
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags += &format!(" {flags}");
        self
    }

    /// Adds a daemon, as shell text without `--guest`. Its process ID is written to
    /// `/work/daemon-GUEST-INDEX.pid`, counting from 0. Each has its slot before the next starts.
    pub fn daemon(mut self, command: &str) -> Self {
        self.daemons.push(command.into());
        self
    }

    /// Creates the guest and starts its daemons. Once started, it runs `script` and powers off.
    #[track_caller]
    pub fn create(self, script: &str) -> Guest<'a> {
        let Self {
            board,
            id,
            harts,
            memory,
            kernel,
            append,
            flags,
            daemons,
        } = self;
        let append = quote(&format!("quiet {QUICK_BOOT}{append} khv.run="));
        board.write(&format!("guest-{id}.sh"), script);
        board.sh(&format!(
            "khv create {id} --harts {harts} --memory {memory}{flags} \
             --kernel {kernel} --initrd /usr/share/khv/initrd.img \
             --append {append}\"$(gzip <guest-{id}.sh | base64 -w0)\""
        ));
        for (index, daemon) in daemons.iter().enumerate() {
            board.sh(&format!(
                "sockets() {{ ls /run/khv/{id}/*.sock 2>/dev/null; }}
                 before=$(sockets || true)
                 {daemon} --guest {id} &
                 echo $! >daemon-{id}-{index}.pid
                 while [ \"$(sockets)\" = \"$before\" ]; do kill -0 $!; sleep 0.05; done"
            ));
        }
        Guest { board, id }
    }

    /// Creates the guest and starts it.
    #[track_caller]
    pub fn start(self, script: &str) -> Guest<'a> {
        let guest = self.create(script);
        guest.start();
        guest
    }

    /// Runs `script` under `set -e`, asserts that it succeeds, destroys the guest, and returns the
    /// output.
    #[track_caller]
    pub fn run(self, script: &str) -> String {
        let guest = self.start(&format!("set -e; {script}"));
        let output = guest.finish();
        guest.destroy();
        output
    }
}

impl Guest<'_> {
    /// Starts the guest.
    #[track_caller]
    pub fn start(&self) {
        self.board.sh(&format!("khv start {}", self.id));
    }

    /// The guest's log so far.
    #[track_caller]
    pub fn log(&self) -> String {
        self.board
            .sh(&format!("khv logs {}", self.id))
            .replace('\r', "")
    }

    /// Waits until the guest's log holds `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        self.board.wait_for_log(self.id, text);
    }

    /// Waits until the guest powers off, and returns how its script ended. All that the script
    /// printed is in `stdout`, with the kernel's own errors; lines are folded at 960 bytes.
    #[track_caller]
    pub fn try_finish(&self) -> Output {
        self.board.sh(&format!("khv wait {}", self.id));
        let log = self.log();
        let parse = || {
            let (stdout, rest) = log.rsplit_once(START)?.1.rsplit_once(END)?;
            let status = rest.lines().next()?.parse().ok()?;
            Some(Output {
                status,
                stdout: stdout.into(),
                stderr: String::new(),
            })
        };
        let Some(output) = parse() else {
            panic!(
                "guest {}'s log lacks the start or the end of its script",
                self.id
            );
        };
        output
    }

    /// Like [`try_finish`](Self::try_finish), but asserts that the script succeeded.
    #[track_caller]
    pub fn finish(&self) -> String {
        let Output { status, stdout, .. } = self.try_finish();
        assert!(
            status == 0,
            "status {status} from guest {}'s script:\n{stdout}",
            self.id
        );
        stdout
    }

    /// Destroys the guest, which ends its daemons.
    #[track_caller]
    pub fn destroy(self) {
        self.board.sh(&format!("khv destroy {}", self.id));
    }
}
