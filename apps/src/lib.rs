//! The gasline command and example applications.

pub mod applications;

mod bench;
mod check;
mod devices;
mod info;
mod json;
mod manual;
mod profile;
mod run;

use std::error::Error;
use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use gasline_boot::launch::{AGENT_ARGUMENT, serve_as_agent};

/// The exit status of a subcommand, or why it could not run.
type Outcome = Result<i32, Box<dyn Error>>;

/// Gasline, a PGAS communication runtime.
#[derive(Parser)]
#[command(name = "gasline", version)]
enum Command {
    /// Run a program as a job of several ranks
    Run(Box<run::Arguments>),
    /// Draw a profile's page from its JSON file
    Profile(profile::Arguments),
    /// Show conduits, limits, settings and likely causes of trouble
    Info,
    /// Verify a network with checked data, under this command or under srun or mpirun
    Check(Box<check::Arguments>),
    /// Measure and compare the conduits
    Bench(Box<bench::Arguments>),
}

/// Runs the `gasline` command, or the launcher by whose name it was called.
pub fn main() -> ExitCode {
    match dispatch() {
        Ok(status) => ExitCode::from(status as u8),
        Err(cause) => {
            let _ = writeln!(std::io::stderr(), "gasline: {cause}");
            ExitCode::from(2)
        }
    }
}

fn dispatch() -> Outcome {
    let mut arguments = std::env::args_os();
    let called = arguments.next().unwrap_or_default();
    let first = arguments.next().unwrap_or_default();
    if first == AGENT_ARGUMENT {
        serve_as_agent()?;
        return Ok(0);
    }
    if first == manual::ARGUMENT {
        return manual::write(Command::command(), arguments.next());
    }
    let name = Path::new(&called).file_name().unwrap_or_default().to_string_lossy();
    if name == "amudprun" || name.starts_with("gasnetrun_") {
        return run::gasnet::main(&name);
    }
    let mut words: Vec<_> = std::env::args_os().collect();
    if name == "oshrun" {
        words.splice(..1, ["gasline".into(), "run".into()]);
    }
    match Command::parse_from(run::dashes::doubled(&Command::command(), words)) {
        Command::Run(arguments) => run::main(*arguments),
        Command::Profile(arguments) => profile::main(&arguments),
        Command::Info => info::main(),
        Command::Check(arguments) => check::main(*arguments),
        Command::Bench(arguments) => bench::main(*arguments),
    }
}
