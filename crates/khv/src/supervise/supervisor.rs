//! The guest loop: boot, attend, and decide what follows.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use khv_client::{Context, Error, ErrorKind, Result, State, Stopped, service};
use tokio::select;
use tokio::time::sleep;

use super::back_off::BackOff;
use super::ending::Ending;
use super::launcher::Launcher;
use super::life::{Life, Source, saved};
use super::outlet::{NOTES, complain, note};
use super::reload::Requests;
use super::watch::Watch;
use crate::board::Board;
use crate::config::Config;
use crate::guest::{Forced, Guest, Policy};

/// How much of a crashed guest's log is shown: enough for Linux's registers and its call trace.
const LAST_LINES: usize = 40;

/// How a supervised guest ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct End {
    /// Its last state.
    pub state: State,
    /// A signal asked for the end.
    pub asked: bool,
}

/// Runs one guest, from its first start to its end.
pub struct Supervisor<'a, L> {
    life: Life<L>,
    ending: &'a mut Ending,
    requests: Option<Requests>,
    /// Until it has run, a failure is its configuration's fault, and ends it.
    has_run: bool,
    back_off: BackOff,
    /// Somebody else shows the user its log.
    pub log_is_shown: bool,
    /// Its next start leaves it paused at its first instruction.
    pub starts_paused: bool,
}

impl<'a, L: Launcher> Supervisor<'a, L> {
    /// Takes charge of a guest that was made from `config`. If it runs already, this takes over from
    /// a supervisor that has died.
    pub fn new(
        board: Board,
        guest: Guest,
        config: Config,
        source: Source,
        launcher: L,
        ending: &'a mut Ending,
    ) -> Result<Self> {
        let has_run = guest.status()?.starts != 0;
        let mut life = Life::new(board, guest, config, source, launcher)?;
        if let Some(saved) = saved(life.guest.number()).filter(|_| has_run) {
            (life.config, life.made) = saved;
        }
        Ok(Self {
            life,
            ending,
            requests: None,
            has_run,
            back_off: BackOff::default(),
            log_is_shown: false,
            starts_paused: false,
        })
    }

    /// The guest. It is another one after [`conclude`](Self::conclude) has made it anew.
    pub fn guest(&self) -> &Arc<Guest> {
        &self.life.guest
    }

    /// Boots the guest again and again, as its policies say. Gives the state in which it has stopped
    /// for good, or nothing if it has to be made anew for a change in its file.
    pub async fn serve(&mut self) -> Result<Option<State>> {
        // Any step can fail because `khv destroy` came first, and that is an end like any other.
        self.run()
            .await
            .or_else(|error| match self.life.guest.state() {
                Ok(State::Destroyed) => Ok(Some(State::Destroyed)),
                _ => Err(error),
            })
    }

    async fn run(&mut self) -> Result<Option<State>> {
        let watch = Watch::new(&self.life.guest)?;
        self.requests = Requests::listen(self.life.guest.number())
            .inspect_err(complain)
            .ok();
        let mut pause = Duration::ZERO;
        loop {
            while !self.life.guest.state()?.is_active() {
                if self.ending.asked() || self.life.guest.state()? == State::Destroyed {
                    return self.life.guest.state().map(Some);
                }
                match self.boot(&watch, pause).await {
                    Ok(Boot::Started) => break,
                    Ok(Boot::Remake) => return Ok(None),
                    Ok(Boot::Interrupted) => {}
                    Err(error) if !self.has_run || self.life.guest.state()? == State::Destroyed => {
                        return Err(error);
                    }
                    Err(error) => {
                        self.life.failed(error);
                        pause = self.back_off.after(Duration::ZERO);
                    }
                }
            }
            self.has_run = true;
            self.life.booted();
            let _ =
                service::connect_notify().map(|it| it.map(|socket| socket.send(service::READY)));

            let began = Instant::now();
            let state = self.attend(&watch).await?;
            if state == State::Stopped(Stopped::Crash) && !self.log_is_shown {
                self.show_last_words().await;
            }
            let ending = self.life.with_guest(|board, guest| guest.ending(board));
            ending.await.into_iter().flatten().for_each(note);
            if self.ending.asked() || self.policy(state) != Policy::Restart {
                return Ok(Some(state));
            }
            note(format!("{} {state}; starting it again", self.life.title));
            pause = self.back_off.after(began.elapsed());
        }
    }

    async fn boot(&mut self, watch: &Watch, pause: Duration) -> Result<Boot> {
        let (life, has_run) = (&mut self.life, self.has_run);
        let get_ready = async {
            if has_run {
                sleep(pause).await;
                life.read_again().await;
            }
            match life.must_be_remade() {
                true => Ok(None),
                false => life.get_ready().await.map(Some),
            }
        };
        let prepared = select! {
            prepared = get_ready => prepared?,
            _ = self.ending.next() => return Ok(Boot::Interrupted),
            state = watch.until(State::is_active) => return state.map(|_| Boot::Interrupted),
            never = Requests::put_off(self.requests.as_ref()) => match never {},
        };
        let Some(prepared) = prepared else {
            return Ok(Boot::Remake);
        };
        // This is short, and is never cancelled: nobody would know whether the guest runs.
        let paused = std::mem::take(&mut self.starts_paused);
        let started = self
            .life
            .with_guest(move |board, guest| guest.launch(board, prepared, paused))
            .await;
        started
            .map(|()| Boot::Started)
            .context(|| format!("cannot start {}", self.life.title))
    }

