//! `amudprun` and `gasnetrun_CONDUIT`, GASNet's launchers, in terms of `gasline run`.

use std::error::Error;
use std::ffi::OsString;
use std::io::Write;

use gasline_boot::launch::gasnet::{Spawner, Start};

use super::Flags;
use crate::Outcome;

const USAGE: &str = "-n RANKS [-N HOSTS] [-c CPUS] [-E VAR,VAR] [-spawn L|S|C] [-spawner fork|ssh|mpi|pmi] \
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

/// Runs as the launcher called `name`.
pub fn main(name: &str) -> Outcome {
    let usage = format!("usage: {name} {USAGE}");
    let mut request =
        parse(std::env::args_os().skip(1)).map_err(|why| format!("{why}\n{usage}"))?;
    if request.help {
        writeln!(std::io::stdout(), "{usage}")?;
        return Ok(0);
    }
    let conduit = name.strip_prefix("gasnetrun_").unwrap_or("udp");
    if conduit == "udp" && request.ranks.is_none() {
        // To GASNet's amudprun, -N is another way to write -n.
        request.ranks = request.flags.host_count.take();
    }
    let Some(ranks) = request.ranks.filter(|_| !request.command.is_empty()) else {
        return Err(format!("give the number of ranks and a program\n{usage}").into());
    };
    let spawner = Spawner::choose(conduit, request.spawner)?;
    let mut launch = request.flags.on_hosts(Default::default(), Some(ranks), request.command);
    launch.unbound = conduit == "udp";
    let start = Start::prepare(conduit, spawner, launch)?;
    if request.dry_run {
        writeln!(std::io::stdout(), "would {start}")?;
        return Ok(0);
    }
    Ok(start.run()?)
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
            "h" | "H" | "help" => request.help = true,
            // There are no temporary files to keep, and flow control sizes itself.
            "k" => {}
            "depth" => _ = count(value()?)?,
            _ => return Err(format!("unknown option {option}").into()),
        }
    }
    request.command.extend(words);
    Ok(request)
}
