//! Runs the jobs one after another, and shares the time between them.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::job::{self, Ending, Heard};
use super::passes::{self, Account, PASSES};
use super::plan::Fixed;
use super::results::{FORMAT, Host, Machine, Omission, Results, Row, Run, Settings};
use super::show::Display;
use super::suites::Case;
use super::task::{News, Task};
use super::{Arguments, Result, machine};

/// The share of the time limit that is planned for. The rest absorbs a busy machine's delays.
const PLANNED: f64 = 0.7;

/// The share after which only a first pass is started.
const LAST_REPEAT: f64 = 0.78;

/// The share after which any job is ended.
const LAST: f64 = 0.85;

/// The share by which one job may overrun, so that a job that hangs leaves time for the others.
const OVERRUN: f64 = 0.25;

/// The clock of a run, and its record of what was not measured.
pub struct Driver {
    date: String,
    started: Instant,
    pub limit: Duration,
    pub display: Display,
    remarks: HashSet<String>,
    pub skipped: Vec<Omission>,
    pub failed: Vec<Omission>,
}

/// Where the ranks are.
pub struct Survey {
    pub hosts: Vec<Host>,
    /// The first processor to which each rank is bound, if no two are the same.
    pub own_cpus: Option<Vec<usize>>,
}

/// The jobs of one setup, of which there is one in each pass.
struct Series<'a> {
    run: &'a mut Run,
    cases: Vec<Case>,
    account: Account,
    /// One for each case, so that a heavy case that cannot be brief does not hold back the others.
    case_accounts: Vec<Account>,
    /// For each case, its rows in each pass.
    measured: Vec<Vec<Vec<Row>>>,
    /// Whether a job failed or hung, and has been reported.
    is_stopped: bool,
}

pub fn measure(arguments: &Arguments) -> Result<Results> {
    let mut driver = Driver::new(arguments)?;
    let fixed = Fixed::new(&arguments.flags)?;
    arguments.choice.check()?;
    let hosts = driver.survey()?.hosts;
    let mut runs;
    (runs, driver.skipped) = fixed.plan(&hosts, arguments.full)?;
    let mut jobs: Vec<_> = runs
        .iter_mut()
        .map(|run| (arguments.choice.cases(run.full), run))
        .filter(|(cases, _)| !cases.is_empty())
        .collect();
    // If time runs out, let it be on the variations.
    jobs.sort_by_key(|(_, run)| !run.full);
    let planned = driver.at(PLANNED).saturating_duration_since(Instant::now());
    let total: f64 = jobs.iter().map(|(cases, _)| weight(cases)).sum();
    let series = jobs.into_iter().map(|(cases, run)| Series {
        run,
        account: Account::new(planned.mul_f64(weight(&cases) / total)),
        case_accounts: cases
            .iter()
            .map(|case| Account::new(planned.mul_f64(f64::from(case.weight) / total)))
            .collect(),
        measured: vec![Vec::new(); cases.len()],
        cases,
        is_stopped: false,
    });
    driver.run_all(series.collect(), if arguments.quick { 1 } else { PASSES })?;
    Ok(driver.finish(hosts, runs))
}

fn weight(cases: &[Case]) -> f64 {
    cases.iter().map(|case| f64::from(case.weight)).sum()
}

impl Driver {
    pub fn new(arguments: &Arguments) -> Result<Self> {
        if std::env::var("GASLINE_SIZE").is_ok_and(|size| size != "1") {
            let why = "`gasline bench` starts its own ranks; run it alone, with -n or --hosts";
            return Err(why.into());
        }
        Ok(Self {
            date: machine::now(),
            started: Instant::now(),
            limit: Duration::from_secs(arguments.seconds.into()),
            display: Display::default(),
            remarks: HashSet::new(),
            skipped: Vec::new(),
            failed: Vec::new(),
        })
    }

    pub fn finish(self, hosts: Vec<Host>, mut runs: Vec<Run>) -> Results {
        runs.retain(|run| !run.rows.is_empty());
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        let is_setting =
            |name: &str| ["GASLINE_", "GASNET_", "FI_"].iter().any(|s| name.starts_with(s));
        Results {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            optimised: !cfg!(debug_assertions),
            started: self.date,
            elapsed_seconds: self.started.elapsed().as_millis() as f64 / 1e3,
            settings: Settings {
                ranks: hosts.iter().map(|host| host.ranks).sum(),
                seconds: self.limit.as_secs() as u32,
                arguments: std::env::args_os().skip(2).map(text).collect(),
                variables: variables.filter(|(name, _)| is_setting(name)).collect(),
            },
            machine: Machine { hosts },
            peer: None,
            runs,
            skipped: self.skipped,
            failed: self.failed,
        }
    }

    /// The moment at which `share` of the time limit has gone.
    fn at(&self, share: f64) -> Instant {
        self.started + self.limit.mul_f64(share)
    }

    /// The moment after which nothing is measured.
    pub fn last_moment(&self) -> Instant {
        self.at(LAST)
    }

