//! The daemon's end of [`khv_client::backup`].

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use khv_client::backup::{
    self, Description, Line, MOST_RANGES, Map, PATIENCE, Request, Started, Token, WINDOW,
};
use khv_client::{Context, Error, ErrorKind, Result};
use khv_units::Time;
use memmap2::{MmapMut, MmapOptions};
use nix::fcntl::{F_GET_SEALS, fcntl};
use nix::libc::F_SEAL_SHRINK;

use super::ledger::Backups;
use super::saver::Saver;
use super::source::Source;
use crate::SECTOR_SIZE;

/// A map ends after this many runs, so that each request is answered soon.
const MOST_STEPS: usize = 16 * MOST_RANGES;

/// One backup. Its disk must have no other.
pub(crate) struct Session {
    disk_name: String,
    line: Line,
    window: MmapMut,
    scratch: File,
    /// Whether the guest is held.
    holding: bool,
    saver: Option<Arc<Saver>>,
    in_order: bool,
}

impl Session {
    pub fn new(disk_name: String, files: Vec<OwnedFd>) -> Result<Self> {
        let Ok([socket, window, scratch]) = <[_; 3]>::try_from(files) else {
            let error = Error::invalid("a backup needs a socket, a window and a scratch file");
            return Err(error.remedy("use `khv backup`"));
        };
        let window = File::from(window);
        // A mapping of a file that has shrunk would raise SIGBUS.
        let sealed = fcntl(&window, F_GET_SEALS).is_ok_and(|seals| seals & F_SEAL_SHRINK != 0);
        if !sealed || window.metadata()?.len() < WINDOW as u64 {
            let problem = format!("the window is no memfd of {WINDOW} bytes that cannot shrink");
            return Err(Error::invalid(problem).remedy("use `khv backup`"));
        }
        // SAFETY: the file stays as long as the mapping. The client may change its bytes at any
        // time, but we only ever write them.
        let window = unsafe { MmapOptions::new().len(WINDOW).map_mut(&window) };
        Ok(Self {
            disk_name,
            line: Line::new(socket.into()),
            window: window.doing("map the window")?,
            scratch: scratch.into(),
            holding: false,
            saver: None,
            in_order: false,
        })
    }

    /// Answers until the client leaves or breaks the protocol. `source` gives the disk as it is,
    /// and `requests` counts the guest's requests.
    pub fn run(
        &mut self,
        backups: &Backups,
        source: impl Fn() -> Source,
        requests: impl Fn() -> u64,
    ) {
        let mut answer = || -> io::Result<()> {
            self.line.socket().set_write_timeout(Some(PATIENCE))?;
            loop {
                let request = self.line.receive()?;
                // A guest stays held only for as long as the client goes straight on.
                if self.holding && !matches!(request, Request::Start { .. }) {
                    return Ok(());
                }
                match request {
                    Request::Describe => self.line.reply(Ok(Description {
                        name: self.disk_name.clone(),
                        checkpoints: backups.checkpoints(&source()),
                    })),
                    Request::Hold => {
                        let held = self.hold(backups);
                        self.line.reply(held)
                    }
                    Request::Start {
                        name,
                        since,
                        in_order,
                    } => {
                        let started = self.start(backups, source(), name, since, in_order);
                        self.release(backups)?;
                        self.line.reply(started)
                    }
                    Request::Map { range, since, most } => {
                        self.line.reply(self.map(backups, range, since, most))
                    }
                    Request::Read { range } => {
                        let read = self.read(range).map(|()| requests());
                        self.line.reply(read)
                    }
                    Request::Check => self.line.reply(self.check(backups, &source())),
                    Request::Keep { replaces } => {
                        let checked = self.check(backups, &source());
                        self.line.reply(checked.map(|()| backups.keep(replaces)))
                    }
                }?;
            }
        };
        if let Err(error) = answer() {
            tracing::debug!("a backup has ended: {error}");
        }
        backups.finish();
        backups.door.open();
    }

