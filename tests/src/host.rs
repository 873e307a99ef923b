//! A host made of namespaces, which vanishes with the test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::Job;

/// A shell that lasts until its input closes, as it does when the test ends in any way.
pub(crate) struct Holder(Child);

impl Holder {
    /// Runs `script` under `wrapper`, and returns when the script has been run.
    pub(crate) fn new(wrapper: &[&str], script: &str) -> Self {
        let mut holder = Command::new(wrapper[0])
            .args(&wrapper[1..])
            .args(["bash", "-ec", &format!("{script}\necho up; read")])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap_or_else(|why| panic!("cannot run {}: {why}", wrapper[0]));
        let mut line = String::new();
        BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "up\n", "these tests need root and tests/install-packages: {script}");
        Self(holder)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        // Waiting closes the holder's input.
        let _ = self.0.wait();
    }
}

/// Network, host-name and mount namespaces. At first its only interface is loopback.
pub struct Host(Holder);

impl Host {
    /// Makes a host called `name`.
    pub fn new(name: &str) -> Self {
        let script = format!("hostname {name}; ip link set lo up");
        Self(Holder::new(&["unshare", "--net", "--uts", "--mount"], &script))
    }

    /// A process of this host, by which `ip link ... netns` can name it.
    pub fn id(&self) -> u32 {
        self.0.0.id()
    }

    /// The words that run a command on this host, in its root directory.
    pub fn entry(&self) -> [String; 6] {
        ["nsenter", "--target", &self.id().to_string(), "--net", "--uts", "--mount"]
            .map(String::from)
    }

    /// Runs a shell script here, and returns its output.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let ended = Job::bare("bash").args(["-ec", script]).under(self.entry()).run();
        ended.succeeded().stdout.clone()
    }
}
