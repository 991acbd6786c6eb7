//! The one error of KHV's programs and libraries.

use std::fmt::{self, Display};
use std::io;
use std::sync::Arc;

use khv_abi::refusal::Refusal;
use khv_units::{ParseError, escape};
use serde::{Deserialize, Serialize};

/// What a program can tell about an [`Error`] without reading its words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A value or a file's content is wrong.
    Invalid,
    /// A guest, a file or a program is missing.
    NotFound,
    /// Something has that number or name already.
    Exists,
    /// Another guest or process uses it.
    Busy,
    /// The guest's state does not allow it.
    State,
    /// There is too little memory.
    NoMemory,
    /// There are too few harts.
    NoHarts,
    /// Something else has run out, such as slots or PMP entries.
    Exhausted,
    /// The caller lacks the permission.
    Denied,
    /// The guest is sealed.
    Sealed,
    /// The board, the firmware or the module cannot do it.
    Unsupported,
    /// An answer did not come in time.
    TimedOut,
    /// A driver, a frontend or a backend broke its protocol.
    Protocol,
    /// None of the above.
    #[default]
    #[serde(other)]
    Other,
}

/// What went wrong, and what to do about it.
///
/// It is displayed as its message, with any remedy on a second line. Control characters in either
/// are escaped, so it is safe to print whatever names it quotes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Error {
    #[serde(rename = "error")]
    message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    #[serde(default)]
    kind: ErrorKind,
    #[serde(skip)]
    refusal: Refusal,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

/// The result of anything that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// An error with no remedy yet.
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            remedy: None,
            kind,
            refusal: Refusal::default(),
            source: None,
        }
    }

    /// An error of the kind [`ErrorKind::Invalid`].
    pub fn invalid(message: impl Display) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    /// An error that has the words of `source`, and keeps it.
    pub fn wrap(kind: ErrorKind, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let mut error = Self::new(kind, &source);
        error.source = Some(Arc::new(source));
        error
    }

    /// Says what to do about it, in place of any earlier remedy.
    pub fn remedy(mut self, remedy: impl Display) -> Self {
        self.remedy = Some(remedy.to_string());
        self
    }

    /// Puts what was being done, or where, before the message.
    pub fn context(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }

    /// Replaces the message by one that knows more.
    pub fn reworded(mut self, message: impl Display) -> Self {
        self.message = message.to_string();
        self
    }

    pub(crate) fn refused(mut self, refusal: Refusal) -> Self {
        self.refusal = refusal;
        self
    }

    /// Its kind.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What went wrong, on one line.
    pub fn message(&self) -> String {
        escape(&self.message, &[])
    }

    /// The remedy, on one line.
    pub fn advice(&self) -> Option<String> {
        self.remedy.as_ref().map(|remedy| escape(remedy, &[]))
    }

    /// The module's own reason, which is 0 if the module did not refuse.
    pub fn refusal(&self) -> Refusal {
        self.refusal
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message, &self.remedy) == (other.kind, &other.message, &other.remedy)
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message())?;
        (self.advice().iter()).try_for_each(|remedy| write!(f, "\n  {remedy}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.source.as_deref()?)
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Io;

        let error = match error.downcast() {
            Ok(own) => return own,
            Err(other) => other,
        };
        let kind = match error.kind() {
            Io::InvalidInput | Io::InvalidData => ErrorKind::Invalid,
            Io::NotFound => ErrorKind::NotFound,
            Io::AlreadyExists => ErrorKind::Exists,
            Io::ResourceBusy | Io::AddrInUse => ErrorKind::Busy,
            Io::OutOfMemory => ErrorKind::NoMemory,
            Io::StorageFull | Io::QuotaExceeded => ErrorKind::Exhausted,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => ErrorKind::Denied,
            Io::Unsupported => ErrorKind::Unsupported,
            Io::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::Other,
        };
        let mut error = Self::wrap(kind, error);
        if let Some(number) = error.message.find(" (os error") {
            error.message.truncate(number);
        }
        error
    }
}

impl From<nix::Error> for Error {
    fn from(error: nix::Error) -> Self {
        io::Error::from(error).into()
    }
}

impl From<ParseError> for Error {
    fn from(error: ParseError) -> Self {
        Self::invalid(error.problem).remedy(error.remedy)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::wrap(ErrorKind::Invalid, error)
    }
}

/// For a trait method that returns [`io::Result`]. Converting back gives the same error.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}

/// Adds [`Error::context`] to results.
pub trait Context<T> {
    /// On failure, puts what was being done before the message.
    fn context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T>;

    /// On failure, puts "cannot" and `action` before the message.
    fn doing(self, action: &str) -> Result<T>
    where
        Self: Sized,
    {
        self.context(|| format!("cannot {action}"))
    }
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| error.into().context(context()))
    }
}
