//! Links the image flat and position-independent: it runs wherever its cluster is.

fn main() {
    let script = std::env::var("CARGO_MANIFEST_DIR").unwrap() + "/link.ld";
    println!("cargo::rerun-if-changed=link.ld");
    // `notext`, because the prebuilt `core` keeps its pointers in read-only sections.
    let arguments = [
        "-pie",
        "--no-dynamic-linker",
        "-znotext",
        "--oformat=binary",
    ];
    for argument in ["-T", &script].into_iter().chain(arguments) {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
