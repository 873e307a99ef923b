//! Progress on standard error: a bar on a terminal, and otherwise a line for each job.

use std::io::{IsTerminal, Write, stderr};

const BAR: usize = 20;

/// The line is erased when this is dropped.
pub struct Display {
    is_live: bool,
    job: String,
}

impl Default for Display {
    fn default() -> Self {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        Self { is_live: stderr().is_terminal() && !is_dumb, job: String::new() }
    }
}

impl Display {
    /// Like [`Self::begin`], for a job that has had its line.
    pub fn resume(&mut self, job: &str) {
        self.job = format!("{job}: ");
    }

    pub fn begin(&mut self, job: &str) {
        self.resume(job);
        if !self.is_live {
            self.say(job);
        }
    }

    pub fn advance(&self, fraction: f64, case: &str) {
        let bar = "#".repeat((fraction * BAR as f64).round() as usize);
        // Wrapping is off meanwhile, so that the line can be erased in a narrow window.
        self.draw(&format!("\x1b[?7l{bar:.<BAR$} {}{case}\x1b[?7h", self.job));
    }

    /// Prints a line that stays.
    pub fn say(&self, line: &str) {
        self.draw("");
        let _ = stderr().write_all(format!("{}\n", super::printable(line)).as_bytes());
    }

    fn draw(&self, line: &str) {
        if self.is_live {
            let _ = stderr().write_all(format!("\r\x1b[K{line}").as_bytes());
        }
    }
}

impl Drop for Display {
    fn drop(&mut self) {
        self.draw("");
    }
}
