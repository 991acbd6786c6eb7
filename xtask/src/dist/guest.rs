//! The package `khv-guest-tools`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Dist;
use super::deb::Deb;
use crate::{files, sample, workspace};

/// Each unit, and the target that starts it. They are enabled by links in the package, so that it
/// also works where it is only unpacked into an image.
const UNITS: [(&str, &str); 4] = [
    ("khv-report-panic.service", "sysinit.target"),
    ("khv-power-button.service", "sysinit.target"),
    ("khv-agent.service", "multi-user.target"),
    ("khv-guest-hartd.service", "multi-user.target"),
];

/// `programs` are all that have been built for riscv64.
pub fn package(dist: &Dist, programs: &[PathBuf], out: &Path) -> Result<PathBuf> {
    let deb = Deb::new("khv-guest-tools", "riscv64")?;
    files::overlay(&workspace::path("packaging/guest"), &deb.path(""))?;
    // Not in /usr/bin, where the package khv has them, so that an image can have both packages.
    for program in sample::own_programs(programs) {
        let name = program.file_name().unwrap_or_default();
        files::copy(program, &deb.path("usr/libexec/khv").join(name))?;
    }
    for (unit, target) in UNITS {
        let link = deb.path(&format!("usr/lib/systemd/system/{target}.wants/{unit}"));
        files::symlink(Path::new("..").join(unit), &link)?;
    }
    let page = deb.path("usr/share/doc/khv-guest-tools/guest-package.md");
    files::copy(&workspace::path("docs/guest-package.md"), &page)?;
    deb.pack(dist, out)
}
