//! Debian's packages for any suite and architecture, fetched without touching the system.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tempfile::TempDir;

use crate::command::{Run, tool};
use crate::{cache, files};

/// The suite that the board's firmware, kernel and programs come from.
pub const BOARD_SUITE: &str = "trixie";
/// Debian drops superseded files, so older package lists are fetched again.
const FRESH: Duration = Duration::from_secs(60 * 60);

/// One suite of Debian for one architecture, on the mirror that this machine uses.
#[derive(Clone, Copy, Hash)]
pub struct Archive<'a> {
    /// Such as `trixie` or `bookworm-backports`.
    pub suite: &'a str,
    /// Debian's name for it, such as `amd64`.
    pub architecture: &'a str,
}

/// The board's archive.
pub const RISCV: Archive = Archive {
    suite: BOARD_SUITE,
    architecture: "riscv64",
};

/// Has newer kernels for the board.
pub const BACKPORTS: Archive = Archive {
    suite: "trixie-backports",
    ..RISCV
};

/// Has an OpenSBI that knows more boards.
pub const UNSTABLE: Archive = Archive {
    suite: "sid",
    ..RISCV
};

impl Archive<'_> {
    /// A cached folder with `packages` and all that they depend on unpacked in it. Do not change it.
    pub(crate) fn unpack_with_dependencies(self, packages: &[&str]) -> Result<PathBuf> {
        cache::entry("packages", (self, packages, "with dependencies"), |tree| {
            let apt = self.open()?;
            let all = apt.with_dependencies(packages)?;
            apt.unpack(&Vec::from_iter(all.iter().map(String::as_str)), tree)
        })
    }

    /// The same, with a database in which dpkg finds them installed. Their scripts have not run.
    pub(crate) fn unpack_as_installed(self, packages: &[&str]) -> Result<PathBuf> {
        cache::entry("packages", (self, packages, "as installed"), |tree| {
            let apt = self.open()?;
            let all = apt.with_dependencies(packages)?;
            let downloads = apt.download(&Vec::from_iter(all.iter().map(String::as_str)))?;
            let (database, mut status) = (tree.join("var/lib/dpkg"), String::new());
            for package in files::list(downloads.path())? {
                extract(&package, tree)?;
                let fields = tool("dpkg-deb").arg("--field").arg(package).capture()?;
                status += &format!("Status: install ok installed\n{fields}\n");
            }
            for name in all {
                files::write(&database.join(format!("info/{name}.list")), "")?;
            }
            files::write(&database.join("status"), status)
        })
    }

    /// A cached folder with just `packages` unpacked in it. Do not change it.
    pub fn unpack(self, packages: &[&str]) -> Result<PathBuf> {
        cache::entry("packages", (self, packages), |tree| {
            self.open()?.unpack(packages, tree)
        })
    }

    /// Brings the private package lists up to date, and holds them until the result is dropped.
    pub fn open(self) -> Result<Apt> {
        let state = cache::dir()?.join(format!("apt/{}-{}", self.suite, self.architecture));
        let apt = Apt {
            _lock: files::lock(&state.join("khv.lock"))?,
            state,
        };
        let stamp = apt.state.join("updated");
        let age = fs::metadata(&stamp)
            .ok()
            .and_then(|stamp| stamp.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age < FRESH) {
            return Ok(apt);
        }
        for dir in ["lists/partial", "cache/archives/partial", "none"] {
            files::make_dir(&apt.state.join(dir))?;
        }
        let source = source(self.suite)?;
        files::write(
            &apt.state.join("sources.list"),
            format!("deb {source}\ndeb-src {source}\n"),
        )?;
        files::write(&apt.state.join("status"), "")?;
        let (state, architecture) = (apt.state.display(), self.architecture);
        let configuration = format!(
            r#"Dir::Etc::SourceList "{state}/sources.list";
               Dir::Etc::SourceParts "{state}/none";
               Dir::Etc::Preferences "{state}/none/preferences";
               Dir::Etc::PreferencesParts "{state}/none";
               Dir::State "{state}";
               Dir::State::Lists "{state}/lists";
               Dir::State::status "{state}/status";
               Dir::Cache "{state}/cache";
               Dir::Cache::pkgcache "pkgcache.bin";
               APT::Architecture "{architecture}";
               #clear APT::Architectures;
               APT::Architectures {{ "{architecture}"; }};
               APT::Default-Release "";
               #clear APT::Update::Post-Invoke;
               #clear APT::Update::Post-Invoke-Success;
               Acquire::Languages "none";
               Acquire::Retries "3";
               Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
            "#
        );
        files::write(&apt.state.join("apt.conf"), configuration)?;
        apt.get(&["update", "--error-on=any"]).capture()?;
        files::write(&stamp, "")?;
        Ok(apt)
    }
}

/// apt, with package lists of its own and nothing installed.
pub struct Apt {
    state: PathBuf,
    _lock: File,
}

