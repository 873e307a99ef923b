//! The survey, a job in which each host describes itself.

use gasline::DeviceClass;
use gasline_boot::Job;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::Result;
use super::results::{Conduit, Host};
use super::suites::Memory;
use super::task::News;

pub fn survey(memory: Memory) -> Result<()> {
    let job = Job::join()?;
    let name = job.host_name();
    let names = job.allgather(name.as_bytes())?;
    let here: Vec<u32> =
        (0..job.size()).filter(|rank| names[*rank as usize] == name.as_bytes()).collect();
    if here[0] == job.rank() {
        let kernel = |file| read(&format!("/proc/sys/kernel/{file}")).trim().to_owned();
        let host = Host {
            name: name.into(),
            ranks: here.len() as u32,
            cpu: cpu().unwrap_or_else(|| std::env::consts::ARCH.into()),
            cpus: job.cpus().len() as u32,
            memory_bytes: gasline_boot::memory_bytes(),
            system: [&kernel("ostype"), &kernel("osrelease"), std::env::consts::ARCH].join(" "),
            load: load(),
            conduits: gasline::raw::conduits().into_iter().map(conduit).collect(),
            devices: match memory {
                Memory::Host => Vec::new(),
                Memory::Cuda => DeviceClass::Cuda.devices().unwrap_or_else(|cause| {
                    let reason = format!("--memory cuda: {cause}");
                    std::process::exit(job.exit(1, Some(&reason), &mut || {}))
                }),
            },
        };
        News::Host(job.rank(), host).tell();
    }
    let first = |bound: CpuSet| (0..CpuSet::count()).find(|cpu| bound.is_set(*cpu) == Ok(true));
    if let Some(first_cpu) = sched_getaffinity(Pid::this()).ok().and_then(first) {
        News::Bound { rank: job.rank(), first_cpu }.tell();
    }
    Ok(job.finish(&mut || {})?)
}

fn conduit(status: gasline::raw::ConduitStatus) -> Conduit {
    let usable = status.usable.is_ok();
    let (Ok(detail) | Err(detail)) = status.usable;
    Conduit { name: status.name.into(), usable, detail }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The load averages would count the compiler that has just built this program.
fn load() -> u32 {
    let runnable = |_| {
        std::thread::sleep(std::time::Duration::from_millis(3));
        read("/proc/loadavg").split([' ', '/']).nth(3)?.parse::<u32>().ok()
    };
    (0..8).filter_map(runnable).min().unwrap_or(0).saturating_sub(1)
}

fn cpu() -> Option<String> {
    let text = read("/proc/cpuinfo");
    let line = text.lines().find(|line| line.starts_with("model name"))?;
    Some(line.split_once(':')?.1.trim().into())
}

/// The time in UTC, as in RFC 3339.
pub fn now() -> String {
    // SAFETY: `tm` is plain data, and `gmtime_r` writes only to it.
    let utc = unsafe {
        let mut utc: libc::tm = std::mem::zeroed();
        libc::gmtime_r(&libc::time(std::ptr::null_mut()), &mut utc);
        utc
    };
    let year = utc.tm_year + 1900;
    let month = utc.tm_mon + 1;
    let libc::tm { tm_mday, tm_hour, tm_min, tm_sec, .. } = utc;
    format!("{year}-{month:02}-{tm_mday:02}T{tm_hour:02}:{tm_min:02}:{tm_sec:02}Z")
}
