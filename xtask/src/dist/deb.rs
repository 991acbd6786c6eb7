//! One Debian package, from a tree of files and its folder in `packaging/debian`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use tempfile::TempDir;

use super::{Dist, VERSION};
use crate::command::{Run, step, tool};
use crate::{files, workspace};

/// A package that is being filled.
pub struct Deb<'a> {
    /// Its folder in `packaging/debian`.
    recipe: &'a str,
    pub name: String,
    architecture: &'a str,
    /// What stands for each `@WORD@` in its control file and scripts.
    pub words: Vec<(&'a str, String)>,
    tree: TempDir,
}

impl<'a> Deb<'a> {
    pub fn new(name: &'a str, architecture: &'a str) -> Result<Self> {
        Ok(Self {
            recipe: name,
            name: name.into(),
            architecture,
            words: vec![("@VERSION@", VERSION.into())],
            tree: tempfile::tempdir()?,
        })
    }

    /// A path in the package.
    pub fn path(&self, inside: &str) -> PathBuf {
        self.tree.path().join(inside)
    }

    /// The text of `template`, with the words filled in.
    pub fn fill(&self, template: &Path) -> Result<String> {
        let text = String::from_utf8(files::read(template)?)?;
        Ok((self.words.iter()).fold(text, |text, (word, value)| text.replace(word, value)))
    }

    /// Writes it into the folder `out`.
    pub fn pack(self, dist: &Dist, out: &Path) -> Result<PathBuf> {
        let (name, architecture, tree) = (&self.name, self.architecture, self.tree.path());
        let version = format!("{VERSION}-{}", dist.revision);
        add_licences(&self.path(&format!("usr/share/doc/{name}")))?;
        let kibibytes = settle_modes(tree)? / 1024;

        for file in files::list(&workspace::path("packaging/debian").join(self.recipe))? {
            let (mut text, mut mode) = (self.fill(&file)?, 0o755);
            if file.ends_with("control") {
                mode = 0o644;
                text = format!(
                    "Package: {name}\nSource: khv\nVersion: {version}\n\
                     Architecture: {architecture}\nInstalled-Size: {kibibytes}\n\
                     Maintainer: {}\nSection: admin\nPriority: optional\n{text}",
                    maintainer()
                );
            }
            let copy = self
                .path("DEBIAN")
                .join(file.file_name().unwrap_or_default());
            files::write(&copy, text)?;
            fs::set_permissions(copy, Permissions::from_mode(mode))?;
        }
        fs::set_permissions(self.path("DEBIAN"), Permissions::from_mode(0o755))?;

        let deb = out.join(format!("{name}_{version}_{architecture}.deb"));
        let mut pack = tool("dpkg-deb");
        // xz takes a small board many times as long to unpack.
        pack.args(["--root-owner-group", "-Zzstd"])
            .arg(if dist.quick { "-z1" } else { "-z12" })
            .arg("--build")
            .args([tree, &deb]);
        step(&format!("packing {name}"), || pack.capture())?;
        Ok(deb)
    }
}

/// Whoever builds the packages answers for them, and Debian's tools know them by these variables.
fn maintainer() -> String {
    let var = |name, default: &str| {
        let value = std::env::var(name).ok();
        let value = value.filter(|text| !text.is_empty() && !text.contains(char::is_control));
        value.unwrap_or(default.into())
    };
    format!(
        "{} <{}>",
        var("DEBFULLNAME", "KHV"),
        var("DEBEMAIL", "root@localhost")
    )
}

/// Puts the licences into a folder of documents.
pub fn add_licences(doc: &Path) -> Result<()> {
    files::copy(&workspace::path("LICENSE"), &doc.join("copyright"))?;
    files::overlay(&workspace::path("LICENSES"), &doc.join("LICENSES"))
}

/// Undoes the builder's umask, and returns the size of all the files.
pub fn settle_modes(tree: &Path) -> Result<u64> {
    let mut size = 0;
    for name in files::walk(tree)?.iter().chain([&PathBuf::new()]) {
        let path = tree.join(name);
        let found = path.metadata()?;
        let runs = found.permissions().mode() & 0o100 != 0;
        fs::set_permissions(
            path,
            Permissions::from_mode(if runs { 0o755 } else { 0o644 }),
        )?;
        size += found.len();
    }
    Ok(size)
}
