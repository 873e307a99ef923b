//! Ranks that do unusual things with their descriptors.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use nix::libc;

use crate::end::{barrier, start};

/// Joins with no standard descriptors, as a C program can, and then writes to their numbers.
pub fn closed() {
    // SAFETY: nothing owns these.
    (0..3).for_each(|fd| _ = unsafe { libc::close(fd) });
    let runtime = start();
    for fd in 0..3 {
        let target = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap();
        assert!(!target.to_str().unwrap().starts_with("socket:"));
        // SAFETY: the text is that long.
        unsafe { libc::write(fd, c"noise\n".as_ptr().cast(), 6) };
    }
    barrier();
    runtime.finish().unwrap();
}

/// Rank 0 asks as a C program does, with no flush.
pub fn ask() {
    let runtime = start();
    if runtime.rank() == 0 {
        // SAFETY: the format takes no arguments.
        let answer = unsafe {
            libc::printf(c"Welcome\nContinue? ".as_ptr());
            libc::getchar()
        };
        println!("heard {}", answer as u8 as char);
    }
    runtime.finish().unwrap();
}

/// Becomes another user, offers to be this rank, and checks that the agent hangs up.
pub fn stranger() {
    let variable = |name| std::env::var(name).unwrap();
    let inode: u64 = variable("GASLINE_JOB").split(':').nth(1).unwrap().parse().unwrap();
    nix::unistd::setuid(65534.into()).unwrap();
    let agent = SocketAddr::from_abstract_name(variable("_GASLINE_AGENT")).unwrap();
    let mut socket = UnixStream::connect_addr(&agent).unwrap();
    let _ = socket.write_all(&inode.to_le_bytes());
    assert_eq!(socket.read(&mut [0]).unwrap_or(0), 0);
    let refusal = gasline_boot::Job::join().err().unwrap();
    println!("{refusal}");
}
