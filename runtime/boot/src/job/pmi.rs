//! The PMI-1 wire protocol, which MPICH's Hydra and Slurm's `pmi2` plug-in both serve: lines of
//! `key=value` words, each request followed by its reply.
//!
//! A process has one connection, on which `init` and `finalize` may each be sent once, and MPI
//! expects it at `PMI_FD` too. So we move the connection, and leave a socket of our own at that
//! number. We answer those two requests ourselves, and pass on the others.

#[cfg(any(test, fuzzing))]
pub mod fuzz;

use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use gasline_env::{ENVIRONMENT, count, number, own_variable};
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{MsgFlags, Shutdown, send, shutdown};

use super::mpi::Mpi;
use super::store::{Session, Store};
use super::{lock, socket_inode};
use crate::link::{Link, wait_for};
use crate::stdio::say;
use crate::{Error, Result, error, quoted};

/// The longest reply that is accepted.
const MAX_LINE: usize = 64 << 10;

/// How long a server may take over any reply but a barrier's.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

fn missing(name: &str) -> Error {
    error!("the launcher's PMI variables are incomplete: {name} is not set")
}

/// `PMI_RANK` and `PMI_SIZE`.
pub fn place() -> Result<(u32, u32)> {
    let rank = ENVIRONMENT.get("PMI_RANK", number)?.ok_or_else(|| missing("PMI_RANK"))?;
    Ok((rank, ENVIRONMENT.get("PMI_SIZE", count)?.ok_or_else(|| missing("PMI_SIZE"))?))
}

/// `PMI_FD`, if it is an open socket.
pub fn inherited_socket() -> Option<RawFd> {
    ENVIRONMENT.get("PMI_FD", number).ok()?.filter(|&fd| socket_inode(fd).is_some())
}

pub fn connect_by_descriptor() -> Result<Session> {
    let (rank, size) = place()?;
    let mpi = Mpi::now();
    let fd = inherited_socket().ok_or_else(|| {
        let fd = quoted(&own_variable("PMI_FD").unwrap_or_default());
        let remedy = match mpi {
            Mpi::Finalized => "start Gasline before MPI_Finalize, which closes it",
            _ => "a wrapper must leave it open",
        };
        error!("PMI_FD is {fd}, which is not an open socket; {remedy}")
    })?;
    let (socket, to_mpi) = take_over(fd).map_err(|cause| error!("cannot use PMI_FD: {cause}"))?;
    // From 4.2, MPICH keeps its connection after `MPI_Finalize`.
    let is_first = matches!(mpi, Mpi::Absent | Mpi::Unstarted);
    let pmi = Pmi::new(socket, Some(to_mpi)).start(is_first)?;
    Ok(Session { store: Arc::new(pmi), rank, size, parent: None })
}

/// Gives the connection that was at `fd`, and our end of the socket that is there now.
fn take_over(fd: RawFd) -> std::io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: `fd` is open. MPI knows only its number, which stays a socket that speaks PMI.
    unsafe {
        let socket = BorrowedFd::borrow_raw(fd).try_clone_to_owned()?;
        Errno::result(libc::dup3(theirs.as_raw_fd(), fd, libc::O_CLOEXEC))?;
        Ok((socket, ours.into()))
    }
}

pub fn connect_by_port() -> Result<Session> {
    let port = own_variable("PMI_PORT").ok_or_else(|| missing("PMI_PORT"))?;
    let id: u32 = ENVIRONMENT.get("PMI_ID", number)?.ok_or_else(|| missing("PMI_ID"))?;
    if Mpi::now() == Mpi::Running {
        // The launcher would send MPI's replies to the later connection.
        return Err(error!("MPI is using PMI_PORT; leave out -pmi-port, or start Gasline first"));
    }
    let stream =
        TcpStream::connect(&port).map_err(|why| error!("cannot reach PMI_PORT {port}: {why}"))?;
    let pmi = Pmi::new(stream.into(), None);
    let mut connection = pmi.connection();
    connection.call(&format!("initack pmiid={id}"), "initack")?;
    let mut setting = || connection.reply("set", REPLY_TIMEOUT);
    let size = count(field(&setting()?, "size")?)?;
    let rank = number(field(&setting()?, "rank")?)?;
    setting()?;
    drop(connection);
    Ok(Session { store: Arc::new(pmi.start(true)?), rank, size, parent: None })
}

struct Pmi {
    socket: Arc<OwnedFd>,
    to_mpi: Option<Arc<OwnedFd>>,
    connection: Mutex<Connection>,
    space: String,
    longest_value: usize,
}