    fn hold(&mut self, backups: &Backups) -> Result<()> {
        if self.saver.is_some() {
            return Err(Error::new(
                ErrorKind::State,
                "the backup has started already",
            ));
        }
        self.line.socket().set_read_timeout(Some(PATIENCE))?;
        self.holding = true;
        if backups.door.shut(PATIENCE) {
            return Ok(());
        }
        self.release(backups)?;
        let problem = format!("the guest's requests did not end in {}", Time(PATIENCE));
        Err(Error::new(ErrorKind::TimedOut, problem).remedy("check the storage, and try again"))
    }

    fn release(&mut self, backups: &Backups) -> io::Result<()> {
        self.holding = false;
        backups.door.open();
        self.line.socket().set_read_timeout(None)
    }

    fn start(
        &mut self,
        backups: &Backups,
        source: Source,
        name: String,
        since: Option<Token>,
        in_order: bool,
    ) -> Result<Started> {
        if !self.holding {
            return Err(Error::new(ErrorKind::State, "the guest is not held"));
        } else if !backup::is_name(&name) {
            return Err(Error::invalid(format!(
                "{name:?} cannot be a checkpoint's name"
            )));
        }
        let scratch = self.scratch.try_clone()?;
        let (instant, started) = backups.begin(&source, name, since)?;
        let saver = Saver::start(instant, source, scratch).inspect_err(|_| backups.finish())?;
        (self.saver, self.in_order) = (Some(saver), in_order);
        Ok(started)
    }

    fn saver(&self) -> Result<&Arc<Saver>> {
        let early = || Error::new(ErrorKind::State, "the backup has not started");
        self.saver.as_ref().ok_or_else(early)
    }

    fn check(&self, backups: &Backups, source: &Source) -> Result<()> {
        backups.verify(source);
        self.saver()?.instant.check()
    }

    /// Refuses what is not whole sectors of the disk, or is `of_data` that the backup has forgone.
    fn admit(&self, range: &Range<u64>, of_data: bool) -> Result<&Arc<Saver>> {
        let saver = self.saver()?;
        saver.instant.check()?;
        let whole = (range.start | range.end).is_multiple_of(SECTOR_SIZE);
        if range.is_empty() || !whole || range.end > saver.instant.saved.size() {
            return Err(Error::invalid(format!(
                "{range:?} is not whole sectors of the disk"
            )));
        } else if of_data && !saver.instant.needs(range.clone()) {
            return Err(Error::invalid(format!(
                "the bytes {range:?} have not been kept"
            )));
        }
        Ok(saver)
    }

    fn read(&mut self, range: Range<u64>) -> Result<()> {
        let saver = self.admit(&range, true)?.clone();
        let buffer = self.window.get_mut(..(range.end - range.start) as usize);
        let too_long = || Error::invalid(format!("{range:?} does not fit the window"));
        saver.read(buffer.ok_or_else(too_long)?, range.start)?;
        if self.in_order {
            saver.instant.forgo_all_before(range.end);
        }
        Ok(())
    }

    fn map(
        &self,
        backups: &Backups,
        range: Range<u64>,
        since: Option<Token>,
        most: usize,
    ) -> Result<Map> {
        let saver = self.admit(&range, since.is_none())?;
        let most = most.clamp(1, MOST_RANGES);
        let mut map = Map {
            ranges: Vec::new(),
            end: range.start,
        };
        if let Some(token) = since {
            let changes = backups.changes_since(token);
            saver.instant.check()?;
            let unknown = || Error::new(ErrorKind::NotFound, "there is no such checkpoint");
            let changes = changes.ok_or_else(unknown)?;
            map.ranges
                .extend(changes.runs(range.clone(), true).take(most));
            map.end = map.ranges.get(most - 1).map_or(range.end, |last| last.end);
            return Ok(map);
        }
        let mut steps = 0;
        'full: while map.end < range.end {
            for (run, has_data) in saver.layout(map.end..range.end)? {
                let is_full = map.ranges.len() == most;
                match map.ranges.last_mut() {
                    _ if steps == MOST_STEPS => break 'full,
                    Some(last) if has_data && last.end == run.start => last.end = run.end,
                    _ if is_full => break 'full,
                    _ if has_data => map.ranges.push(run.clone()),
                    _ => {}
                }
                (map.end, steps) = (run.end, steps + 1);
            }
        }
        saver.instant.check().map(|()| map)
    }
}
