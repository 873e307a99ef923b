//! The sweep, and `gasline bench --against`, which runs it. The peers are Gasline itself and a mock
//! of GASNet's layout, since the suite cannot build GASNet.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use gasline_tests::{Job, Scratch, launcher};
use nix::sys::signal::{Signal, kill};
use serde_json::Value;

use crate::install::{PATHS, PREFIX, build, job, source};

const LIMIT: Duration = Duration::from_secs(600);

/// Spoils one byte in the middle of every put of the sweep, if `SPOIL` is set.
const SPOILER: &str = r#"
#include <gasnetex.h>
static inline int spoilt(gex_TM_t tm, gex_Rank_t rank, char *to, void *from, size_t n, int flags) {
  static int is_on = -1;
  if (is_on < 0) is_on = getenv("SPOIL") != NULL;
  gex_RMA_PutBlocking(tm, rank, to, from, n, flags);
  return is_on ? gex_RMA_PutBlocking(tm, rank, to + n / 2, "", 1, flags) : 0;
}
#define gex_RMA_PutBlocking spoilt
"#;

#[test]
fn the_sweep_runs_every_row_and_checks_its_data() {
    let scratch = Scratch::default();
    let files = std::fs::read_dir(source("apps/sweep")).unwrap().map(|file| file.unwrap().path());
    let mut arguments: Vec<_> = files.filter(|it| it.extension() == Some("c".as_ref())).collect();
    arguments.extend(["-O2".into(), "-include".into(), scratch.file("spoiler.h", SPOILER)]);
    let sweep = build("sweep", "gasline", &arguments);
    let brief = |ranks, path| {
        job(ranks, path, &sweep).args(["--seconds", "0", "--slowest", "1000"]).limit(LIMIT)
    };

    let points = |text: &str| -> Vec<String> {
        text.lines().map(|line| line.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect()
    };
    for (ranks, path, most) in [(2, PATHS[0], "3000000"), (4, PATHS[2], "9000")] {
        let job = brief(ranks, path).args(["--max-size", most]);
        let listed = points(&job.clone().arg("--list").run().succeeded().stdout);
        let ended = job.run();
        assert!(listed.len() > 400 && points(&ended.succeeded().stdout) == listed, "{listed:?}");
        let is_time =
            |line: &str| line.rsplit(' ').next().unwrap().parse().is_ok_and(|ns: f64| ns > 0.0);
        ended.check(ended.stdout.lines().all(is_time), "gave a point no time");
    }

    let job = brief(2, PATHS[0]).args(["--min-size", "9000", "put.blocking.odd"]);
    job.clone()
        .env("SPOIL", "1")
        .run()
        .exited(1)
        .said(&["sweep: put.blocking.odd 9000: on rank 1"]);
    let hasty = job.args(["--slowest", "0"]).run();
    hasty.succeeded().printed("odd 500000 skipped a call would take too long", 1);
    brief(2, PATHS[0]).arg("putt").run().exited(2).said(&["none begins with putt"]);
}

/// The installation, moved to an awkward path, with flags that build quickly.
static MOVED: LazyLock<PathBuf> = LazyLock::new(|| {
    let moved = PREFIX.join("moved '$(false); x");
    std::fs::create_dir_all(moved.join("bin")).unwrap();
    std::fs::create_dir_all(moved.join("lib/pkgconfig")).unwrap();
    std::fs::hard_link(PREFIX.join("bin/gasline"), moved.join("bin/gasline")).unwrap();
    for path in ["include", "lib/libgasline-static.a"] {
        symlink(PREFIX.join(path), moved.join(path)).unwrap();
    }
    let recipe = std::fs::read_to_string(PREFIX.join("lib/pkgconfig/gasline.pc")).unwrap();
    let recipe = recipe.replace("-O2", "-O0");
    std::fs::write(moved.join("lib/pkgconfig/gasline.pc"), recipe).unwrap();
    moved
});

/// The command, which works and keeps its temporary files in `folder`.
fn against(peer: &Path, flags: &str, folder: &Scratch) -> Job {
    let job = Job::bare(MOVED.join("bin/gasline")).args(["bench", "--against"]).arg(peer);
    let job = job.args(flags.split_whitespace()).offline().limit(LIMIT);
    job.directory(folder.path()).env("TMPDIR", folder.path())
}

fn names_in(folder: &Scratch) -> Vec<String> {
    let files = std::fs::read_dir(folder.path()).unwrap();
    let mut names: Vec<_> =
        files.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// An installation like GASNet's, whose smp job hangs once it is ready and whose udp job fails.
fn mock_peer() -> Scratch {
    let peer = Scratch::default();
    let write = |path: &str, text: &str| {
        let path = peer.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, text).unwrap();
        std::fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap();
    };
    write("include/gasnetex.h", "");
    write("include/gasnet_config.h", "#define GASNETI_RELEASE_VERSION 1.2.3\n");
    let recipe = format!("GASNET_CC = true\nGASNET_LD = sh {}/link\n", peer.path().display());
    write("include/smp-conduit/smp-par.mak", &recipe);
    write("lib/pkgconfig/gasnet-udp-par.pc", &recipe);
    write("link", r#"cp "$(dirname "$0")/hang" sweep"#);
    write(
        "hang",
        "#!/bin/sh\nprintf 'done\\ndone\\n' >answers\nGASLINE_RANK=9 sleep 900 &\nwait\n",
    );
    write("bin/amudprun", "#!/bin/sh\necho \"*** FATAL ERROR: at $GASNET_MASTERIP\"\nexit 3\n");
    peer
}

#[test]
fn a_comparison_is_measured_and_written_in_every_format() {
    let folder = Scratch::default();
    let flags = "--conduit smp,udp --only value.get.odd,lock.lock --sizes 4 --seconds 3000 \
                 --json a.json --csv a.csv --report a.html --plot a.svg";
    let ended = against(&MOVED, flags, &folder).run();
    ended.succeeded().printed("against Gasline 0.", 1).printed(": worst first", 2);
    assert_eq!(names_in(&folder), ["a.csv", "a.html", "a.json", "a.svg"]);

    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let results: Value = serde_json::from_str(&read("a.json")).unwrap();
    for run in results["runs"].as_array().unwrap() {
        let rows = run["rows"].as_array().unwrap();
        assert_eq!(
            rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(),
            ["value.get.odd", "lock.lock"]
        );
        for row in rows {
            assert!(
                row["samples"].as_u64() >= Some(5) && row["against"]["ratio"].as_f64() > Some(0.0)
            );
        }
    }
    // A get over udp takes system calls, so this shows that the conduit reached both sides.
    let get = &results["runs"][1]["rows"][0];
    assert!(
        [get, &get["against"]].iter().all(|it| it["median_ns"].as_f64() > Some(1000.0)),
        "{get}"
    );
    assert_eq!(read("a.csv").lines().count(), 5);
    assert!([read("a.html"), read("a.svg")].iter().all(|it| it.contains(">udp: lock.lock</text>")));
    let again = Job::bare(launcher()).args(["bench", "--from", "a.json"]).directory(folder.path());
    assert_eq!(again.run().succeeded().stdout, ended.stdout);
}

#[test]
fn a_peer_that_hangs_or_fails_is_reported_and_leaves_nothing() {
    let peer = mock_peer();
    let folder = Scratch::default();
    let job = against(peer.path(), "--only lock.lock --quick --seconds 80", &folder);
    job.run()
        .exited(1)
        .printed("against GASNet-EX 1.2.3", 1)
        .printed("lock.lock: the job of the peer: it gave no answer in 10 s", 1)
        .printed("did not start: it ended with exit status: 3; *** FATAL ERROR: at 127.0.0.1", 1)
        .printed("only for smp, udp; configure it with --enable-ofi", 1);
    assert_eq!(names_in(&folder), [""; 0]);
}

#[test]
fn a_killed_comparison_leaves_nothing() {
    let peer = mock_peer();
    let folder = Scratch::default();
    let mut job = against(peer.path(), "--conduit smp --seconds 3000", &folder).start();
    job.wait_until(|job| job.rank_pid(9).is_some());
    kill(job.pid(), Signal::SIGKILL).unwrap();
    job.wait().exited(-9);
    assert_eq!(names_in(&folder), [""; 0]);
}

#[test]
fn a_comparison_that_cannot_work_is_refused() {
    let peer = mock_peer();
    let folder = Scratch::default();
    let refused = |peer: &Path, flags, words| {
        against(peer, flags, &folder).run().exited(2).said(&[words]);
    };
    refused(Path::new("nowhere"), "", "nowhere: No such file or directory");
    refused(folder.path(), "", "has no include/gasnetex.h; give the folder");
    refused(peer.path(), "--conduit ofi", "cannot use ofi: ");
    refused(peer.path(), "--hosts a,b", "cannot be used with");
    refused(peer.path(), "--only putt", "nothing called `putt`; choose from put, get");
    let uninstalled = Job::bare(launcher()).args(["bench", "--against"]).arg(peer.path());
    uninstalled.run().exited(2).said(&["is in no installation; run `make install"]);

    let recipe = peer.file("lib/pkgconfig/gasnet-udp-par.pc", "GASNET_CC=/absent/cc\n");
    refused(peer.path(), "--conduit udp", "cannot run the compiler /absent/cc");
    std::fs::remove_file(recipe).unwrap();
    std::fs::remove_file(peer.path().join("include/smp-conduit/smp-par.mak")).unwrap();
    refused(peer.path(), "", "no thread-safe (PAR) library");
    assert_eq!(names_in(&folder), [""; 0]);
}
