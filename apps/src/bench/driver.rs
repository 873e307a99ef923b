//! Runs the jobs one after another, and shares the time between them.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::job::{self, Ending, Heard};
use super::plan::Fixed;
use super::results::{FORMAT, Host, Machine, Omission, Results, Run, Settings};
use super::show::Display;
use super::suites::Case;
use super::task::{News, Task};
use super::{Arguments, Result, machine};

/// The share of the time limit that is planned for. The rest absorbs a busy machine's delays.
const PLANNED: f64 = 0.7;

/// The share after which any job is ended.
const LAST: f64 = 0.85;

/// The share by which one job may overrun, so that a job that hangs leaves time for the others.
const OVERRUN: f64 = 0.25;

struct Driver {
    started: Instant,
    limit: Duration,
    display: Display,
    remarks: HashSet<String>,
    skipped: Vec<Omission>,
    failed: Vec<Omission>,
}

pub fn measure(arguments: &Arguments) -> Result<Results> {
    if std::env::var("GASLINE_SIZE").is_ok_and(|size| size != "1") {
        return Err("`gasline bench` starts its own ranks; run it alone, with -n or --hosts".into());
    }
    let (started, fixed) = (machine::now(), Fixed::new(&arguments.flags)?);
    arguments.choice.check()?;
    let mut driver = Driver {
        started: Instant::now(),
        limit: Duration::from_secs(arguments.seconds.into()),
        display: Display::default(),
        remarks: HashSet::new(),
        skipped: Vec::new(),
        failed: Vec::new(),
    };
    let hosts = driver.survey()?;
    let ranks = hosts.iter().map(|host| host.ranks).sum();
    if ranks < 2 {
        return Err("the benchmarks need two ranks or more; give -n 2".into());
    }
    let mut runs;
    (runs, driver.skipped) = fixed.plan(&hosts, arguments.full)?;
    let mut jobs: Vec<_> = runs
        .iter_mut()
        .map(|run| (arguments.choice.cases(run.full), run))
        .filter(|(cases, _)| !cases.is_empty())
        .collect();
    // If time runs out, let it be on the variations.
    jobs.sort_by_key(|(_, run)| !run.full);
    driver.run_all(jobs)?;
    runs.retain(|run| !run.rows.is_empty());

    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    let is_setting =
        |name: &str| ["GASLINE_", "GASNET_", "FI_"].iter().any(|s| name.starts_with(s));
    Ok(Results {
        format: FORMAT,
        version: env!("CARGO_PKG_VERSION").into(),
        optimised: !cfg!(debug_assertions),
        started,
        elapsed_seconds: driver.started.elapsed().as_millis() as f64 / 1e3,
        machine: Machine { hosts },
        settings: Settings {
            ranks,
            seconds: arguments.seconds,
            arguments: std::env::args_os().skip(2).map(text).collect(),
            variables: variables.filter(|(name, _)| is_setting(name)).collect(),
        },
        runs,
        skipped: driver.skipped,
        failed: driver.failed,
    })
}

fn weight(cases: &[Case]) -> f64 {
    cases.iter().map(|case| f64::from(case.weight)).sum()
}

impl Driver {
    /// The moment at which `share` of the time limit has gone.
    fn at(&self, share: f64) -> Instant {
        self.started + self.limit.mul_f64(share)
    }

    fn out_of_time(&self) -> String {
        format!("the limit of {} s left no time; raise --seconds", self.limit.as_secs())
    }

    /// Runs a job. Its remarks are shown unless an earlier job made them too.
    fn job(
        &mut self,
        task: &Task,
        deadline: Instant,
        mut hear: impl FnMut(&mut Display, News),
    ) -> Result<Ending> {
        job::run(task, deadline, |heard| match heard {
            Heard::News(news) => hear(&mut self.display, news),
            Heard::Remark(line) if self.remarks.insert(line.clone()) => self.display.say(&line),
            Heard::Remark(_) => {}
        })
    }

