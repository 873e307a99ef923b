//! A job of the sweep that times one point at a time when it is told to, and sleeps in between.
//! `take_turns` in `apps/sweep/main.c` is the other side.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::stat::Mode;

use super::janitor::Group;
use super::tally::Point;
use crate::bench::Result;

/// How long a job has to end by itself, in which it removes whatever it made.
const PARTING: Duration = Duration::from_secs(2);

/// How often, in milliseconds, a silent job is checked for having ended.
const GLANCE: u8 = 50;

pub enum Answer {
    Nanoseconds(f64),
    Skipped(String),
}

pub struct Session {
    /// Every point of the sweep.
    pub points: Vec<Point>,
    /// A pipe to each rank.
    orders: Vec<File>,
    answers: File,
    log: PathBuf,
    job: Group,
}

/// Makes a named pipe. With both ends open here, neither side waits for the other to open it.
fn pipe(path: &Path) -> Result<File> {
    let _ = std::fs::remove_file(path);
    nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
    Ok(File::options().read(true).write(true).open(path)?)
}

impl Session {
    /// Runs `command`, which starts `ranks` ranks in `folder`, and waits until they are ready.
    pub fn start(mut command: Command, folder: &Path, ranks: u32, limit: Duration) -> Result<Self> {
        let orders = (0..ranks).map(|rank| pipe(&folder.join(rank.to_string())));
        let orders = orders.collect::<Result<_>>()?;
        let answers = pipe(&folder.join("answers"))?;
        let log = folder.join("log");
        let output = File::create(&log)?;
        command.args(["--turns", "."]).stdout(output.try_clone()?).stderr(output);
        let job = Group::spawn(&mut command)
            .map_err(|cause| format!("cannot run {}: {cause}", command.get_program().display()))?;
        let mut session = Self { points: Vec::new(), orders, answers, log, job };
        let point = |line: &String| {
            let (row, size) = line.split_once(' ')?;
            Some(Point { row: row.into(), size: size.parse().ok()? })
        };
        session.points = session.hear(limit)?.iter().filter_map(point).collect();
        Ok(session)
    }

    /// After an error the session is of no more use.
    pub fn time(&mut self, point: &Point, limit: Duration) -> Result<Answer> {
        let order = format!("{} {}", point.row, point.size);
        self.tell(&order)?;
        let lines = self.hear(limit)?;
        let answer = lines.first().and_then(|line| line.strip_prefix(&order)).unwrap_or("").trim();
        match (answer.strip_prefix("skipped "), answer.parse::<f64>()) {
            (Some(why), _) => Ok(Answer::Skipped(why.into())),
            // The sweep prints hundredths, and a ratio needs a time above zero.
            (_, Ok(time)) if time.is_finite() => Ok(Answer::Nanoseconds(time.max(0.01))),
            _ => Err(format!("it answered {lines:?}").into()),
        }
    }

    fn tell(&mut self, line: &str) -> Result<()> {
        let line = format!("{line}\n");
        Ok(self.orders.iter_mut().try_for_each(|pipe| pipe.write_all(line.as_bytes()))?)
    }

    /// What the job says until every rank is done. Then it is sent to sleep.
    fn hear(&mut self, limit: Duration) -> Result<Vec<String>> {
        let deadline = Instant::now() + limit;
        let mut heard = String::new();
        while heard.matches("done\n").count() < self.orders.len() {
            let mut readable = [PollFd::new(self.answers.as_fd(), PollFlags::POLLIN)];
            if poll(&mut readable, GLANCE).is_ok_and(|ready| ready > 0) {
                let mut bytes = [0; 4096];
                let count = self.answers.read(&mut bytes)?;
                heard += &String::from_utf8_lossy(&bytes[..count]);
            } else if let Some(status) = self.job.child.try_wait()? {
                return Err(format!("it ended with {status}{}", gist(&self.log)).into());
            } else if Instant::now() > deadline {
                let seconds = limit.as_secs_f64();
                return Err(format!("it gave no answer in {seconds:.0} s, and was ended").into());
            }
        }
        self.tell("")?;
        Ok(heard.lines().filter(|line| *line != "done").map(String::from).collect())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.orders.clear();
        let asked = Instant::now();
        while matches!(self.job.child.try_wait(), Ok(None)) && asked.elapsed() < PARTING {
            std::thread::sleep(Duration::from_millis(2));
        }
    }
}

/// The lines of a failed program's output that most likely say why, each after a semicolon.
pub fn gist(log: &Path) -> String {
    const LINES: usize = 3;
    let text = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
    let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let is_error = |line: &&str| {
        line.starts_with("sweep: ") || line.contains("ERROR") || line.contains("error:")
    };
    let first = lines.iter().position(is_error).unwrap_or(lines.len().saturating_sub(LINES));
    let cut = |line: &&str| format!("; {}", &line[..line.floor_char_boundary(300)]);
    lines[first..].iter().take(LINES).map(cut).collect()
}
