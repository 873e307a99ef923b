//! Small runs of every application.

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
    Ok(())
}
