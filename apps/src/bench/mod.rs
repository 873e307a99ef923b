//! `gasline bench`.
//!
//! The [`driver`] starts one job for each setup in the [`plan`], by running this command again with
//! the user's arguments and a [`Task`]. The ranks ([`rank`]) time the [`suites`] and print
//! [`task::News`], which become the [`results`] that [`show`] presents. A comparison with
//! another library ([`against`]) gives results of the same form.

mod against;
mod driver;
mod job;
mod machine;
mod meter;
mod passes;
mod plan;
mod rank;
mod results;
mod show;
mod suites;
mod task;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::builder::ArgPredicate;

use self::results::Results;
use self::suites::Choice;
use self::task::Task;
use crate::Outcome;
use crate::run::Flags;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// What to measure, and where the results go.
#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks [default: 2, or one for each slot of the hosts]
    #[arg(short = 'n', long, alias = "np", value_name = "N")]
    ranks: Option<u32>,
    #[command(flatten)]
    choice: Choice,
    /// Compare the C API, call by call, with the GASNet-EX or Gasline that is installed in PREFIX
    #[arg(long, value_name = "PREFIX")]
    #[arg(conflicts_with_all = ["from", "compare", "full", "memory", "stats", "trace", "profile", "strict", "timeout"])]
    #[arg(conflicts_with_all = ["hosts", "hostfile", "host_count", "rsh"])]
    against: Option<PathBuf>,
    /// Measure every row in every setup, not just once for each conduit
    #[arg(long)]
    full: bool,
    /// Take few samples: a check that everything works, with rough figures
    #[arg(long)]
    quick: bool,
    /// End within this many seconds; more time gives steadier figures [default: 30, or 240 with
    /// --against]
    #[arg(long, value_name = "S", default_value_t = 30, hide_default_value = true)]
    #[arg(default_value_if("against", ArgPredicate::IsPresent, "240"))]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=86_400))]
    seconds: u32,
    /// Write the results as JSON; - is standard output
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Write a self-contained page of plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write one picture of latency and bandwidth by size, or of the ratios to the peer
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    /// Measure nothing: take the results from a JSON file
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Measure nothing: show the ratios between two JSON files
    #[arg(long, num_args = 2, value_names = ["A.json", "B.json"], action = clap::ArgAction::Set)]
    #[arg(conflicts_with_all = ["from", "json", "csv", "report", "plot"])]
    compare: Vec<PathBuf>,
    /// Launch one job of a run
    #[arg(long, hide = true, value_parser = Task::parse)]
    task: Option<Task>,
    /// Be a rank of that job
    #[arg(long, hide = true, requires = "task")]
    as_rank: bool,
    #[command(flatten, next_help_heading = HOW)]
    flags: Flags,
}

const HOW: &str =
    "As for `gasline run` (--conduit, --progress and --no-pshm narrow the comparison)";

pub fn main(arguments: Arguments) -> Outcome {
    let outcome = match (&arguments.task, &arguments.compare[..]) {
        (Some(task), _) if arguments.as_rank => rank::main(task, &arguments).map(|()| 0),
        (Some(task), _) => job::launch(task, &arguments),
        (None, [first, second]) => compare(first, second),
        (None, _) => present(&arguments),
    };
    outcome.map_err(|cause| cause as _)
}

fn compare(first: &Path, second: &Path) -> Result<i32> {
    let files = [(first, &Results::read(first)?), (second, &Results::read(second)?)];
    write(Path::new("-"), &show::comparison(files)?)?;
    Ok(0)
}

fn present(arguments: &Arguments) -> Result<i32> {
    type Format = fn(&Results) -> String;
    let files: [(_, Format); 4] = [
        (&arguments.json, Results::to_json),
        (&arguments.csv, show::csv),
        (&arguments.report, show::page),
        (&arguments.plot, show::picture),
    ];
    let mut outputs: Vec<(&Path, Format)> =
        files.iter().filter_map(|(path, format)| Some((path.as_deref()?, *format))).collect();
    outputs.iter().try_for_each(|(path, _)| check_writable(path))?;
    if !outputs.iter().any(|(path, _)| *path == "-") {
        outputs.push((Path::new("-"), show::text));
    }
    let results = match (&arguments.from, &arguments.against) {
        (Some(path), _) => Results::read(path)?,
        (None, Some(prefix)) => against::measure(arguments, prefix)?,
        (None, None) => driver::measure(arguments)?,
    };
    // One full disk must not lose the other outputs.
    let written: Vec<_> = outputs.iter().map(|(to, format)| write(to, &format(&results))).collect();
    written.into_iter().collect::<Result<()>>()?;
    let failed = results.runs.is_empty() || !results.failed.is_empty();
    Ok(i32::from(failed && arguments.from.is_none()))
}

fn cannot_write(path: &Path, cause: std::io::Error) -> String {
    format!("cannot write {}: {cause}", path.display())
}

/// Finds a mistyped path before the measuring, and leaves an older file as it is.
fn check_writable(path: &Path) -> Result<()> {
    let mut options = std::fs::File::options();
    let tried = match path.symlink_metadata() {
        _ if path == "-" => Ok(()),
        Ok(found) if found.is_file() || found.is_dir() => options.append(true).open(path).map(drop),
        Ok(_) => Ok(()),
        Err(_) => std::fs::File::create_new(path).and_then(|_| std::fs::remove_file(path)),
    };
    Ok(tried.map_err(|cause| cannot_write(path, cause))?)
}

fn write(path: &Path, text: &str) -> Result<()> {
    let written = if path == "-" {
        std::io::stdout().write_all(text.as_bytes())
    } else {
        std::fs::write(path, text)
    };
    match written {
        Err(cause) if cause.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(cannot_write(path, cause).into())
        }
        _ => Ok(()),
    }
}
