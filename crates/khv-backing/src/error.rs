//! Why a chain of backing files cannot be followed.

use std::path::{Path, PathBuf};
use std::{fmt, io};

use crate::MAX_DEPTH;

/// Why a chain of backing files cannot be followed. It is shown as a clause about [`Self::image`].
#[derive(Debug)]
pub struct Error {
    /// The image whose header was being followed: the top one, or a backing file.
    pub image: PathBuf,
    /// What is wrong.
    pub problem: Problem,
}

/// What keeps one backing file from being used.
#[derive(Debug)]
pub enum Problem {
    /// The user has not allowed this file. No link and no `..` is left in its path.
    NotAllowed(PathBuf),
    /// This path, which the user gave, leads nowhere.
    BadAllowance(PathBuf, io::Error),
    /// The image's own header cannot be read.
    Unreadable(io::Error),
    /// This backing file cannot be opened.
    Missing(PathBuf, io::Error),
    /// The header does not state the format of this backing file.
    NoFormat(PathBuf),
    /// This backing file has this format, which is neither raw nor qcow2.
    OtherFormat(PathBuf, String),
    /// The image keeps its data in another file, and the user has given none. The header names this.
    DataFileNotGiven(Option<PathBuf>),
    /// The user has given a data file for an image that has none.
    NeedlessDataFile,
    /// A backing file keeps its data in another file, and does not say in which.
    NamelessDataFile,
    /// The chain leads back to one of its files, or is too long.
    Endless,
}

impl Error {
    /// What to do about it, for a user of `khv-blk`'s command line.
    pub fn remedy(&self) -> String {
        match &self.problem {
            Problem::NotAllowed(file) => {
                let word = shell_word(file);
                return format!("if the guest may read that file, add --backing {word}");
            }
            Problem::DataFileNotGiven(file) => {
                let word = file.as_deref().map_or("FILE".into(), shell_word);
                return format!("if the guest may read and write that file, add --data-file {word}");
            }
            Problem::NeedlessDataFile => "leave the data file out",
            Problem::NamelessDataFile => "record it with `qemu-img amend -o data_file=FILE`",
            Problem::BadAllowance(..) => "name a file or a folder that exists",
            Problem::Unreadable(_) => "check the storage that holds it",
            Problem::Missing(..) => {
                "restore it and let this user read it, or give its new place with `qemu-img rebase -u`"
            }
            Problem::NoFormat(_) => "record it with `qemu-img rebase -u -b FILE -F FORMAT`",
            Problem::OtherFormat(..) => {
                "convert the backing file to raw or qcow2 with `qemu-img convert`"
            }
            Problem::Endless => "see `qemu-img rebase`",
        }
        .into()
    }
}

/// A stranger chose the names, so they are shown with their control characters escaped.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.problem {
            Problem::NotAllowed(file) => write!(
                f,
                "it names the backing file {file:?}, which has not been allowed"
            ),
            Problem::BadAllowance(path, cause) => {
                write!(f, "{path:?} is allowed as its backing, but: {cause}")
            }
            Problem::Unreadable(cause) => write!(f, "its header cannot be read: {cause}"),
            Problem::Missing(file, cause) => {
                write!(f, "its backing file {file:?} cannot be opened: {cause}")
            }
            Problem::NoFormat(file) => write!(
                f,
                "it does not state the format of its backing file {file:?}"
            ),
            Problem::OtherFormat(file, format) => {
                write!(f, "its backing file {file:?} has the format {format:?}")
            }
            Problem::DataFileNotGiven(Some(file)) => write!(
                f,
                "it keeps its data in the external file {file:?}, which has not been allowed"
            ),
            Problem::DataFileNotGiven(None) | Problem::NamelessDataFile => {
                f.write_str("it keeps its data in an external file that it does not name")
            }
            Problem::NeedlessDataFile => {
                f.write_str("a data file was given, but it keeps its data in itself")
            }
            Problem::Endless => write!(
                f,
                "its backing files form a loop, or more than {MAX_DEPTH} layers"
            ),
        }
    }
}

impl std::error::Error for Error {}

/// A path as one word that is safe to paste into a shell, and to show on a terminal.
pub fn shell_word(path: &Path) -> String {
    let plain = |c: char| c.is_alphanumeric() || "/._-+,:=@".contains(c);
    match path.to_str() {
        Some(text) if text.chars().all(plain) => text.into(),
        Some(text) if !text.contains(char::is_control) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => {
            let escape = |&byte: &u8| match byte.is_ascii() && plain(byte.into()) {
                true => char::from(byte).to_string(),
                false => format!("\\{byte:03o}"),
            };
            let bytes = path.as_os_str().as_encoded_bytes().iter();
            format!("$'{}'", bytes.map(escape).collect::<String>())
        }
    }
}
