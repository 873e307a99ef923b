//! Ranks that use start-up alone, without the runtime.

use gasline_boot::Job;

fn join() -> Job {
    or_exit(Job::join())
}

fn or_exit<T>(outcome: gasline_boot::Result<T>) -> T {
    outcome.unwrap_or_else(|why| {
        eprintln!("{why}");
        std::process::exit(9)
    })
}

/// Checks exchanges of several sizes, and prints this rank's place.
pub fn hello() {
    let job = join();
    let bytes_of = |rank: u32| (0..rank % 4 * 700).map(|i| (i ^ rank) as u8).collect::<Vec<_>>();
    let all = job.allgather(&bytes_of(job.rank())).unwrap();
    assert!(all.into_iter().eq((0..job.size()).map(bytes_of)));
    let secrets = job.allgather(&job.secret()).unwrap();
    assert!(secrets.iter().all(|secret| *secret == job.secret() && *secret != [0; 16]));
    println!("rank {} of {} on {}", job.rank(), job.size(), job.host_name());
    job.finish(&mut || {}).unwrap();
}

/// Starts another Gasline program, which must be a job of its own.
pub fn parent() {
    let job = join();
    let child = std::process::Command::new(std::env::current_exe().unwrap()).arg("hello").status();
    assert!(child.unwrap().success());
    job.finish(&mut || {}).unwrap();
}

/// Every rank but the first fails while the first waits for them.
pub fn refuse() {
    let job = join();
    if job.rank() > 0 {
        std::process::exit(job.exit(7, Some("no such conduit"), &mut || {}));
    }
    panic!("the exchange gave {:?}", job.allgather(&[]));
}

pub fn cpus() {
    let job = join();
    let own = std::thread::available_parallelism().unwrap();
    println!("bound to {own} of {}", job.cpus().len());
    job.finish(&mut || {}).unwrap();
}

/// Checks the job's ranks and hosts against what a GASNet launcher was asked for.
pub fn placement() {
    let job = join();
    let names = job.allgather(job.host_name().as_bytes()).unwrap();
    let hosts = names.iter().collect::<std::collections::HashSet<_>>().len();
    or_exit(gasline_boot::launch::gasnet::check_placement(&job, hosts as u32));
    println!("rank {} of {} on {}", job.rank(), job.size(), job.host_name());
    job.finish(&mut || {}).unwrap();
}
