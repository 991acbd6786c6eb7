//! A virtio-blk driver on the test frontend. Its numbers come from virtio 1.2, 5.2.

use std::path::Path;

use khv_rig::{Buffer, Frontend, Options, Protocol};

pub const IN: u32 = 0;
pub const OUT: u32 = 1;
pub const FLUSH: u32 = 4;
pub const GET_ID: u32 = 8;
pub const DISCARD: u32 = 11;
pub const WRITE_ZEROES: u32 = 13;

pub const OK: u8 = 0;
pub const IOERR: u8 = 1;
pub const UNSUPP: u8 = 2;

pub const UNMAP: u32 = 1;

pub const F_RO: u64 = 1 << 5;
pub const F_FLUSH: u64 = 1 << 9;
pub const F_DISCARD: u64 = 1 << 13;

/// Offsets and sizes in the configuration space.
pub const CAPACITY: (u32, usize) = (0, 8);
pub const BLOCK_SIZE: (u32, usize) = (20, 4);
pub const PHYSICAL_EXP: (u32, usize) = (24, 1);
pub const WRITEBACK: (u32, usize) = (32, 1);
pub const NUM_QUEUES: (u32, usize) = (34, 2);

/// What writable bytes hold before the device has them.
pub const POISON: u8 = 0xa5;

const AREA: usize = 8 << 20;

pub fn header(kind: u32, sector: u64) -> Vec<u8> {
    [u64::from(kind), sector].map(u64::to_le_bytes).concat()
}

/// A whole discard or write-zeroes request.
pub fn range(kind: u32, sector: u64, sectors: u32, flags: u32) -> Vec<u8> {
    let range = [sector, u64::from(sectors) | u64::from(flags) << 32];
    [header(kind, 0), range.map(u64::to_le_bytes).concat()].concat()
}

/// How a request's two byte streams are laid out.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    /// Offsets at which a new descriptor starts. Those past the end are ignored.
    pub readable_cuts: Vec<u32>,
    pub writable_cuts: Vec<u32>,
    /// How far the data starts from a page boundary.
    pub misalignment: u64,
    pub indirect: bool,
}

/// A request that has buffers of its own, so that others can be made before it completes.
#[must_use]
pub struct Ticket {
    queue: usize,
    head: u16,
    output: u64,
    room: usize,
}

pub struct Driver {
    pub frontend: Frontend,
    /// The queue that requests go to.
    pub queue: usize,
    pub shape: Shape,
    areas: [u64; 2],
}

pub fn options() -> Options {
    let default = Options::default();
    Options {
        device_features: (1 << 24) - 1,
        protocol: default.protocol | Protocol::INFLIGHT_SHMFD,
        ..default
    }
}

impl Driver {
    pub fn start(socket: &Path) -> Self {
        Self::with(socket, options())
    }

    pub fn with(socket: &Path, options: Options) -> Self {
        let frontend = Frontend::start(socket, options);
        let areas = [(); 2].map(|()| frontend.memory.alloc(AREA) + 4096);
        Self {
            frontend,
            queue: 0,
            shape: Shape::default(),
            areas,
        }
    }

