//! Jobs typed at an interactive shell, on a pseudo-terminal.

use std::io::{Read, Write};

use gasline_tests::{Running, Scratch};
use nix::fcntl::OFlag;
use nix::pty::{PtyMaster, grantpt, posix_openpt, ptsname_r, unlockpt};

use crate::{LOCAL_RSH, shell};

/// Runs on two hosts, neither of whose ranks the terminal can signal.
const REMOTELY: &str = r#"$gasline run --hosts a,b --rsh "$rsh""#;

struct Terminal {
    master: PtyMaster,
    shell: Running,
    /// What has been shown and not yet expected.
    screen: String,
    scratch: Scratch,
}

impl Terminal {
    fn new() -> Self {
        let flags = OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let (master, scratch) = (posix_openpt(flags).unwrap(), Scratch::default());
        grantpt(&master).and(unlockpt(&master)).unwrap();
        let start = "exec <>$tty >&0 2>&0; stty -echo; exec setsid -wc bash --norc --noediting -i";
        let job = shell(start).env("tty", ptsname_r(&master).unwrap()).env("rsh", LOCAL_RSH);
        let shell = job.env("HISTFILE", "").directory(scratch.path()).start();
        let mut terminal = Self { master, shell, screen: String::new(), scratch };
        terminal.press("echo $((6 * 7))\n").expect("42");
        terminal
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    fn expect(&mut self, text: &str) -> &mut Self {
        let Self { master, shell, screen, .. } = self;
        shell.wait_until(|_| {
            let mut bytes = [0; 4096];
            let count = master.read(&mut bytes).unwrap_or(0);
            let new = String::from_utf8_lossy(&bytes[..count]);
            // The test's output is shown if it fails.
            print!("{new}");
            screen.push_str(&new);
            screen.contains(text)
        });
        screen.drain(..screen.find(text).unwrap() + text.len());
        self
    }

    /// Waits until both ranks are stopped, or until neither is.
    #[track_caller]
    fn expect_stopped(&mut self, stopped: bool) {
        self.shell.wait_until(|shell| {
            (0..2).all(|rank| shell.rank_pid(rank).map(Running::is_stopped) == Some(stopped))
        });
    }

    #[track_caller]
    fn end(mut self, status: i32) {
        self.press("exit\n");
        self.shell.wait().exited(status);
    }
}

#[test]
fn a_prompt_appears_before_its_answer() {
    for launcher in ["$gasline run -n 2", REMOTELY] {
        for pipe in ["", "| cat"] {
            let mut terminal = Terminal::new();
            terminal.press(&format!("{launcher} $ranks ask {pipe}; echo over\n"));
            terminal.expect("Continue? ").press("y\n").expect("heard y").expect("over");
            terminal.end(0);
        }
    }
}

#[test]
fn any_ranks_progress_bar_appears_while_the_output_is_redirected() {
    let mut terminal = Terminal::new();
    let bar = r#"printf piece$GASLINE_RANK; test $GASLINE_RANK = 1 && printf "\r50%%" >&2
        until test -e done; do sleep 0.02; done; echo " of a line""#;
    terminal.press(&format!("{REMOTELY} sh -c '{bar}' >log; echo over\n")).expect("\r50%");
    terminal.scratch.file("done", "");
    terminal.expect("over").press("sort log\n").expect("piece0 of a line\r\npiece1 of a line\r\n");
    terminal.end(0);
}

#[test]
fn the_keys_suspend_resume_and_interrupt_every_host() {
    for launcher in ["$gasline run -n 2", REMOTELY] {
        let mut terminal = Terminal::new();
        terminal
            .press(&format!("{launcher} --grace 1000 $ranks catch 2\n"))
            .expect("up")
            .expect("up");
        terminal.press("\x1a").expect("Stopped").expect_stopped(true);
        terminal.press("fg\n").expect_stopped(false);
        terminal.press("\x03").expect("caught SIGINT").expect("caught SIGINT");
        terminal.scratch.file("save", "");
        terminal.expect("saved");
        assert!(!terminal.screen.contains("caught"));
        terminal.expect("saved").expect("received SIGINT");
        terminal.end(130);
    }
}
