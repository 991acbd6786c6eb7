//! `khv-abi-header CRATE OUTPUT` writes khv-abi's C header.
//!
//! It is a package of its own so that cbindgen is compiled only when the ABI has changed.

use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [abi, output] = args.as_slice() else {
        return Err("usage: khv-abi-header CRATE OUTPUT".into());
    };
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(abi.join("cbindgen.toml"))?)
        .with_src(abi.join("src/lib.rs"))
        .generate()?
        .write_to_file(output);
    Ok(())
}