impl Apt {
    fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = tool(program);
        command
            .arg("-c")
            .arg(self.state.join("apt.conf"))
            .args(args);
        command
    }

    fn get(&self, args: &[&str]) -> Command {
        self.command("apt-get", args)
    }

    /// The package that `package` depends on whose name starts with `prefix`. This is how to find
    /// today's kernel from a name such as `linux-image-riscv64`.
    pub fn dependency(&self, package: &str, prefix: &str) -> Result<String> {
        let listing = self.command("apt-cache", &["depends", package]).capture()?;
        let mut names = listing
            .lines()
            .filter_map(|line| Some(line.split_once("Depends: ")?.1));
        let name = names.find(|name| name.starts_with(prefix));
        Ok(name
            .with_context(|| format!("{package} depends on no {prefix}*"))?
            .to_owned())
    }

    /// The packages whose names start with `prefix`, sorted.
    pub(crate) fn named(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.command("apt-cache", &["pkgnames", prefix]).capture()?;
        let names = names.lines().filter(|name| !name.ends_with("-dbgsym"));
        let mut names = Vec::from_iter(names.map(String::from));
        names.sort();
        Ok(names)
    }

    /// The last of them.
    pub(crate) fn last_named(&self, prefix: &str) -> Result<String> {
        (self.named(prefix)?.pop()).with_context(|| format!("Debian has no package {prefix}*"))
    }

    /// Unpacks just `packages` into `tree`. None of their scripts is run.
    pub fn unpack(&self, packages: &[&str], tree: &Path) -> Result<()> {
        let downloads = self.download(packages)?;
        (files::list(downloads.path())?.iter()).try_for_each(|package| extract(package, tree))
    }

    fn download(&self, packages: &[&str]) -> Result<TempDir> {
        let downloads = tempfile::tempdir_in(&self.state)?;
        self.get(&["download"])
            .args(packages)
            .current_dir(&downloads)
            .capture()?;
        Ok(downloads)
    }

    fn with_dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let plan = self
            .get(&["install", "--simulate", "--no-install-recommends"])
            .args(packages)
            .capture()?;
        let installs = plan.lines().filter_map(|line| line.strip_prefix("Inst "));
        Ok(installs
            .filter_map(|line| Some(line.split(' ').next()?.into()))
            .collect())
    }

    /// Unpacks the upstream source of `package`, whose version starts with `version`, into `tree`.
    pub(crate) fn unpack_source(&self, package: &str, version: &str, tree: &Path) -> Result<()> {
        let downloads = tempfile::tempdir_in(&self.state)?;
        self.get(&["source", "--download-only", package])
            .current_dir(&downloads)
            .capture()?;
        let wanted = format!("/{package}_{version}.orig.tar.");
        let tarball = files::list(downloads.path())?
            .into_iter()
            .find(|file| file.to_string_lossy().contains(&wanted));
        let tarball =
            tarball.with_context(|| format!("Debian's {package} is no longer {version}"))?;
        untar(&tarball, tree)
    }

    /// Unpacks the newest upstream source of `package` whose version `fits` into `tree`. A mirror
    /// may list a version before, or after, it has all of its files.
    pub(crate) fn unpack_newest_source(
        &self,
        package: &str,
        fits: impl Fn(&str) -> bool,
        tree: &Path,
    ) -> Result<()> {
        let listing = self.command("apt-cache", &["madison", package]).capture()?;
        let sources = listing.lines().filter(|line| line.ends_with("Sources"));
        let versions = sources.filter_map(|line| Some(line.split('|').nth(1)?.trim()));
        let mut versions = Vec::from_iter(versions.filter(|it| fits(it)));
        versions.sort_by_key(|version| {
            Vec::from_iter(version.split(['.', '-']).map(|it| it.parse::<u32>().ok()))
        });
        for version in versions.iter().rev() {
            let downloads = tempfile::tempdir_in(&self.state)?;
            let mut get = self.get(&["source", "--download-only", &format!("{package}={version}")]);
            let _ = get.current_dir(&downloads).capture();
            // apt renames a file whose checksum is wrong.
            let upstream = |file: &PathBuf| {
                file.with_extension("")
                    .to_string_lossy()
                    .ends_with(".orig.tar")
            };
            if let Some(tarball) = files::list(downloads.path())?.into_iter().find(upstream) {
                return untar(&tarball, tree);
            }
        }
        bail!("the mirror has the source of none of {package} {versions:?}")
    }
}

/// Unpacks what is inside the one folder of a source tarball into `tree`.
pub(crate) fn untar(tarball: &Path, tree: &Path) -> Result<()> {
    let mut tar = tool("tar");
    tar.args(["--no-same-owner", "--strip-components=1", "-xf"]);
    tar.arg(tarball).arg("-C").arg(tree).capture().map(drop)
}

fn extract(package: &Path, tree: &Path) -> Result<()> {
    let mut dpkg = tool("dpkg-deb");
    dpkg.arg("--extract").args([package, tree]);
    dpkg.capture().map(drop)
}

/// The codename of this machine's Debian.
pub(crate) fn host_suite() -> Result<String> {
    let release = String::from_utf8(files::read(Path::new("/etc/os-release"))?)?;
    let codename = release
        .lines()
        .find_map(|line| line.strip_prefix("VERSION_CODENAME="));
    Ok(codename
        .context("/etc/os-release names no release; Debian 12 or 13 is needed")?
        .to_owned())
}

/// This machine's architecture, by Debian's name.
pub fn host_architecture() -> Result<String> {
    Ok(tool("dpkg")
        .arg("--print-architecture")
        .capture()?
        .trim()
        .to_owned())
}

/// A line of `sources.list`, without its first word, for `suite` on this machine's mirror.
pub(crate) fn source(suite: &str) -> Result<String> {
    let host = host_suite()?;
    let targets = |extra: &[&str]| {
        let format = [
            "indextargets",
            "--format",
            "$(RELEASE) $(REPO_URI)",
            "Component: main",
        ];
        tool("apt-get").args(format).args(extra).capture()
    };
    // Only a machine that has fetched its lists knows which source is Debian's own.
    let targets = targets(&["Label: Debian"])? + &targets(&["--no-release-info"])?;
    let (_, mirror) = (targets.lines().filter_map(|line| line.split_once(' ')))
        .find(|(release, _)| [&host, "stable", "oldstable"].contains(release))
        .with_context(|| format!("apt has no source for Debian {host}; add one under /etc/apt"))?;
    Ok(format!(
        "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} {suite} main"
    ))
}
