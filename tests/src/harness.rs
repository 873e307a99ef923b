//! Runs a job with a time limit, collects its output, and checks that it leaves nothing running.

use std::ffi::{OsStr, OsString};
use std::io::{Read, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Every process of a job inherits this variable, by which it can be found.
const TAG: &str = "GASLINE_TEST_JOB";

/// How the variables start that would change a job: ours, GASNet's and those of batch systems.
const SETTINGS: &[&str] = &["GASLINE_", "GASNET_", "SLURM_", "PBS_", "LSB_", "PE_HOSTFILE", "OAR_"];

/// How long a job's processes may outlive the one that the test started.
const CLEAN_UP: Duration = Duration::from_secs(10);

/// The path of one of this package's programs.
pub fn program(name: &str) -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    let found = test.ancestors().skip(1).map(|folder| folder.join(name)).find(|p| p.is_file());
    found.unwrap_or_else(|| panic!("no program {name} was built beside {}", test.display()))
}

/// The path of the `gasline` command.
pub fn launcher() -> PathBuf {
    program("test-gasline")
}

/// How long seeded tests should go on for, if `GASLINE_SOAK_SECONDS` asks for a long run.
pub fn soak_time() -> Option<Duration> {
    let seconds = std::env::var("GASLINE_SOAK_SECONDS").ok()?;
    Some(Duration::from_secs(seconds.parse().expect("GASLINE_SOAK_SECONDS is a whole number")))
}

fn unique_name() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

fn owned(words: impl IntoIterator<Item: AsRef<OsStr>>) -> impl Iterator<Item = OsString> {
    words.into_iter().map(|word| word.as_ref().to_owned())
}

/// A job to be run.
#[derive(Debug, Clone)]
#[must_use]
pub struct Job {
    launcher: Vec<OsString>,
    command: Vec<OsString>,
    env: Vec<(OsString, OsString)>,
    directory: Option<PathBuf>,
    input: Vec<u8>,
    limit: Duration,
}

impl Job {
    /// `gasline run -n RANKS PROGRAM`.
    pub fn new(ranks: u32, program: impl AsRef<OsStr>) -> Self {
        Self::bare(program).under([launcher()]).flags(["run", "-n", &ranks.to_string()])
    }

    /// A program with no launcher.
    pub fn bare(program: impl AsRef<OsStr>) -> Self {
        Self {
            launcher: Vec::new(),
            command: owned([program]).collect(),
            env: Vec::new(),
            directory: None,
            input: Vec::new(),
            limit: Duration::from_secs(120),
        }
    }

    /// Puts a command, such as `unshare -n` or another launcher, in front of everything so far.
    pub fn under(mut self, wrapper: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.launcher.splice(..0, owned(wrapper));
        self
    }

    /// Puts GASNet's launcher `name`, such as `amudprun`, and its flags in front.
    pub fn under_gasnet(self, name: &str, flags: &str) -> Self {
        let called = ["bash", "-c", r#"exec -a "$0" "$@""#, name];
        self.under(flags.split(' ')).under([launcher()]).under(called)
    }

    /// Runs everything so far with a network that has only loopback. Open MPI's files are kept
    /// apart too, since launchers that start at once race to make their common directory.
    pub fn offline(self) -> Self {
        let script = r#"ip link set lo up && mount -t tmpfs none /dev/shm && exec "$@""#;
        self.under(["unshare", "-nm", "sh", "-c", script, "sh"]).env("TMPDIR", "/dev/shm")
    }

    /// Adds flags for the launcher.
    pub fn flags(mut self, flags: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.launcher.extend(owned(flags));
        self
    }

    /// Adds an argument for the program.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments for the program.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        self.command.extend(owned(arguments));
        self
    }

    /// Sets a variable. The job sees none of the test's own settings, nor its allocation.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// Sets the working directory.
    pub fn directory(self, directory: impl Into<PathBuf>) -> Self {
        Self { directory: Some(directory.into()), ..self }
    }

    /// Sets the standard input, which is otherwise empty.
    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Sets the time after which the test fails; two minutes by default.
    pub fn limit(self, limit: Duration) -> Self {
        Self { limit, ..self }
    }

    /// Runs the job to its end. See [`Running::wait`].
    #[track_caller]
    pub fn run(self) -> Ended {
        self.start().wait()
    }

