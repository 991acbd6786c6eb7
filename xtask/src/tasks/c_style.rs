//! Lints for C: it is laid out as its `.clang-format` file says, and the C kit builds with no warning.

use anyhow::Result;

use crate::command::{Run, tool};
use crate::{files, workspace};

pub(super) fn check() -> Result<()> {
    let names = tool("git")
        .args(["ls-files", "-z", "--cached", "--others"])
        .args([
            "--exclude-standard",
            "c-kit/*.[ch]",
            "firmware/*.[ch]",
            "kernel-module/*.[ch]",
            "tests/guests/c/*.c",
        ])
        .current_dir(workspace::path(""))
        .capture()?;
    tool("clang-format-19")
        .args(["--dry-run", "--Werror"])
        .args(names.split_terminator('\0'))
        .current_dir(workspace::path(""))
        .show()
}

/// The kit's Makefile asks for warnings, but a user's newer compiler must not fail on them.
pub(super) fn build_kit() -> Result<()> {
    let copy = tempfile::tempdir()?;
    files::overlay(&workspace::path("c-kit"), copy.path())?;
    tool("make")
        .args([
            "--silent",
            "--always-make",
            "CFLAGS=-O2 -Wall -Wextra -Werror",
        ])
        .current_dir(copy.path())
        .show()
}