    /// Waits until the guest stops. The first signal asks it to, and a repeated one forces it.
    async fn attend(&mut self, watch: &Watch) -> Result<State> {
        type Stopping = Pin<Box<dyn Future<Output = Result<Option<Forced>>>>>;
        let (title, mut stopping) = (self.life.title.clone(), None::<Stopping>);
        let report =
            |forced: Option<Forced>| forced.iter().for_each(|it| note(format!("{title} {it}")));
        loop {
            select! {
                biased;
                Some(stopped) = async { Some(stopping.as_mut()?.await) } => {
                    stopping = None;
                    match stopped {
                        Ok(forced) => report(forced),
                        Err(error) if error.kind() == ErrorKind::Sealed && L::OUTLIVES_SUPERVISOR => return Err(error),
                        Err(error) if self.life.guest.state()?.is_active() => {
                            complain(&error);
                            note(format!("{title} keeps its daemons, and its supervisor"));
                            self.ending.forget();
                        }
                        Err(_) => {}
                    }
                }
                state = watch.until(|state| !state.is_active()), if stopping.is_none() => return state,
                repeated = self.ending.next() => if stopping.is_none() {
                    note(format!("asking {title} to power off; interrupt again to force it"));
                    let (board, guest, timeout) = (self.life.board.clone(), self.life.guest.clone(), self.life.config.stop_timeout);
                    stopping = Some(Box::pin(super::watch::blocking(move || guest.reopen()?.stop(&board, timeout))));
                } else if repeated {
                    let forced = self.life.with_guest(|board, guest| guest.force_stop(board)).await;
                    forced.err().iter().for_each(complain);
                },
                never = Requests::serve(self.requests.as_ref(), &mut self.life) => match never {},
            }
        }
    }

    fn policy(&self, state: State) -> Policy {
        match state {
            State::Stopped(Stopped::Reboot) => self.life.config.spec.on_reboot,
            State::Stopped(Stopped::Crash) => self.life.config.spec.on_crash,
            _ => Policy::Stop,
        }
    }

    /// The log goes with the guest, and is soon overwritten if that starts again.
    async fn show_last_words(&self) {
        let log = self
            .life
            .with_guest(|_, guest| guest.log(0))
            .await
            .unwrap_or_default();
        let text = String::from_utf8_lossy(&log.bytes);
        let lines: Vec<_> = text.lines().rev().take(LAST_LINES).collect();
        note(format!("the last lines of the log of {}:", self.life.title));
        for line in lines.iter().rev() {
            let line = &line[line.floor_char_boundary(line.len().saturating_sub(1000))..];
            NOTES.write(format!("  {}\n", khv_units::escape(line, &['\t'])).into());
        }
    }

    /// Acts on what [`serve`](Self::serve) gave. Gives nothing if the guest has been made anew, and
    /// is to be served again.
    pub async fn conclude(&mut self, served: Result<Option<State>>) -> Result<Option<End>> {
        let status = self.life.guest.status()?;
        if status.sealed != 0 && State::of(&status).is_active() {
            note(format!(
                "{} runs on, and keeps its daemons",
                self.life.title
            ));
            return served.map(|_| None);
        }
        let (number, title) = (self.life.guest.number(), self.life.title.clone());
        let kept = served
            .clone()
            .ok()
            .flatten()
            .filter(|&state| self.policy(state) == Policy::Keep);
        // Until the guest is destroyed, nobody else can have its number and these paths.
        if State::of(&status) != State::Destroyed {
            self.life.remove_files();
        }
        if matches!(served, Ok(None)) {
            select! {
                ended = self.life.launcher.keep_only(number, &[]) => ended.err().iter().for_each(complain),
                _ = self.ending.next() => {}
            }
        }
        // A signal or `khv destroy` may have come meanwhile.
        let goes_on = matches!(served, Ok(None))
            && !self.ending.asked()
            && self.life.guest.state()? != State::Destroyed;
        if !goes_on {
            self.life.launcher.dismiss().await;
        }
        let destroyed = match kept {
            Some(_) => Ok(()),
            None => self.destroy().await,
        };
        let state = match served {
            Ok(None) if goes_on && destroyed.is_ok() && self.remake().await => return Ok(None),
            served => served.map(|state| state.unwrap_or(State::Destroyed)),
        };
        self.life.launcher.finish(kept.is_some()).await;
        let end = End {
            state: destroyed.and(state)?,
            asked: self.ending.asked() && kept.is_none(),
        };
        if kept.is_some() {
            complain(
                &Error::new(
                    ErrorKind::State,
                    format!("{title} {}, and is kept", end.state),
                )
                .remedy(format!(
                    "`khv dump {number} core` saves it, and `khv destroy {number}` ends it"
                )),
            );
        } else if !end.asked && end.state != State::Stopped(Stopped::PowerOff) {
            note(format!("{title} {}", end.state));
        }
        Ok(Some(end))
    }

    async fn destroy(&self) -> Result<()> {
        match self
            .life
            .with_guest(|board, guest| guest.destroy(board))
            .await
        {
            // A `khv destroy` that has stopped the guest may have finished first.
            Err(error) if self.life.guest.state()? != State::Destroyed => Err(error),
            _ => Ok(()),
        }
    }

    /// Creates the guest again, and gives up only for a signal.
    async fn remake(&mut self) -> bool {
        while let Err(error) = self.life.remake().await {
            self.life.failed(error);
            select! {
                () = sleep(self.back_off.after(Duration::ZERO)) => {}
                _ = self.ending.next() => return false,
            }
            self.life.read_again().await;
        }
        true
    }
}

/// How a try to boot has ended.
enum Boot {
    Started,
    /// The guest has to be made anew first.
    Remake,
    /// A signal came, or another command has started or destroyed the guest.
    Interrupted,
}