    /// Starts the job.
    #[track_caller]
    pub fn start(self) -> Running {
        let words = [self.launcher, self.command].concat();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).process_group(0);
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            let kept = text.starts_with("GASLINE_TEST_")
                || text == "GASLINE_SOAK_SECONDS"
                || text == "GASLINE_LOG";
            if SETTINGS.iter().any(|prefix| text.starts_with(prefix)) && !kept {
                command.env_remove(name);
            }
        }
        let tag = unique_name();
        command.envs(self.env.iter().cloned()).env(TAG, &tag);
        if let Some(directory) = self.directory {
            command.current_dir(directory);
        }
        let (stdin, mut feeder) = std::io::pipe().expect("a pipe");
        // MPICH's launcher fails if its input ends just as its ranks do.
        if self.input.is_empty() {
            drop(feeder);
        } else {
            thread::spawn(move || feeder.write_all(&self.input));
        }
        command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
        let description = format!("{words:?} with {:?}", self.env);
        let mut child =
            command.spawn().unwrap_or_else(|why| panic!("cannot start {description}: {why}"));
        Running {
            stdout: Capture::new(child.stdout.take().expect("a pipe")),
            stderr: Capture::new(child.stderr.take().expect("a pipe")),
            child,
            description,
            tag: format!("{TAG}={tag}"),
            started: Instant::now(),
            limit: self.limit,
        }
    }
}

struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: JoinHandle<()>,
}

impl Capture {
    fn new(mut pipe: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(count @ 1..) = pipe.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self { bytes, reader }
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into()
    }
}

/// A job under way. Dropping it kills whatever is left.
pub struct Running {
    child: Child,
    stdout: Capture,
    stderr: Capture,
    description: String,
    tag: String,
    started: Instant,
    limit: Duration,
}

impl Running {
    /// The process that the test started, which leads a process group.
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The standard output so far.
    pub fn stdout(&self) -> String {
        self.stdout.text()
    }

    /// The standard error so far.
    pub fn stderr(&self) -> String {
        self.stderr.text()
    }

    /// Every living process of the job.
    pub fn processes(&self) -> Vec<Pid> {
        self.processes_with(&[&self.tag])
    }

    /// The process that `gasline run` started as `rank`, if it is running.
    pub fn rank_pid(&self, rank: u32) -> Option<Pid> {
        self.processes_with(&[&self.tag, &format!("GASLINE_RANK={rank}")]).into_iter().min()
    }

    /// Whether a process has been stopped, as by Ctrl-Z.
    pub fn is_stopped(pid: Pid) -> bool {
        std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "))
    }

    fn processes_with(&self, variables: &[&str]) -> Vec<Pid> {
        let entries = std::fs::read_dir("/proc").expect("/proc").flatten();
        let found = entries.filter_map(|entry| {
            let pid = entry.file_name().to_str()?.parse().ok()?;
            let env = std::fs::read(entry.path().join("environ")).ok()?;
            let has = |wanted: &&str| env.split(|&byte| byte == 0).any(|v| v == wanted.as_bytes());
            variables.iter().all(has).then_some(Pid::from_raw(pid))
        });
        found.collect()
    }

    /// Waits until `condition` holds, and fails the test if the time limit passes first.
    #[track_caller]
    pub fn wait_until(&mut self, mut condition: impl FnMut(&mut Self) -> bool) {
        let limit = self.limit.saturating_sub(self.started.elapsed());
        if !self.holds_within(limit, &mut condition) {
            // The launcher answers this with what each rank is waiting for.
            if matches!(self.child.try_wait(), Ok(None)) {
                let _ = kill(self.pid(), Signal::SIGUSR1);
                thread::sleep(Duration::from_secs(2));
            }
            self.fail(&format!("ran past its limit of {:?}", self.limit));
        }
    }

