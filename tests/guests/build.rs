//! Links the guest as a position-independent program that relocates itself.

fn main() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/link.ld");
    println!("cargo::rerun-if-changed={script}");
    // `notext`, because the prebuilt `core` keeps its pointers in read-only sections.
    for argument in ["-T", script, "-pie", "--no-dynamic-linker", "-znotext"] {
        println!("cargo::rustc-link-arg={argument}");
    }
}
