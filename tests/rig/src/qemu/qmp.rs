//! The QEMU Machine Protocol: a line of JSON each way.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::{Value, json};

pub(super) struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub fn new(socket: UnixStream) -> Self {
        let mut qmp = Self(BufReader::new(socket));
        qmp.execute("qmp_capabilities", json!({}));
        qmp
    }

    #[track_caller]
    pub fn execute(&mut self, command: &str, arguments: Value) -> Value {
        let request = format!(
            "{}\n",
            json!({ "execute": command, "arguments": arguments })
        );
        self.0
            .get_mut()
            .write_all(request.as_bytes())
            .expect("QEMU is running");
        // The greeting and events are passed over.
        for line in self.0.by_ref().lines() {
            let mut reply: Value =
                serde_json::from_str(&line.expect("QEMU answers")).expect("JSON");
            assert!(
                reply.get("error").is_none(),
                "QEMU refused {command}: {reply}"
            );
            if let Some(result) = reply.get_mut("return") {
                return result.take();
            }
        }
        panic!("QEMU exited before it answered {command}");
    }
}