    /// How much of the time for measuring has gone, from 0 to 1.
    pub fn share_gone(&self) -> f64 {
        self.started.elapsed().div_duration_f64(self.limit.mul_f64(LAST)).min(1.0)
    }

    pub fn out_of_time(&self) -> String {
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

    pub fn survey(&mut self) -> Result<Survey> {
        let mut hosts = BTreeMap::new();
        let mut cpus = BTreeMap::new();
        self.display.advance(0.0, "looking for conduits");
        let ending = self.job(&Task::Survey, self.at(LAST), |_, news| match news {
            News::Host(first_rank, host) => _ = hosts.insert(first_rank, host),
            News::Bound { rank, first_cpu } => _ = cpus.insert(rank, first_cpu),
            _ => {}
        })?;
        match ending {
            Ending::Done => {}
            Ending::Late => Err(format!("the ranks did not start: {}", self.out_of_time()))?,
            Ending::Failed(why) => Err(why)?,
        }
        let ranks: u32 = hosts.values().map(|host| host.ranks).sum();
        if ranks < 2 {
            return Err("the benchmarks need two ranks or more; give -n 2".into());
        }
        let are_distinct = cpus.values().collect::<HashSet<_>>().len() == ranks as usize;
        Ok(Survey {
            hosts: hosts.into_values().collect(),
            own_cpus: are_distinct.then(|| cpus.into_values().collect()),
        })
    }

    fn run_all(&mut self, mut all: Vec<Series<'_>>, passes: u32) -> Result<()> {
        let count = all.len();
        for pass in 0..passes {
            let latest = self.at(if pass == 0 { LAST } else { LAST_REPEAT });
            for (index, series) in all.iter_mut().enumerate() {
                let is_on = !series.is_stopped && Instant::now() < latest;
                let Some(time) = series.account.allow(pass).filter(|_| is_on) else { continue };
                let job = format!("[{}/{count}] {}", index + 1, series.run.setup);
                match pass {
                    0 => self.display.begin(&job),
                    _ => self.display.resume(&format!("{job}, pass {}", pass + 1)),
                }
                let fraction =
                    (pass as usize * count + index) as f64 / (passes as usize * count) as f64;
                self.run_one(series, pass, time, fraction)?;
            }
        }
        for series in all {
            if !series.is_stopped && series.measured.iter().any(Vec::is_empty) {
                self.skipped.push(series.omission(self.out_of_time()));
            }
            series.run.rows = series.measured.iter().flat_map(|case| passes::merge(case)).collect();
        }
        Ok(())
    }

    fn run_one(
        &mut self,
        series: &mut Series<'_>,
        pass: u32,
        time: Duration,
        fraction: f64,
    ) -> Result<()> {
        let Series { run, cases, account, case_accounts, measured, .. } = series;
        // A light case that overran was probably disturbed, and needs its other passes most of all.
        let is_resting =
            |index: &usize| cases[*index].weight > 1 && case_accounts[*index].allow(pass).is_none();
        let resting: Vec<_> = (0..cases.len()).filter(is_resting).collect();
        if resting.len() == cases.len() {
            return Ok(());
        }
        let rested: f64 = resting.iter().map(|index| f64::from(cases[*index].weight)).sum();
        let time = time.mul_f64(1.0 - rested / weight(cases));
        let setup = run.setup.clone();
        let task = Task::Measure { setup, full: run.full, time, share: account.share, resting };
        let begun = Instant::now();
        let mut case_begun = begun;
        let mut in_cases = Duration::ZERO;
        let deadline = self.at(LAST).min(begun + account.share + self.limit.mul_f64(OVERRUN));
        let mut current = None;
        let ending = self.job(&task, deadline, |display, news| match (news, current) {
            (News::Begun(index), _) if index < cases.len() => {
                display.advance(fraction, &cases[index].to_string());
                current = Some(index);
                case_begun = Instant::now();
            }
            (News::Measured(rows), Some(index)) => {
                measured[index].push(rows);
                current = None;
                let took = case_begun.elapsed();
                case_accounts[index].charge(took, Duration::ZERO);
                in_cases += took;
            }
            _ => {}
        })?;
        account.charge(time, begun.elapsed().saturating_sub(in_cases));
        match (ending, current) {
            (Ending::Failed(why), _) => self.failed.push(series.omission(why)),
            (Ending::Late, Some(index)) => {
                let why = format!("{} did not end in time; raise --seconds", series.cases[index]);
                self.skipped.push(series.omission(why));
            }
            _ => return Ok(()),
        }
        series.is_stopped = true;
        Ok(())
    }
}

impl Series<'_> {
    /// Names the setup, and its missing rows unless that is all of them.
    fn omission(&self, why: String) -> Omission {
        let missing = self.cases.iter().zip(&self.measured).filter(|(_, passes)| passes.is_empty());
        let mut missing: Vec<_> = missing.map(|(case, _)| case.to_string()).collect();
        if missing.len() == self.cases.len() {
            missing.clear();
        }
        Omission::of_rows(&self.run.setup, &missing, why)
    }
}