struct Connection {
    launcher: Link,
    mpi: Option<Link>,
    finalized: bool,
}

impl Pmi {
    fn new(socket: OwnedFd, to_mpi: Option<OwnedFd>) -> Self {
        let (socket, to_mpi) = (Arc::new(socket), to_mpi.map(Arc::new));
        let (launcher, mpi) = (Link::new(socket.clone()), to_mpi.clone().map(Link::new));
        let connection = Mutex::new(Connection { launcher, mpi, finalized: false });
        Self { socket, to_mpi, connection, space: String::new(), longest_value: 0 }
    }

    fn start(mut self, is_first: bool) -> Result<Self> {
        if is_first {
            self.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        }
        self.longest_value = number(field(&self.call("get_maxes", "maxes")?, "vallen_max")?)?;
        self.space = field(&self.call("get_my_kvsname", "my_kvsname")?, "kvsname")?.into();
        Ok(self)
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        lock(&self.connection)
    }

    fn call(&self, request: &str, reply: &str) -> Result<String> {
        self.connection().call(request, reply)
    }
}

fn write(link: &mut Link, bytes: impl Into<Vec<u8>>) {
    link.outbox.push(bytes.into().into());
    link.outbox.drain();
}

impl Connection {
    fn call(&mut self, request: &str, reply: &str) -> Result<String> {
        write(&mut self.launcher, format!("cmd={request}\n"));
        self.reply(reply, REPLY_TIMEOUT)
    }

    fn reply(&mut self, command: &str, limit: Duration) -> Result<String> {
        let (inbox, started) = (&mut self.launcher.inbox, Instant::now());
        loop {
            if let Some(line) = inbox.line() {
                return checked(&String::from_utf8_lossy(line), command);
            }
            if inbox.unread().len() > MAX_LINE {
                return Err(error!("the launcher sent a PMI line of over {MAX_LINE} bytes"));
            }
            if inbox.fill() {
                continue;
            }
            if inbox.is_closed() {
                return Err(error!("the launcher closed its PMI connection"));
            }
            let left = limit.checked_sub(started.elapsed());
            let left =
                left.ok_or_else(|| error!("the launcher sent no PMI {command} within {limit:?}"))?;
            wait_for(inbox.fd(), PollFlags::POLLIN, Some(left.min(REPLY_TIMEOUT)));
        }
    }

    /// Carries MPI's requests and their replies.
    fn relay(&mut self) {
        let Self { launcher, mpi, finalized } = self;
        while launcher.inbox.fill() {}
        let replies = launcher.inbox.unread().len();
        let replies = launcher.inbox.take(replies);
        let Some(link) = mpi else { return };
        if !replies.is_empty() {
            write(link, replies);
        }
        while link.inbox.fill() {}
        // Slurm takes a request of several lines only in one piece.
        let length = link.inbox.unread().iter().rposition(|&byte| byte == b'\n');
        let request = link.inbox.take(length.map_or(0, |last| last + 1)).to_vec();
        let text = String::from_utf8_lossy(&request);
        match (field(&text, "cmd"), field(&text, "pmi_version")) {
            _ if request.is_empty() => {}
            (Ok("init"), Ok("1")) => {
                write(link, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n")
            }
            (Ok("init"), _) => {
                say("this MPI speaks PMI-2 and Gasline has begun in PMI-1; call MPI_Init first");
                write(link, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=-1\n");
            }
            (Ok("finalize"), _) => write(link, "cmd=finalize_ack\n"),
            // Any other request gets an error, where it would wait for ever.
            _ if *finalized => _ = shutdown(link.inbox.fd().as_raw_fd(), Shutdown::Both),
            _ => write(launcher, request),
        }
        mpi.take_if(|link| link.inbox.is_closed());
    }
}

impl Store for Pmi {
    fn longest_value(&self) -> usize {
        self.longest_value
    }

    fn put(&self, key: &str, value: &str) -> Result<()> {
        let request = format!("put kvsname={} key={key} value={value}", self.space);
        self.call(&request, "put_result").map(drop)
    }

    fn fence(&self) -> Result<()> {
        let mut connection = self.connection();
        write(&mut connection.launcher, "cmd=barrier_in\n");
        connection.reply("barrier_out", Duration::MAX).map(drop)
    }

    fn get(&self, _: u32, key: &str) -> Result<String> {
        let reply = self.call(&format!("get kvsname={} key={key}", self.space), "get_result")?;
        field(&reply, "value").map(String::from)
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        let connection = self.connection();
        let to_mpi = self.to_mpi.iter().filter(|_| connection.mpi.is_some());
        let to_launcher = Some(&self.socket).filter(|_| !connection.finalized);
        to_mpi.chain(to_launcher).map(|fd| fd.as_fd()).collect()
    }

    fn serve(&self) -> bool {
        let mut connection = self.connection();
        connection.relay();
        connection.finalized || !connection.launcher.inbox.is_closed()
    }

    fn finalize(&self) {
        let mut connection = self.connection();
        connection.finalized = true;
        let _ = connection.call("finalize", "finalize_ack");
    }

    fn abort(&self, status: i32) {
        let request = format!("cmd=abort exitcode={status}\n");
        let _ = send(self.socket.as_raw_fd(), request.as_bytes(), MsgFlags::MSG_NOSIGNAL);
    }
}

fn field<'a>(line: &'a str, name: &str) -> Result<&'a str> {
    let value = line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| error!("the launcher's PMI reply {} lacks {name}", quoted(line)))
}

