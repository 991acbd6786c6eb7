//! Links the guests as position-independent programs, as docs/khv-guest.md says.

fn main() {
    for argument in ["-Tkhv-guest.ld", "-pie", "--no-dynamic-linker", "-znotext"] {
        println!("cargo::rustc-link-arg={argument}");
    }
    println!("cargo::rustc-link-arg-bin=probe=--entry=probe_start");
}
