//! How each library starts a job on this host alone.

use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use super::library::{Library, PROGRAM};
use crate::bench::Result;
use crate::bench::results::{Host, Setup};

/// GASNet starts ranks for ofi and ibv by ssh. This takes its place, and runs the command here.
const LOCAL_SHELL: &str = "#!/bin/sh\nfor last; do :; done\nexec /bin/sh -c -- \"$last\"\n";

/// What the two jobs of a comparison have in common.
pub struct Conditions<'a> {
    pub host: &'a Host,
    pub setup: &'a Setup,
    /// The most ranks that share memory, if the user said.
    pub pshm_size: Option<u32>,
    /// The variables that the user's flags stand for.
    pub variables: Vec<(OsString, OsString)>,
}

impl Conditions<'_> {
    /// The command that runs the sweep in `folder`. It names files relative to that folder, since
    /// GASNet's launchers pass some of their words through a shell.
    pub fn command(&self, library: &Library, folder: &Path) -> Result<Command> {
        let program = format!("./{PROGRAM}");
        let mut command = if library.is_gasline {
            self.gasline(library, &program)
        } else {
            let shell = folder.join("local-shell");
            std::fs::write(&shell, LOCAL_SHELL)?;
            std::fs::set_permissions(shell, PermissionsExt::from_mode(0o700))?;
            self.gasnet(library, &program)
        };
        command.current_dir(folder);
        Ok(command)
    }

    fn base(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        if self.setup.conduit == "ofi" {
            command.envs(self.provider().map(|provider| ("FI_PROVIDER", provider)));
            command
                .envs(["TCP", "NET", "UDP", "SOCKETS"].map(|it| (format!("FI_{it}_IFACE"), "lo")));
        }
        command.envs(self.variables.iter().cloned());
        command
    }

    /// The libfabric provider that Gasline chose, so that the peer does not choose another.
    fn provider(&self) -> Option<&str> {
        let ofi = self.host.conduits.iter().find(|conduit| conduit.name == "ofi")?;
        ofi.detail.split_once("providers: ")?.1.split([',', '\n']).next()
    }

    fn gasline(&self, library: &Library, program: &str) -> Command {
        let mut command = self.base(library.prefix.join("bin/gasline"));
        let Setup { conduit, progress, pshm } = self.setup;
        command.args(["run", "--hosts", "localhost", "-n", &self.host.ranks.to_string()]);
        command.args(["--conduit", conduit, "--progress", progress]);
        command.args((!pshm).then_some("--no-pshm")).arg(program);
        command
    }

    fn gasnet(&self, library: &Library, program: &str) -> Command {
        let ranks = self.host.ranks.to_string();
        let conduit = self.setup.conduit.as_str();
        let mut command = match conduit {
            "smp" => self.base(program),
            "udp" => self.base(library.prefix.join("bin/amudprun")),
            _ => self.base(library.prefix.join(format!("bin/gasnetrun_{conduit}"))),
        };
        if conduit == "smp" {
            command.env("GASNET_PSHM_NODES", &ranks).env("GASNET_SMP_SPAWNER", "fork");
        } else {
            command.args(["-np", &ranks, program]);
            command.env(format!("GASNET_{}_SPAWNER", conduit.to_uppercase()), "ssh");
        }
        let sharing = if self.setup.pshm { self.pshm_size.unwrap_or(0) } else { 1 };
        command.env("GASNET_SUPERNODE_MAXSIZE", sharing.to_string());
        command.env_remove("GASNET_SSH_NODEFILE").envs([
            ("GASNET_SPAWNFN", "L"),
            ("GASNET_MASTERIP", "127.0.0.1"),
            ("GASNET_WORKERIP", "127.0.0.0"),
            ("GASNET_SSH_SERVERS", "localhost"),
            ("GASNET_SSH_CMD", "./local-shell"),
            // Enough for the sweep. By default GASNet probes for most of the host's memory.
            ("GASNET_MAX_SEGSIZE", "256M"),
        ]);
        command
    }
}
