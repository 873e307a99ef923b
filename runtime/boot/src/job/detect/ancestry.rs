//! Which process set a variable. A launcher's own environment lacks what it gives to its ranks, so
//! of nested launchers the innermost is the one whose variables the fewest ancestors have.

use std::os::unix::ffi::OsStrExt;

/// The names in `/proc` of this process and its ancestors, nearest first.
pub fn lineage() -> impl Iterator<Item = String> {
    let parent = |process: &String| {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        Some(status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().into())
    };
    std::iter::successors(Some("self".into()), parent)
}

/// The environments with which this process and its ancestors began, nearest first. The list ends
/// at one that may not be read, such as a batch system's daemon's.
pub struct Ancestry(Vec<Vec<u8>>);

impl Ancestry {
    pub fn read() -> Self {
        Self(lineage().map_while(|id| std::fs::read(format!("/proc/{id}/environ")).ok()).collect())
    }

    /// How many processes in a row, from this one up, began with `variables` as they are now.
    /// It is 0 for variables that this process has set itself.
    pub fn depth(&self, variables: &[&str]) -> usize {
        let agrees = |environment: &[u8], name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let then = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            then == std::env::var_os(name).as_deref().map(OsStrExt::as_bytes)
        };
        self.0.iter().take_while(|it| variables.iter().all(|name| agrees(it, name))).count()
    }
}