    pub fn config(&mut self, (offset, len): (u32, usize)) -> u64 {
        let bytes = self.frontend.config(offset, len);
        bytes
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    /// Makes a request available. The last of its `room + 1` writable bytes is the status.
    pub fn submit(&mut self, readable: &[u8], room: usize) {
        let Shape {
            readable_cuts,
            writable_cuts,
            misalignment,
            indirect,
        } = &self.shape;
        let (input, output) = (
            self.areas[0] + misalignment - 16,
            self.areas[1] + misalignment,
        );
        self.frontend.memory.write(input, readable);
        self.frontend.memory.fill(output, room + 1, POISON);
        let cut = |buffer: Buffer, cuts: &[u32]| {
            let mut cuts: Vec<_> = cuts
                .iter()
                .copied()
                .filter(|cut| (1..buffer.len).contains(cut))
                .collect();
            cuts.sort_unstable();
            cuts.dedup();
            buffer.split(&cuts)
        };
        let buffers = [
            cut(
                Buffer::readable(input, readable.len() as u32),
                readable_cuts,
            ),
            cut(Buffer::writable(output, room as u32 + 1), writable_cuts),
        ];
        let ring = &mut self.frontend.rings[self.queue];
        match indirect {
            true => ring.add_indirect(&buffers.concat()),
            false => ring.add(&buffers.concat()),
        };
        ring.kick();
    }

    /// Waits for the request, and returns its status and the bytes before that.
    pub fn finish(&mut self, room: usize) -> (u8, Vec<u8>) {
        let used = self.frontend.rings[self.queue].wait();
        let mut data = self
            .frontend
            .memory
            .read_vec(self.areas[1] + self.shape.misalignment, room + 1);
        let status = data.pop().unwrap();
        assert_eq!(used.len as usize, if status == OK { room + 1 } else { 1 });
        (status, data)
    }

    /// Adds a request to the queue. The device sees it at the next kick or submission.
    pub fn post(&mut self, readable: &[u8], room: usize) -> Ticket {
        let memory = &self.frontend.memory;
        // Data starts on a page, as direct I/O likes it.
        let input = memory.alloc(4096 + readable.len()) + 4096 - 16;
        let output = memory.alloc(4096 + room);
        memory.write(input, readable);
        memory.fill(output, room + 1, POISON);
        let head = self.frontend.rings[self.queue].add(&[
            Buffer::readable(input, readable.len() as u32),
            Buffer::writable(output, room as u32 + 1),
        ]);
        Ticket {
            queue: self.queue,
            head,
            output,
            room,
        }
    }

    pub fn post_write(&mut self, sector: u64, data: &[u8]) -> Ticket {
        self.post(&[&header(OUT, sector), data].concat(), 0)
    }

    /// Shows the device what has been posted, on every queue.
    pub fn kick(&mut self) {
        self.frontend
            .rings
            .iter_mut()
            .for_each(|ring| _ = ring.kick());
    }

    /// Checks that these requests are the next to complete, in any order and each with `status`.
    /// Returns the bytes that they have read.
    #[track_caller]
    pub fn expect(&mut self, tickets: impl Into<Vec<Ticket>>, status: u8) -> Vec<Vec<u8>> {
        let (tickets, mut used, mut replies) = (tickets.into(), Vec::new(), Vec::new());
        for ticket in &tickets {
            used.push((ticket.queue, self.frontend.rings[ticket.queue].wait().head));
        }
        for ticket in tickets {
            assert!(
                used.contains(&(ticket.queue, ticket.head)),
                "another request completed"
            );
            let mut data = self
                .frontend
                .memory
                .read_vec(ticket.output, ticket.room + 1);
            assert_eq!(data.pop(), Some(status));
            replies.push(data);
        }
        replies
    }

    pub fn request(&mut self, readable: &[u8], room: usize) -> (u8, Vec<u8>) {
        self.submit(readable, room);
        self.finish(room)
    }

    /// A request that returns only a status.
    pub fn command(&mut self, readable: &[u8]) -> u8 {
        self.request(readable, 0).0
    }

    pub fn read(&mut self, sector: u64, len: usize) -> Result<Vec<u8>, u8> {
        match self.request(&header(IN, sector), len) {
            (OK, data) => Ok(data),
            (status, _) => Err(status),
        }
    }

    #[track_caller]
    pub fn assert_holds(&mut self, sector: u64, expected: &[u8]) {
        let data = self
            .read(sector, expected.len())
            .expect("the status of the read");
        assert_same(&data, expected);
    }

    pub fn write(&mut self, sector: u64, data: &[u8]) -> u8 {
        self.command(&[&header(OUT, sector), data].concat())
    }

    pub fn flush(&mut self) -> u8 {
        self.command(&header(FLUSH, 0))
    }
}

/// Unlike `assert_eq`, it does not print megabytes.
#[track_caller]
pub fn assert_same(actual: &[u8], expected: &[u8]) {
    if actual != expected {
        let at = actual.iter().zip(expected).position(|(a, b)| a != b);
        panic!(
            "{} bytes differ from the expected {} at {at:?}",
            actual.len(),
            expected.len()
        );
    }
}