/// Passes a line that is a successful `command`.
fn checked(line: &str, command: &str) -> Result<String> {
    if field(line, "cmd")? != command || field(line, "rc").is_ok_and(|code| code != "0") {
        return Err(error!("the launcher sent PMI {} instead of a good {command}", quoted(line)));
    }
    Ok(line.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::store::fetch;
    use proptest::prelude::*;
    use std::io::{Read, Write};

    /// A client whose server has said `replies` and then hung up.
    fn client(replies: &[u8]) -> Pmi {
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(replies).unwrap();
        Pmi::new(near.into(), None)
    }

    #[test]
    fn a_value_is_joined_from_its_parts() {
        let replies = b"cmd=get_result rc=0 msg=success value=m00ff\ncmd=get_result value=e2a\n";
        assert_eq!(fetch(&client(replies), 0, "name"), Ok(vec![0, 255, 42]));
    }

    #[test]
    fn refusals_and_endless_lines_are_errors() {
        let failure = |replies: &[u8]| client(replies).start(true).err().unwrap().0;
        assert!(failure(b"cmd=response_to_init rc=-1\n").contains("rc=-1"));
        assert!(failure(&[b'x'; 2 * MAX_LINE]).contains("over"));
        assert!(client(b"").fence().unwrap_err().0.contains("closed"));
    }

    #[test]
    fn the_launcher_sees_all_of_mpi_but_its_init_and_finalize() {
        let [(near, launcher), (to_mpi, mpi)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let pmi = Pmi::new(near.into(), Some(to_mpi.into()));
        let pass = |mut from: &UnixStream, text: &str, mut to: &UnixStream| {
            from.write_all(text.as_bytes()).unwrap();
            assert!(pmi.serve());
            let mut buffer = [0; 200];
            to.set_nonblocking(true).unwrap();
            let length = to.read(&mut buffer).unwrap_or(0);
            String::from_utf8_lossy(&buffer[..length]).into_owned()
        };
        assert!(pass(&mpi, "cmd=init pmi_version=1 pmi_subversion=1\n", &mpi).ends_with("rc=0\n"));
        assert!(pass(&mpi, "cmd=init pmi_version=2 pmi_subversion=0\n", &mpi).ends_with("rc=-1\n"));
        assert_eq!(pass(&mpi, "cmd=finalize\n", &mpi), "cmd=finalize_ack\n");
        assert_eq!(pass(&mpi, "cmd=barr", &launcher), "");
        assert_eq!(pass(&mpi, "ier_in\n", &launcher), "cmd=barrier_in\n");
        assert_eq!(pass(&launcher, "cmd=barrier_out\n", &mpi), "cmd=barrier_out\n");
        drop(mpi);
        assert!(pmi.serve() && pmi.descriptors().len() == 1);
        drop(launcher);
        assert!(!pmi.serve());
    }

    proptest! {
        #[test]
        fn any_replies_give_a_value_or_a_short_error(
            replies in "(cmd=get_result |cmd=|rc=-?[01] |value=[em]?|[0-9a-g]{1,3}|\n|.){0,30}",
        ) {
            match fetch(&client(replies.as_bytes()), 0, "name") {
                Ok(value) => prop_assert!(!value.is_empty() && replies.contains("value=e")),
                Err(refusal) => prop_assert!(refusal.0.len() < 800),
            }
        }
    }
}
