//! A lint: the C of the firmware and of the module is laid out as their `.clang-format` files say.

use anyhow::Result;

use crate::command::{Run, tool};
use crate::workspace;

pub(super) fn check() -> Result<()> {
    let names = tool("git")
        .args(["ls-files", "-z", "--cached", "--others"])
        .args([
            "--exclude-standard",
            "firmware/*.[ch]",
            "kernel-module/*.[ch]",
        ])
        .current_dir(workspace::path(""))
        .capture()?;
    tool("clang-format-19")
        .args(["--dry-run", "--Werror"])
        .args(names.split_terminator('\0'))
        .current_dir(workspace::path(""))
        .show()
}