    /// Waits until `text` has appeared `count` times on standard output.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str, count: usize) {
        let seen = |job: &Self| job.stdout().matches(text).count() >= count;
        self.wait_until(|job| job.stdout.reader.is_finished() || seen(job));
        if !seen(self) {
            self.fail(&format!("ended before printing {text:?} {count} times"));
        }
    }

    fn holds_within(
        &mut self,
        limit: Duration,
        mut condition: impl FnMut(&mut Self) -> bool,
    ) -> bool {
        let started = Instant::now();
        while !condition(self) {
            if started.elapsed() > limit {
                // On a loaded machine, that one look may have taken all the time.
                return condition(self);
            }
            thread::sleep(
                (started.elapsed() / 20).clamp(Duration::from_millis(1), Duration::from_millis(50)),
            );
        }
        true
    }

    /// Waits for the job's end. Fails the test if it runs past its limit or leaves a process.
    #[track_caller]
    pub fn wait(mut self) -> Ended {
        self.wait_until(|job| job.child.try_wait().expect("waitpid").is_some());
        let elapsed = self.started.elapsed();
        let closed =
            |job: &Self| job.stdout.reader.is_finished() && job.stderr.reader.is_finished();
        if !self.holds_within(CLEAN_UP, |job| closed(job) && job.processes().is_empty()) {
            self.fail(&format!("left processes behind: {:?}", self.processes()));
        }
        let status = self.child.wait().expect("waitpid");
        Ended {
            status: status.code().or(status.signal().map(|signal| -signal)).expect("a status"),
            stdout: self.stdout(),
            stderr: self.stderr(),
            elapsed,
            description: self.description.clone(),
        }
    }

    #[track_caller]
    fn fail(&self, why: &str) -> ! {
        panic!("{}", complaint(&self.description, why, &self.stdout(), &self.stderr()))
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if thread::panicking() || matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
            let _ = self.child.wait();
            for pid in self.processes() {
                let _ = kill(pid, Signal::SIGKILL);
            }
        }
    }
}

fn complaint(description: &str, why: &str, stdout: &str, stderr: &str) -> String {
    let tail =
        |text: &str| text[text.ceil_char_boundary(text.len().saturating_sub(6000))..].to_owned();
    format!(
        "the job {why}\n{description}\n--- stdout\n{}--- stderr\n{}",
        tail(stdout),
        tail(stderr)
    )
}

/// How a job ended. Its checks fail the test with the command and its output.
#[derive(Debug, Clone)]
pub struct Ended {
    /// The exit status, or minus the signal that killed the process that the test started.
    pub status: i32,
    /// The standard output.
    pub stdout: String,
    /// The standard error.
    pub stderr: String,
    /// The time from the start to the exit.
    pub elapsed: Duration,
    description: String,
}

impl Ended {
    /// Checks `condition`. `otherwise` completes the sentence "the job ...".
    #[track_caller]
    pub fn check(&self, condition: bool, otherwise: &str) -> &Self {
        assert!(
            condition,
            "{}",
            complaint(&self.description, otherwise, &self.stdout, &self.stderr)
        );
        self
    }

    /// Checks that the status was 0.
    #[track_caller]
    pub fn succeeded(&self) -> &Self {
        self.exited(0)
    }

    /// Checks the status.
    #[track_caller]
    pub fn exited(&self, status: i32) -> &Self {
        self.check(self.status == status, &format!("ended with {}, not {status}", self.status))
    }

    /// Checks that `text` is on standard output exactly `count` times.
    #[track_caller]
    pub fn printed(&self, text: &str, count: usize) -> &Self {
        let found = self.stdout.matches(text).count();
        self.check(found == count, &format!("printed {text:?} {found} times, not {count}"))
    }

    /// Checks that exactly one line of standard error holds all of `parts`.
    #[track_caller]
    pub fn said(&self, parts: &[&str]) -> &Self {
        let found =
            self.stderr.lines().filter(|l| parts.iter().all(|part| l.contains(part))).count();
        self.check(found == 1, &format!("said {parts:?} on {found} lines, not on one"))
    }

    /// Checks that standard error is one line, which holds all of `parts`.
    #[track_caller]
    pub fn said_only(&self, parts: &[&str]) -> &Self {
        self.said(parts).check(self.stderr.lines().count() == 1, "said more than one line")
    }
}

/// A temporary directory, removed when dropped.
pub struct Scratch(PathBuf);

impl Default for Scratch {
    fn default() -> Self {
        let path = std::env::temp_dir().join(format!("gasline-test-{}", unique_name()));
        std::fs::create_dir_all(&path).expect("a temporary directory");
        Self(path)
    }
}

impl Scratch {
    /// The directory.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Writes a file in it.
    pub fn file(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.join(name);
        std::fs::write(&path, contents).expect("a temporary file");
        path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}
