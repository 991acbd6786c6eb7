//! Errors for people: what went wrong, and on a line of its own what to do about it.

use std::fmt::{self, Display};

/// What went wrong, and the remedy if one is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    message: String,
    remedy: Option<String>,
}

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// An error with no remedy yet.
    pub fn new(message: impl Display) -> Self {
        Self {
            message: message.to_string(),
            remedy: None,
        }
    }

    /// Says what to do about it.
    pub fn remedy(mut self, remedy: impl Display) -> Self {
        self.remedy = Some(remedy.to_string());
        self
    }

    /// Puts what was being done, or where, before the message.
    pub fn context(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.remedy
            .iter()
            .try_for_each(|remedy| write!(f, "\n  {remedy}"))
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let text = error.to_string();
        Self::new(text.split(" (os error").next().unwrap_or(&text))
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(error: rustix::io::Errno) -> Self {
        std::io::Error::from(error).into()
    }
}

/// Adds [`Error::context`] to results.
pub trait Context<T> {
    /// On failure, puts what was being done before the message.
    fn context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for std::result::Result<T, E> {
    fn context<C: Display>(self, context: impl FnOnce() -> C) -> Result<T> {
        self.map_err(|error| error.into().context(context()))
    }
}

/// Tells the user something on standard error. Unlike `eprintln!`, it survives a closed pipe.
pub fn note(message: impl Display) {
    use std::io::Write;

    let _ = std::io::stderr().write_all(format!("khv: {message}\n").as_bytes());
}
