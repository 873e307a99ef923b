//! `amudprun` and `gasnetrun_CONDUIT`, GASNet's launchers, in terms of `gasline run`.

use std::error::Error;
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;

use super::Flags;
use crate::Outcome;

const USAGE: &str = "-n RANKS [-N HOSTS] [-c CPUS] [-E VAR,VAR] [-spawn L|S] [-spawner ssh|mpi|pmi] \
                     [-v] [-t] [--] PROGRAM [ARGUMENTS]";

type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Default)]
struct Request {
    ranks: Option<u32>,
    flags: Flags,
    spawner: Option<String>,
    dry_run: bool,
    help: bool,
    command: Vec<OsString>,
}

fn variable(name: &str) -> Option<String> {
    gasline_env::ENVIRONMENT.get(name, gasline_env::text).ok().flatten()
}

/// Runs as the launcher called `name`.
pub fn main(name: &str) -> Outcome {
    let usage = format!("usage: {name} {USAGE}");
    let mut request =
        parse(std::env::args_os().skip(1)).map_err(|why| format!("{why}\n{usage}"))?;
    if request.help {
        writeln!(std::io::stdout(), "{usage}")?;
        return Ok(0);
    }
    let Some(ranks) = request.ranks.filter(|_| !request.command.is_empty()) else {
        return Err(format!("give the number of ranks and a program\n{usage}").into());
    };

    let conduit = name.strip_prefix("gasnetrun_").unwrap_or("udp");
    let chosen = match conduit {
        "smp" => Some("local".into()),
        "udp" => variable("GASNET_SPAWNFN"),
        _ => variable(&format!("GASNET_{}_SPAWNER", conduit.to_uppercase()))
            .or(variable("GASNET_SPAWNER")),
    };
    let spawner = request.spawner.take().or(chosen).unwrap_or_default().to_lowercase();
    let flags = &mut request.flags;
    match spawner.as_str() {
        "l" | "local" => flags.host_count = None,
        "" | "s" | "ssh" => find_hosts(flags, !spawner.is_empty())?,
        "c" | "mpi" | "pmi" => return delegate(&spawner, ranks, &request),
        _ => {
            return Err(
                format!("the spawner {spawner:?} is not one of L, S, C, ssh, mpi and pmi").into()
            );
        }
    }
    if request.dry_run {
        writeln!(std::io::stdout(), "would start {ranks} ranks of {:?}", request.command)?;
        return Ok(0);
    }
    let mut launch = flags.launch(Some(ranks), request.command)?;
    // Clients' launch scripts ask for a host for each rank, whatever hosts there are.
    let usable = launch.hosts.count().min(ranks);
    if let Some(asked) = launch.host_count.filter(|&asked| asked > usable) {
        writeln!(
            std::io::stderr(),
            "gasline: warning: -N {asked} is reduced to {usable}; GASNET_SSH_SERVERS lists the hosts"
        )?;
        launch.host_count = Some(usable);
    }
    Ok(launch.run()?)
}

fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Request> {
    let mut request = Request::default();
    while let Some(word) = words.next() {
        let Some(option) = word.to_str().filter(|word| word.starts_with('-')) else {
            request.command.push(word);
            break;
        };
        // A value may be joined to its option, as in -n4 and -spawner=ssh.
        let split = option.find(|c: char| c == '=' || c.is_ascii_digit()).unwrap_or(option.len());
        let (option, joined) = option.split_at(split);
        let mut value = || match joined.trim_start_matches('=') {
            "" => words
                .next()
                .map(|word| word.to_string_lossy().into_owned())
                .ok_or(format!("{option} needs a value")),
            joined => Ok(joined.into()),
        };
        let count = |text: String| {
            text.parse::<u32>().map_err(|_| format!("{option} needs a number, not {text:?}"))
        };
        match option.trim_start_matches('-') {
            "" => break,
            "n" | "np" => request.ranks = Some(count(value()?)?),
            "N" => request.flags.host_count = Some(count(value()?)?),
            // Clients give 0 CPUs a rank to ask that ranks be left unbound.
            "c" => request.flags.bind = (count(value()?)? == 0).then(|| "none".into()),
            "E" => request.flags.export.extend(value()?.split(',').map(OsString::from)),
            "spawn" | "spawner" => request.spawner = Some(value()?),
            "v" => request.flags.verbose = true,
            "t" => request.dry_run = true,
            "h" | "help" => request.help = true,
            // There are no temporary files to keep.
            "k" => {}
            _ => return Err(format!("unknown option {option}").into()),
        }
    }
    request.command.extend(words);
    Ok(request)
}

/// Takes hosts and the remote shell from GASNet's variables. With none, the job runs here.
fn find_hosts(flags: &mut Flags, required: bool) -> Result<()> {
    let file = |names: &[&str]| names.iter().find_map(|name| variable(name)).map(Into::into);
    flags.hostfile = file(&["GASNET_SSH_NODEFILE", "GASNET_NODEFILE"]);
    if flags.hostfile.is_none() {
        flags.hosts = variable("GASNET_SSH_SERVERS").or(variable("SSH_SERVERS"));
        flags.hostfile = file(&["PBS_NODEFILE", "LSB_DJOB_HOSTFILE"]);
    }
    if required && flags.hosts.is_none() && flags.hostfile.is_none() {
        return Err(
            "the ssh spawner needs hosts in GASNET_SSH_SERVERS or GASNET_SSH_NODEFILE".into()
        );
    }
    let (shell, options) = (variable("GASNET_SSH_CMD"), variable("GASNET_SSH_OPTIONS"));
    if shell.is_some() || options.is_some() {
        flags.rsh =
            Some(format!("{} {}", shell.as_deref().unwrap_or("ssh"), options.unwrap_or_default()));
    }
    Ok(())
}

/// Hands the job to another launcher, whose PMI or PMIx the ranks will find.
fn delegate(spawner: &str, ranks: u32, request: &Request) -> Outcome {
    let template = match spawner {
        "mpi" => variable("MPIRUN_CMD").unwrap_or("mpirun -np %N %C".into()),
        "pmi" => variable("PMIRUN_CMD").unwrap_or("srun --mpi=pmi2 -n %N %C".into()),
        _ => variable("GASNET_CSPAWN_CMD").ok_or("the spawner C needs GASNET_CSPAWN_CMD")?,
    };
    let hosts = request.flags.host_count.unwrap_or(ranks).to_string();
    let script = template
        .replace("%N", &ranks.to_string())
        .replace("%M", &hosts)
        .replace("%D", r#""$PWD""#)
        .replace("%C", r#""$0" "$@""#)
        .replace("%P", r#""$0""#)
        .replace("%A", r#""$@""#);
    if request.dry_run {
        writeln!(std::io::stdout(), "would run {script} with {:?}", request.command)?;
        return Ok(0);
    }
    Err(std::process::Command::new("/bin/sh")
        .arg("-c")
        .arg(script)
        .args(&request.command)
        .exec()
        .into())
}
