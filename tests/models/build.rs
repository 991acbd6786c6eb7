//! Copies khv-transport's ring for `tests/ring`, with that test's atomics in place of the standard
//! library's. loom's own types cannot be laid over shared memory, so `cfg(loom)` would not do.

use std::path::Path;
use std::{env, fs};

fn main() {
    let out = env::var_os("OUT_DIR").expect("Cargo sets it");
    for name in ["journal.rs", "ring.rs", "running.rs"] {
        let source = format!("../../crates/khv-transport/src/queue/{name}");
        println!("cargo::rerun-if-changed={source}");
        let text = fs::read_to_string(&source).expect(&source);
        // An included file cannot have inner documentation.
        let text = text.replace("//!", "//");
        let text = text.replace("std::sync::atomic", "crate::atomic");
        fs::write(Path::new(&out).join(name), text).expect(name);
    }
}