    fn survey(&mut self) -> Result<Vec<Host>> {
        let mut hosts = Vec::new();
        self.display.advance(0.0, "looking for conduits");
        let ending = self.job(&Task::Survey, self.at(LAST), |_, news| {
            if let News::Host(first_rank, host) = news {
                hosts.push((first_rank, host));
            }
        })?;
        hosts.sort_by_key(|(first_rank, _)| *first_rank);
        match ending {
            Ending::Done => Ok(hosts.into_iter().map(|(_, host)| host).collect()),
            Ending::Late => Err(format!("the ranks did not start: {}", self.out_of_time()).into()),
            Ending::Failed(why) => Err(why.into()),
        }
    }

    fn run_all(&mut self, jobs: Vec<(Vec<Case>, &mut Run)>) -> Result<()> {
        let (count, total) = (jobs.len(), jobs.iter().map(|(cases, _)| weight(cases)).sum::<f64>());
        let (mut done, mut overhead) = (0.0, Duration::ZERO);
        for (index, (cases, run)) in jobs.into_iter().enumerate() {
            let begun = Instant::now();
            if begun >= self.at(LAST) {
                self.skipped
                    .push(Omission { what: run.setup.to_string(), why: self.out_of_time() });
                continue;
            }
            // Expect each job that is left to spend as long on starting as the others have.
            let left = self.at(PLANNED).saturating_duration_since(begun);
            let starting = overhead / index.max(1) as u32 * (count - index) as u32;
            let share = weight(&cases) / (total - done);
            let time = left.saturating_sub(starting).max(left / 2).mul_f64(share);

            self.display.begin(&format!("[{}/{count}] {}", index + 1, run.setup));
            self.run_one(run, &cases, time, |at| (done + weight(&cases[..at])) / total)?;
            overhead += begun.elapsed().saturating_sub(time);
            done += weight(&cases);
        }
        Ok(())
    }

    fn run_one(
        &mut self,
        run: &mut Run,
        cases: &[Case],
        time: Duration,
        fraction: impl Fn(usize) -> f64,
    ) -> Result<()> {
        let task = Task::Measure { setup: run.setup.clone(), full: run.full, time };
        let deadline = self.at(LAST).min(Instant::now() + time + self.limit.mul_f64(OVERRUN));
        let mut current = None;
        let mut measured = vec![Vec::new(); cases.len()];
        let ending = self.job(&task, deadline, |display, news| match (news, current) {
            (News::Begun(index), _) if index < cases.len() => {
                // Headline cases come first, so count the cases and not their places.
                let count = measured.iter().filter(|rows| !rows.is_empty()).count();
                display.advance(fraction(count), &cases[index].to_string());
                current = Some(index);
            }
            (News::Measured(rows), Some(index)) => (measured[index], current) = (rows, None),
            _ => {}
        })?;

        let missing = cases.iter().zip(&measured).filter(|(_, rows)| rows.is_empty());
        let missing: Vec<_> = missing.map(|(case, _)| case.to_string()).collect();
        let setup = &run.setup;
        let what = match &missing[..] {
            [] => setup.to_string(),
            all if all.len() == cases.len() => setup.to_string(),
            [first, second, more @ ..] if more.len() > 1 => {
                format!("{setup}: {first}, {second} and {} more rows", more.len())
            }
            few => format!("{setup}: {}", few.join(", ")),
        };
        match (ending, current) {
            (Ending::Failed(why), _) => self.failed.push(Omission { what, why }),
            (Ending::Late, Some(index)) => {
                let why = format!("{} did not end in time; raise --seconds", cases[index]);
                self.skipped.push(Omission { what, why });
            }
            _ if missing.is_empty() => {}
            _ => self.skipped.push(Omission { what, why: self.out_of_time() }),
        }
        run.rows = measured.concat();
        Ok(())
    }
}
