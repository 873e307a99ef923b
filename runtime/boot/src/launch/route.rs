//! How the launcher reaches each host, and what it must send there.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::rc::Rc;

use gasline_env::{ENVIRONMENT, own_variable};
use nix::sys::signal::{self, SigHandler};

use super::protocol::{KEPT_FROM_SHELLS, Place, Plan, heartbeats};
use super::{AGENT_ARGUMENT, Launch, Options, slurm};
use crate::{Result, error, local_host_name};

/// Variables that describe one host or one login, and so are not sent to other hosts.
const HOST_VARIABLES: &[&str] = &[
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "SLINGSHOT_DEVICES",
    "SLINGSHOT_SVC_IDS",
    "SLINGSHOT_TCS",
    "SLINGSHOT_VNIS",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_ID",
];

/// The way to one host, or to all the hosts of a Slurm step.
pub struct Route {
    pub plan: Rc<Plan>,
    pub places: Vec<Place>,
    /// What starts the agents; `None` to fork one here.
    pub command: Option<Command>,
}

/// Where ranks on other hosts start, if a GASNet launcher has put it among the job's variables.
pub const DIRECTORY_VARIABLE: &str = "GASNET_SSH_REMOTE_PATH";

/// Holds an agent's [`Share`], as `FIRST:TOTAL`.
const SHARE_VARIABLE: &str = "_GASLINE_SHARE";

/// An agent's part of its host. A host whose ranks are not consecutive has an agent for each run of
/// them, and together these must number and bind its ranks as one would.
#[derive(Clone, Copy, Default)]
pub struct Share {
    /// How many of the host's ranks come before this agent's.
    pub first: u32,
    /// How many the host has.
    pub total: u32,
}

impl Share {
    /// That of the agent which has been given `plan` and `place`.
    pub fn of(plan: &Plan, place: &Place) -> Self {
        let part = || {
            let (_, value) = plan.env.iter().find(|(name, _)| name == SHARE_VARIABLE)?;
            let (first, total) = value.to_str()?.split_once(':')?;
            Some(Self { first: first.parse().ok()?, total: total.parse().ok()? })
        };
        part().unwrap_or(Self { first: 0, total: place.rank_count })
    }
}

/// Tells each agent that has only a part of its host which part that is.
fn share_hosts(mut routes: Vec<Route>) -> Vec<Route> {
    let mut hosts = HashMap::<String, Share>::new();
    for place in routes.iter().flat_map(|route| &route.places) {
        hosts.entry(place.host.clone()).or_default().total += place.rank_count;
    }
    for Route { plan, places, .. } in &mut routes {
        let place = &places[0];
        let share = hosts.entry(place.host.clone()).or_default();
        if place.rank_count < share.total {
            let value = format!("{}:{}", share.first, share.total);
            Rc::make_mut(plan).env.push((SHARE_VARIABLE.into(), value.into()));
        }
        share.first += place.rank_count;
    }
    routes
}

/// The routes to `places`. `local` is the plan for this host.
pub fn routes(
    launch: &Launch,
    options: &Options,
    mut local: Plan,
    places: Vec<Place>,
) -> Result<Vec<Route>> {
    let chosen_shell = options.rsh.as_deref();
    let may_use_srun = !launch.hosts.is_empty() && chosen_shell.is_none();
    let step = may_use_srun.then(|| slurm::node_flags(&ENVIRONMENT, &places)).flatten();
    let step = step.filter(|_| is_on_path("srun"));
    let own_name = local_host_name();
    // A remote shell that the user chose is always used.
    let is_here = |place: &Place| {
        launch.hosts.is_empty()
            || chosen_shell.is_none() && launch.hosts.is_own(&place.host, &own_name)
    };
    // A rank that runs a launcher has its own agent's share in its environment.
    local.env.retain(|(name, _)| name != SHARE_VARIABLE);
    let directory = launch.env.iter().find(|(name, _)| name == DIRECTORY_VARIABLE);
    local.directory = directory.map(|(_, path)| path.clone());
    let local = Rc::new(local);
    let here = |place| Route { plan: local.clone(), places: vec![place], command: None };
    if step.is_none() && places.iter().all(is_here) {
        return Ok(share_hosts(places.into_iter().map(here).collect()));
    }

    let unknown = |cause| error!("cannot tell this program's path and directory: {cause}");
    let script = launch.agent_script.clone().map_or_else(agent_script, Ok).map_err(unknown)?;
    let current = std::env::current_dir().map_err(unknown)?;
    let mut remote = Plan {
        directory: Some(local.directory.clone().unwrap_or(current.into())),
        missed_heartbeats: heartbeats(options.host_timeout),
        ..Plan::clone(&local)
    };
    if let Some(node_flags) = step {
        // srun carries the environment, and corrects what differs by node, such as its GPUs.
        remote.env = launch.env.clone();
        remote.fallback_env = slurm::hidden_variables().collect();
        remote.is_step = true;
        let name = Path::new(&launch.command[0]).file_name().unwrap_or("gasline".as_ref());
        let command = Some(slurm::command(&node_flags, name, &script));
        return Ok(vec![Route { plan: remote.into(), places, command }]);
    }
    remote.env.retain(|(name, _)| {
        !HOST_VARIABLES.iter().any(|own| name == own)
            || launch.env.iter().any(|(asked, _)| asked == name)
    });
    // OAR lets users into their nodes only through its own shell.
    let in_oar = own_variable("OAR_JOB_ID").is_some() && is_on_path("oarsh");
    let shell = chosen_shell.unwrap_or(if in_oar { "oarsh" } else { "ssh" });
    let remote = Rc::new(remote);
    let route = |place: Place| {
        if is_here(&place) {
            return here(place);
        }
        let command = Some(shell_command(shell, &place.host, &script));
        Route { plan: remote.clone(), places: vec![place], command }
    };
    Ok(share_hosts(places.into_iter().map(route).collect()))
}

fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).is_file())
}

/// `shell HOST 'command'`, where the command runs `script`.
fn shell_command(shell: &str, host: &str, script: &OsStr) -> Command {
    let mut command = if Path::new(shell).is_file() && shell.contains('/') {
        Command::new(shell)
    } else {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &format!("exec {shell} \"$@\""), "sh"]);
        command
    };
    // The user's login shell may be of any kind.
    let mut line = OsString::from("exec /bin/sh -c ");
    line.push(shell_word(script));
    command.arg(host).arg(line);
    // SAFETY: the closure makes only system calls, and installs no handler.
    unsafe {
        command.pre_exec(|| {
            for kept in KEPT_FROM_SHELLS {
                signal::signal(kept, SigHandler::SigIgn)?;
            }
            Ok(())
        });
    }
    command
}

/// Runs this very program if the host has it at the same path, and otherwise the one on its PATH.
fn agent_script() -> io::Result<OsString> {
    let mut script = OsString::from("g=");
    script.push(shell_word(std::env::current_exe()?));
    script.push(format!(r#"; test -x "$g" || g=gasline; exec "$g" {AGENT_ARGUMENT}"#));
    Ok(script)
}

/// Quotes `text` for a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> OsString {
    let parts: Vec<_> = text.as_ref().as_bytes().split(|&byte| byte == b'\'').collect();
    OsString::from_vec([b"'", &parts.join(&br"'\''"[..])[..], b"'"].concat())
}
