//! Small runs of every application.

use std::path::PathBuf;

use gasline::{MainResult, World};
use gasline_cli::applications::*;

/// At sizes that do not divide evenly, and at the least that each takes.
pub fn all(world: &World) -> MainResult {
    hello::run(world, &options(""))?;
    assert_eq!(gups::run(world, &options("--log-size 13"))?.work, 4 << 13);
    gups::run(world, &options("--log-size 0"))?;
    histogram::run(world, &options("--updates 50000 --bins 1001"))?;
    histogram::run(world, &options("--updates 200 --bins 1 --blocking"))?;
    index_gather::run(world, &options("--reads 40000 --elements 1001"))?;
    heat::run(world, &options("--size 61 --steps 41"))?;
    heat::run(world, &options("--size 5 --steps 4"))?;
    assert!(bfs::run(world, &options("--scale 10"))?.work > 16_000);
    bfs::run(world, &options("--scale 1"))?;
    for keys in ["--keys 0", "--keys 1", "--keys 30011"] {
        sort::run(world, &options(keys))?;
    }
    let search = uts::run(world, &options("--roots 400 --probability 0.12"))?;
    assert_eq!((search.work, search.summary.contains("; 0 steals")), (11881, world.size() == 1));
    assert_eq!(uts::run(world, &options("--roots 0"))?.work, 1);
    assert_eq!(kmers::run(world, &options("--reads 301"))?.work, 301 * 80);
    kmers::run(world, &options("--reads 1 -k 31"))?;
    kmers::run(world, &options("--reads 0 -k 1"))?;
    cg::run(world, &options("--size 7"))?;
    cg::run(world, &options("--size 1"))?;
    cg_on_a_ring(world)
}

/// Gives `run` the path of a file that holds `bytes`, on rank 0.
pub fn with_file<T>(
    world: &World,
    (name, bytes): (&str, &[u8]),
    run: impl FnOnce(PathBuf) -> MainResult<T>,
) -> MainResult<T> {
    let path = std::env::temp_dir().join(format!("gasline-{}-{name}", std::process::id()));
    if world.rank() != 0 {
        return run(path);
    }
    std::fs::write(&path, bytes)?;
    let result = run(path.clone());
    std::fs::remove_file(path)?;
    result
}

/// Each row is tied to the next, so the last rank reads from the first.
fn cg_on_a_ring(world: &World) -> MainResult {
    let mut text =
        "%%MatrixMarket matrix coordinate real symmetric\n23 23 46\n23 1 -1\n".to_string();
    text.extend((1..=23).map(|row| format!("{row} {row} {}\n", 2 + row)));
    text.extend((2..=23).map(|row| format!("{row} {} -1\n", row - 1)));
    let outcome = with_file(world, ("ring.mtx", text.as_bytes()), |path| {
        cg::run(world, &cg::Options { matrix: Some(path), ..options("") })
    })?;
    assert!(outcome.summary.contains("23 rows with 69 entries"));
    Ok(())
}
