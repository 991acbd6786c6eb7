//! Puts `khv-guest.ld` where the linker of a program that uses this crate finds it.

use std::path::PathBuf;
use std::{env, fs};

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    fs::write(out.join("khv-guest.ld"), include_str!("khv-guest.ld")).expect("OUT_DIR is writable");
    println!("cargo::rerun-if-changed=khv-guest.ld");
    println!("cargo::rustc-link-search={}", out.display());
    // `notext`, because the prebuilt `core` keeps its pointers in read-only sections.
    for argument in ["-Tkhv-guest.ld", "-pie", "--no-dynamic-linker", "-znotext"] {
        println!("cargo::rustc-link-arg-examples={argument}");
    }
}
