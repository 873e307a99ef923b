//! Running a `#[test]` on several ranks.
//!
//! The test launches copies of its own executable that run that test alone. In those, the same call
//! finds a variable set, and joins the job in place of launching one.

use std::cell::Cell;
use std::ffi::OsString;
use std::io::Read;
use std::time::Duration;

use gasline_boot::launch::Launch;

use crate::job::world::{MainResult, World, run};

/// Set in the ranks, to the number of jobs that the test ran before theirs.
const JOB_VARIABLE: &str = "GASLINE_TEST_JOB";

/// What a rank prints when it reaches the body, so that a job which runs no test cannot pass.
const STARTED: &str = "gasline: a rank of the test has started";

/// What it prints when the body has returned, so that one which exits early with 0 cannot pass.
const FINISHED: &str = "gasline: a rank of the test has finished";

thread_local! {
    static JOBS: Cell<u32> = const { Cell::new(0) };
}

/// Inside a `#[test]`, runs `body` on `ranks` ranks, and fails the test if any of them fails, or
/// exits before the body has returned. It needs nothing but `cargo test`. [`Test`] has options.
///
/// Each rank is a process that runs the test function from its start, up to the end of this call.
///
/// ```
/// gasline::test(3, |world| {
///     assert_eq!(world.sum(world.rank())?, 3);
///     Ok(())
/// });
/// ```
#[track_caller]
pub fn test(ranks: u32, body: impl FnOnce(&World) -> MainResult) {
    Test::new(ranks).run(body);
}

/// A [`test`](test()) with options.
///
/// ```
/// let over_udp = gasline::Test::new(2).env("GASLINE_CONDUIT", "udp").env("GASLINE_NO_PSHM", "1");
/// over_udp.fails_with("no luck", |world| match world.rank() {
///     1 => Err("no luck".into()),
///     _ => Ok(()),
/// });
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Test {
    ranks: u32,
    env: Vec<(OsString, OsString)>,
}

/// How a job ended.
struct Outcome {
    status: i32,
    /// How many ranks returned from the body.
    finished: usize,
    output: String,
}

impl Test {
    /// A job of `ranks` ranks, which may take two minutes unless `GASLINE_TIMEOUT` says otherwise.
    pub fn new(ranks: u32) -> Self {
        let test = Self { ranks, env: Vec::new() };
        match std::env::var_os("GASLINE_TIMEOUT") {
            Some(_) => test,
            None => test.timeout(Duration::from_secs(120)),
        }
    }

    /// Sets a variable in every rank, such as `GASLINE_CONDUIT`.
    pub fn env(mut self, name: impl Into<OsString>, value: impl Into<OsString>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Sets the time after which the test fails with a report of what each rank is waiting for.
    pub fn timeout(self, limit: Duration) -> Self {
        self.env("GASLINE_TIMEOUT", limit.as_secs_f64().to_string())
    }

    /// Runs `body` on every rank, and fails the test if any of them fails or exits early.
    #[track_caller]
    pub fn run(&self, body: impl FnOnce(&World) -> MainResult) {
        if let Some(Outcome { status, finished, output }) = self.launch_or_join(body) {
            assert!(status == 0, "{self:?} ended with status {status}:\n{output}");
            assert!(
                finished == self.ranks as usize,
                "{self:?} ended with status 0, but only {finished} of its ranks got to the end of \
                 the body; the others exited early:\n{output}"
            );
            print!("{output}");
        }
    }

    /// Runs `body` on every rank, and fails the test unless the job fails and prints `text`.
    #[track_caller]
    pub fn fails_with(&self, text: &str, body: impl FnOnce(&World) -> MainResult) {
        if let Some(Outcome { status, output, .. }) = self.launch_or_join(body) {
            assert!(
                status != 0 && output.contains(text),
                "{self:?} should fail with {text:?}, but ended with status {status}:\n{output}"
            );
        }
    }

    /// Returns nothing in a rank of one of the test's later jobs.
    #[track_caller]
    fn launch_or_join(&self, body: impl FnOnce(&World) -> MainResult) -> Option<Outcome> {
        let number = JOBS.replace(JOBS.get() + 1).to_string();
        match std::env::var(JOB_VARIABLE) {
            Ok(wanted) if wanted != number => return None,
            Ok(_) => {
                println!("{STARTED}");
                run(|world| body(world).inspect(|()| println!("\n{FINISHED}")));
                std::process::exit(0)
            }
            Err(_) => {}
        }
        let (status, output) = match self.launch(number) {
            Ok(outcome) => outcome,
            Err(error) => panic!("cannot launch the test's ranks: {error}"),
        };
        assert!(
            output.contains(STARTED),
            "no rank reached the test's body; call this on the test's own thread:\n{output}"
        );
        let is_noise =
            |line: &str| ["", "running 1 test", STARTED, FINISHED].contains(&line.trim_end());
        Some(Outcome {
            status,
            finished: output.matches(FINISHED).count(),
            output: output.split_inclusive('\n').filter(|line| !is_noise(line)).collect(),
        })
    }

    fn launch(&self, number: String) -> MainResult<(i32, String)> {
        let mut command = vec![std::env::current_exe()?.into()];
        // The test harness names each test's thread after it. With no harness, there is one test.
        match std::thread::current().name() {
            Some("main") => command.extend(std::env::args_os().skip(1)),
            Some(name) => {
                let only = [name, "--exact", "--include-ignored", "--nocapture", "--quiet"];
                command.extend(only.map(OsString::from));
            }
            None => return Err("call this on the test's own thread".into()),
        }
        // Tests run side by side, and would all bind their ranks to the same cores.
        let mut env = vec![("GASLINE_BIND".into(), "none".into())];
        env.extend(self.env.iter().cloned().chain([(JOB_VARIABLE.into(), number.into())]));
        let flags = nix::sys::memfd::MFdFlags::MFD_CLOEXEC;
        let mut file = std::fs::File::from(nix::sys::memfd::memfd_create("output", flags)?);
        let output = Some([file.try_clone()?.into(), file.try_clone()?.into()]);
        let status =
            Launch { command, ranks: Some(self.ranks), env, output, ..Launch::default() }.run()?;
        let mut bytes = Vec::new();
        std::io::Seek::rewind(&mut file)?;
        file.read_to_end(&mut bytes)?;
        Ok((status, String::from_utf8_lossy(&bytes).into()))
    }
}
