//! Cleaning up after this process however it ends, even by SIGKILL.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::bench::Result;

/// A shell that does its chore when its input ends: when this is dropped, or this process dies. It
/// leads a process group, so Ctrl-C does not reach it.
struct Janitor(Child);

impl Janitor {
    /// `argument` is the chore's `$1`.
    fn hire(chore: &str, argument: &OsStr) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("read -r line; {chore}"), "sh"]).arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Ok(Self(shell.spawn().map_err(|cause| format!("cannot run /bin/sh: {cause}"))?))
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.0.wait();
    }
}

/// A private folder that is removed at the end.
pub struct Workspace {
    path: PathBuf,
    _janitor: Janitor,
}

impl Workspace {
    pub fn new() -> Result<Self> {
        let parent = std::path::absolute(std::env::temp_dir())?;
        let path = nix::unistd::mkdtemp(&parent.join("gasline-bench-XXXXXX")).map_err(|cause| {
            format!("cannot make a folder in {}: {cause}; set TMPDIR", parent.display())
        })?;
        // A compiler that is being killed may still add a file.
        let chore = r#"rm -rf -- "$1" || { sleep 1; rm -rf -- "$1"; }"#;
        Ok(Self { _janitor: Janitor::hire(chore, path.as_os_str())?, path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// A child whose whole process group is killed at the end.
pub struct Group {
    pub child: Child,
    janitor: Option<Janitor>,
}

impl Group {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let janitor = Janitor::hire("kill -KILL 0", OsStr::new(""))?;
        let child = command.stdin(Stdio::null()).process_group(janitor.0.id() as i32).spawn()?;
        Ok(Self { child, janitor: Some(janitor) })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.janitor = None;
        // The child may have moved to a group of its own.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
