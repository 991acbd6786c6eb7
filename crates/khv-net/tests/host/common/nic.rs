//! A small virtio-net driver.

use std::collections::HashMap;

use khv_rig::{Base, Buffer, Frontend, Options};

use super::{Daemon, HEADER, VIRTIO_NET_F_MRG_RXBUF, features};

pub struct Nic {
    pub frontend: Frontend,
    /// Each posted buffer's address, by its ring and head.
    posted: HashMap<(usize, u16), u64>,
}

#[derive(Debug)]
pub struct Received {
    pub header: [u8; HEADER],
    pub frame: Vec<u8>,
}

impl Received {
    pub fn buffers(&self) -> u16 {
        u16::from_le_bytes([self.header[10], self.header[11]])
    }
}

impl Nic {
    /// One pair of queues, and these features.
    pub fn start(daemon: &Daemon, bits: &[u32]) -> Self {
        Self::with_queues(daemon, bits, 2)
    }

    pub fn with_queues(daemon: &Daemon, bits: &[u32], queues: usize) -> Self {
        let options = Options {
            device_features: features(bits),
            queues,
            ..Options::default()
        };
        Self::with_options(daemon, options)
    }

    pub fn with_options(daemon: &Daemon, options: Options) -> Self {
        let mut nic = Self::connect(daemon, options);
        nic.frontend.start_rings(Base::Used);
        nic
    }

    /// Negotiates, and starts no ring.
    pub fn connect(daemon: &Daemon, options: Options) -> Self {
        let device_features = options.device_features;
        let frontend = Frontend::connect(&daemon.socket, options);
        assert_eq!(
            frontend.features & device_features,
            device_features,
            "a feature is not offered"
        );
        Self {
            frontend,
            posted: HashMap::new(),
        }
    }

    /// Posts `count` receive buffers of `len` bytes to the first pair.
    pub fn post(&mut self, count: usize, len: u32) {
        (0..count).for_each(|_| self.post_to(0, len, &[]));
    }

    /// Posts one receive buffer, cut into descriptors at `cuts`.
    pub fn post_to(&mut self, ring: usize, len: u32, cuts: &[u32]) {
        let address = self.frontend.memory.alloc(len as usize);
        self.frontend.memory.fill(address, len as usize, 0xee);
        let head = self.frontend.rings[ring].add(&Buffer::writable(address, len).split(cuts));
        self.posted.insert((ring, head), address);
        self.frontend.rings[ring].kick();
    }

    /// Waits for a frame on the first pair.
    pub fn receive(&mut self) -> Received {
        let ring = &mut self.frontend.rings[0];
        let read = |used: khv_rig::Used| {
            self.frontend
                .memory
                .read_vec(self.posted[&(0, used.head)], used.len as usize)
        };
        let mut bytes = read(ring.wait());
        let frame = bytes.split_off(HEADER);
        let mut received = Received {
            header: bytes.try_into().unwrap(),
            frame,
        };
        if self.frontend.features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0 {
            for _ in 1..received.buffers() {
                received
                    .frame
                    .extend(read(ring.pop().expect("a frame's buffers appear together")));
            }
        }
        received
    }

    /// Sends a frame that needs no offload.
    pub fn send(&mut self, frame: &[u8]) {
        self.send_raw(&[&[0; HEADER], frame].concat(), &[]);
    }

    /// Sends a header and a frame, cut into descriptors at `cuts`, and waits for the completion.
    pub fn send_raw(&mut self, bytes: &[u8], cuts: &[u32]) {
        let buffer = Buffer::readable(self.frontend.memory.alloc_with(bytes), bytes.len() as u32);
        assert_eq!(self.frontend.rings[1].request(&buffer.split(cuts)), 0);
    }

    /// Gives a command on the last ring, and says whether it was obeyed.
    pub fn command(&mut self, class: u32, command: u32, data: &[u8]) -> bool {
        let memory = &self.frontend.memory;
        let request = [&[class as u8, command as u8], data].concat();
        let status = memory.alloc_with(&[0xee]);
        let chain = [
            Buffer::readable(memory.alloc_with(&request), request.len() as u32),
            Buffer::writable(status, 1),
        ];
        assert_eq!(self.frontend.rings.last_mut().unwrap().request(&chain), 1);
        let status = memory.load::<u8>(status);
        assert!(status <= 1, "status {status}");
        status == 0
    }
}
