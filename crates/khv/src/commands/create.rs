//! `khv create`.

use khv::config::GuestOptions;
use khv::{Board, GuestRef};

use super::output::{self, DONE, Outcome};

#[derive(clap::Args)]
pub struct Create {
    /// The guest's number, or a name to go with the lowest free number [default: that number,
    /// which is then printed]
    guest: Option<GuestRef>,
    #[command(flatten)]
    options: GuestOptions,
}

impl Create {
    pub fn run(self) -> Outcome {
        let mut spec = self.options.spec();
        match (&self.guest, &spec.name) {
            (Some(GuestRef::Name(name)), Some(other)) if name != other => {
                return Err(khv::Error::invalid(format!(
                    "a guest cannot be both {name} and {other}"
                ))
                .remedy("give one name"));
            }
            (Some(GuestRef::Name(name)), _) => spec.name = Some(name.clone()),
            (Some(GuestRef::Number(number)), _) => spec.number = Some(*number),
            (None, _) => {}
        }
        let guest = Board::open()?.create(&spec)?;
        match self.guest {
            Some(_) => DONE,
            None => output::print(format!("{}\n", guest.number())),
        }
    }
}
