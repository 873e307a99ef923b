//! Rust ranks for the tests of starts. The first argument says what they do.

use gasline_boot::thread_cpus;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => gasline::run(|_| Ok(())),
        ["plug-in", path] => start_plug_in(path),
        ["task"] => count_cpus(),
        ["pin-then-task"] => {
            let mut only = CpuSet::new();
            only.set(0).unwrap();
            sched_setaffinity(Pid::from_raw(0), &only).unwrap();
            count_cpus();
        }
        _ => panic!("unknown arguments {arguments:?}"),
    }
}

/// Starts the job, and then has a C module try to.
fn start_plug_in(path: &str) {
    gasline::run(|world| {
        println!("step 1: {}", world.size());
        // SAFETY: the module is the tests' own, and its function has this type.
        unsafe {
            let module = libloading::Library::new(path)?;
            println!("step 2: {}", module.get::<extern "C" fn() -> i32>(b"start")?());
        }
        Ok(())
    });
}

fn count_cpus() {
    gasline::run(|world| {
        let task = world.task(|_, _, _: u32| async { Ok(thread_cpus().len() as u64) })?;
        let count = task.call(0, &0)?;
        println!("main has {}, and a task {count}", thread_cpus().len());
        Ok(())
    });
}
