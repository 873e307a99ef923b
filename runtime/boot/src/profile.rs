//! Collecting the ranks' figures, and keeping the profile's files up to date.
//!
//! `gasline run` does that itself, and under another launcher rank 0 does. Ranks report from time to
//! time and each file is replaced whole, so a job that is killed leaves the figures so far.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use gasline_report::profile::{Snapshot, file_name, merge, page, summary};
use serde::{Deserialize, Serialize};

use crate::link::Wire;
use crate::stdio::say;
use crate::{Result, error};

/// After writing the files, the collector rests for this many times as long as that took.
const REST: u32 = 50;

/// That of a rank 0 which is not under `gasline run`.
pub static OWN: Mutex<Option<Collector>> = Mutex::new(None);

/// A rank's figures so far. They stay encoded, which takes much less room.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    rank: u32,
    is_last: bool,
    #[serde(with = "serde_bytes")]
    snapshot: Vec<u8>,
}

impl Figures {
    pub fn new(rank: u32, snapshot: &Snapshot) -> Self {
        Self { rank, is_last: snapshot.rank.is_complete, snapshot: snapshot.encode() }
    }
}

pub struct Collector {
    path: PathBuf,
    ranks: Vec<Figures>,
    /// How many have sent their last.
    finished: usize,
    next_write: Instant,
    has_news: bool,
    has_summed_up: bool,
}

impl Collector {
    /// Writes an empty profile, so that a bad path is refused before the job runs.
    pub fn create(path: &Path, ranks: u32) -> Result<Self> {
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(error!("the profile {} is a folder; give a name in it", path.display()));
        }
        let mut collector = Self {
            // The program may change its directory.
            path: std::path::absolute(path).unwrap_or_else(|_| path.into()),
            ranks: vec![Figures::default(); ranks as usize],
            finished: 0,
            next_write: Instant::now(),
            has_news: false,
            has_summed_up: false,
        };
        collector.write().map(|_| collector)
    }

    /// Returns what to tell the user, if anything.
    pub fn add(&mut self, figures: Figures) -> Option<String> {
        let latest = self.ranks.get_mut(figures.rank as usize).filter(|it| !it.is_last)?;
        self.finished += usize::from(figures.is_last);
        *latest = figures;
        self.has_news = true;
        if self.finished == self.ranks.len() {
            return self.finish();
        }
        // A failure that lasts is reported at the end.
        let _ = (self.next_write <= Instant::now()).then(|| self.write());
        None
    }

    /// Whether some rank has ended, so that the job is about to.
    pub fn is_ending(&self) -> bool {
        self.finished > 0
    }

    /// For a job that may end at any moment. Returns what to tell the user, the first time.
    pub fn finish(&mut self) -> Option<String> {
        let is_first = !std::mem::replace(&mut self.has_summed_up, true);
        let written = (is_first || self.has_news).then(|| self.write())?;
        is_first.then(|| written.unwrap_or_else(|cause| format!("warning: {cause}")))
    }

    /// Returns the summary.
    fn write(&mut self) -> Result<String> {
        let started = Instant::now();
        let decode = |figures: &Figures| Snapshot::decode(&figures.snapshot).unwrap_or_default();
        let profile = merge(self.ranks.iter().map(decode));
        self.has_news = false;
        replace(&file_name(&self.path, "json"), &profile.json())?;
        let html = file_name(&self.path, "html");
        replace(&html, &page(&profile))?;
        self.next_write = Instant::now() + started.elapsed() * REST;
        Ok(format!("profile of {}\n  See {}", summary(&profile).join("\n  "), html.display()))
    }
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let draft = path.with_added_extension(format!("{}.part", std::process::id()));
    std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, path)).map_err(|cause| {
        let _ = std::fs::remove_file(&draft);
        error!("cannot write the profile {}: {cause}; give another FILE", path.display())
    })
}

/// Runs `body` on this process's own collector, if it has one, and prints what that returns.
pub fn with_own(body: impl FnOnce(&mut Collector) -> Option<String>) {
    let mut own = OWN.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
    own.as_mut().and_then(body).inspect(|text| say(text));
}
