//! `gasline bench --against PREFIX`.
//!
//! The sweep, a C program in `apps/sweep`, is built on each [`library`]. For each conduit a
//! [`contest`] has a [`session`] of each time the points in turn, and keeps a [`tally`].

mod contest;
mod janitor;
mod launcher;
mod library;
mod session;
mod tally;

use std::path::{Path, PathBuf};
use std::time::Instant;

use gasline::Progress;

use self::contest::{Contest, Side};
use self::janitor::Workspace;
use self::launcher::Conditions;
use self::library::Library;
use super::driver::Driver;
use super::plan::Fixed;
use super::results::{Omission, Results, Run};
use super::{Arguments, Result};

pub fn measure(arguments: &Arguments, prefix: &Path) -> Result<Results> {
    let peer = Library::at(prefix)?;
    let ours = Library::own()?;
    let mut fixed = Fixed::new(&arguments.flags)?;
    // What a C program gets by default.
    fixed.progress = fixed.progress.or(Some(Progress::Runtime));
    let mut driver = Driver::new(arguments)?;
    let survey = driver.survey()?;
    let mut runs;
    (runs, driver.skipped) = fixed.plan(&survey.hosts, false)?;
    runs.retain(|run| run.full);
    for library in [&ours, &peer] {
        keep_offered(&mut runs, library, fixed.conduits.is_some(), &mut driver.skipped)?;
    }

    driver.display.begin("building the sweep on both libraries");
    driver.display.advance(0.0, "");
    let workspace = Workspace::new()?;
    let [our_folders, peer_folders] = std::thread::scope(|scope| {
        let start = |(library, name)| {
            let folder = workspace.path().join::<&str>(name);
            let runs = &runs;
            let deadline = driver.last_moment();
            scope.spawn(move || build(library, runs, &folder, deadline))
        };
        let builders = [(&ours, "ours"), (&peer, "peer")].map(start);
        builders.map(|builder| builder.join().expect("building does not panic"))
    });
    let folders = our_folders?.into_iter().zip(peer_folders?);

    let count = runs.len();
    for (index, (run, (our_folder, peer_folder))) in runs.iter_mut().zip(folders).enumerate() {
        driver.display.begin(&format!("[{}/{count}] {}", index + 1, run.setup));
        let left = driver.last_moment().saturating_duration_since(Instant::now());
        if left.is_zero() {
            driver
                .skipped
                .push(Omission { what: run.setup.to_string(), why: driver.out_of_time() });
            continue;
        }
        let contest = Contest {
            sides: [
                Side { label: "Gasline", library: &ours, folder: our_folder },
                Side { label: "the peer", library: &peer, folder: peer_folder },
            ],
            conditions: Conditions {
                host: &survey.hosts[0],
                setup: &run.setup,
                pshm_size: fixed.pshm_size,
                variables: arguments.flags.environment().collect(),
            },
            cpus: survey.own_cpus.as_deref(),
            quick: arguments.quick,
            time: left / (count - index) as u32,
        };
        run.rows = contest.run(&mut driver, &arguments.choice)?;
    }
    let peer = Some(format!("{} in {}", peer.name, peer.prefix.display()));
    Ok(Results { peer, ..driver.finish(survey.hosts, runs) })
}

/// Drops the runs on conduits that `library` lacks. That is an error if the user `named` them.
fn keep_offered(
    runs: &mut Vec<Run>,
    library: &Library,
    named: bool,
    skipped: &mut Vec<Omission>,
) -> Result<()> {
    let offered = library.conduits();
    let lacking: Vec<_> =
        runs.extract_if(.., |run| !offered.contains(&&*run.setup.conduit)).collect();
    for Run { setup, .. } in lacking {
        let conduit = setup.conduit;
        let why = format!(
            "{} has a PAR library only for {}; configure it with --enable-{conduit}",
            library.prefix.display(),
            offered.join(", ")
        );
        if named || runs.is_empty() {
            return Err(format!("cannot use {conduit}: {why}, or choose another --conduit").into());
        }
        skipped.push(Omission { what: conduit, why });
    }
    Ok(())
}

/// Builds the sweep under `parent`, and gives its folder for each run. Runs may share one.
fn build(
    library: &Library,
    runs: &[Run],
    parent: &Path,
    deadline: Instant,
) -> Result<Vec<PathBuf>> {
    std::fs::create_dir(parent)?;
    let build_for = |run: &Run| {
        let recipe = library.recipe(&run.setup.conduit).ok_or("a library has gone")?;
        let folder = parent.join(recipe.file_stem().unwrap_or_default());
        if !folder.exists() {
            library.build(&recipe, &folder, deadline)?;
        }
        Ok(folder)
    };
    runs.iter().map(build_for).collect()
}
