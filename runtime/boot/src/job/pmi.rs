//! The PMI-1 wire protocol, which MPICH's Hydra and Slurm's `pmi2` plug-in both serve: lines of
//! `key=value` words, each request followed by its reply.

use std::fmt::Write;
use std::net::TcpStream;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gasline_env::{ENVIRONMENT, count, number, own_variable};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::poll::PollFlags;

use super::foreign::{Session, Store};
use super::socket_inode;
use crate::link::{Link, wait_for};
use crate::message::MAX_CONTRIBUTION;
use crate::{Result, error, quoted};

/// The longest reply that is accepted.
const MAX_LINE: usize = 64 << 10;

/// The bytes in one value. Servers take lines of 1024 characters, and each byte needs two.
const MAX_CHUNK: usize = 320;

/// How long a server may take over any reply but a barrier's.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

pub fn connect() -> Result<Session> {
    let missing = |name| error!("the launcher's PMI variables are incomplete: {name} is not set");
    let (mut pmi, rank, size, socket);
    if let Some(fd) = ENVIRONMENT.get("PMI_FD", number)? {
        rank = ENVIRONMENT.get("PMI_RANK", number)?.ok_or_else(|| missing("PMI_RANK"))?;
        size = ENVIRONMENT.get("PMI_SIZE", count)?.ok_or_else(|| missing("PMI_SIZE"))?;
        if socket_inode(fd).is_none() {
            return Err(error!(
                "PMI_FD is {fd}, which is not an open socket; a wrapper must leave it open"
            ));
        }
        // SAFETY: it is open, and nothing in this process has cause to close it.
        let inherited = unsafe { BorrowedFd::borrow_raw(fd) };
        let _ = fcntl(inherited, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
        socket = Arc::new(inherited.try_clone_to_owned().map_err(|why| error!("PMI_FD: {why}"))?);
        pmi = Pmi::new(socket.clone());
    } else {
        let port = own_variable("PMI_PORT").ok_or_else(|| missing("PMI_FD"))?;
        let id: u32 = ENVIRONMENT.get("PMI_ID", number)?.ok_or_else(|| missing("PMI_ID"))?;
        let stream = TcpStream::connect(&port)
            .map_err(|why| error!("cannot reach PMI_PORT {port}: {why}"))?;
        socket = Arc::new(stream.into());
        pmi = Pmi::new(socket.clone());
        pmi.call(&format!("initack pmiid={id}"), "initack")?;
        size = count(field(&pmi.reply("set")?, "size")?)?;
        rank = number(field(&pmi.reply("set")?, "rank")?)?;
        pmi.reply("set")?;
    }
    pmi.start(rank)?;
    Ok(Session { store: Box::new(pmi), rank, size, socket: Some(socket) })
}

struct Pmi {
    link: Link,
    rank: u32,
    space: String,
    chunk: usize,
}

impl Pmi {
    fn new(socket: Arc<OwnedFd>) -> Self {
        Self { link: Link::new(socket), rank: 0, space: String::new(), chunk: MAX_CHUNK }
    }

    fn start(&mut self, rank: u32) -> Result<()> {
        self.rank = rank;
        self.call("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let longest: usize = number(field(&self.call("get_maxes", "maxes")?, "vallen_max")?)?;
        self.chunk = (longest.saturating_sub(2) / 2).clamp(1, MAX_CHUNK);
        self.space = field(&self.call("get_my_kvsname", "my_kvsname")?, "kvsname")?.into();
        Ok(())
    }

    fn send(&mut self, request: &str) {
        self.link.outbox.push(format!("cmd={request}\n").into_bytes().into());
        self.link.outbox.drain();
    }

    fn call(&mut self, request: &str, reply: &str) -> Result<String> {
        self.send(request);
        self.reply(reply)
    }

    fn reply(&mut self, command: &str) -> Result<String> {
        let reply = self.reply_within(command, REPLY_TIMEOUT)?;
        reply.ok_or_else(|| error!("the launcher sent no PMI {command} within {REPLY_TIMEOUT:?}"))
    }

    fn reply_within(&mut self, command: &str, limit: Duration) -> Result<Option<String>> {
        let (inbox, started) = (&mut self.link.inbox, Instant::now());
        loop {
            if let Some(line) = inbox.line() {
                return checked(&String::from_utf8_lossy(line), command).map(Some);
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
            let Some(left) = limit.checked_sub(started.elapsed()) else { return Ok(None) };
            wait_for(inbox.fd(), PollFlags::POLLIN, Some(left.min(REPLY_TIMEOUT)));
        }
    }

    fn key(&self, round: u32, rank: u32, part: usize) -> String {
        format!("kvsname={} key=gasline-{round}-{rank}-{part}", self.space)
    }
}

impl Store for Pmi {
    fn publish(&mut self, round: u32, value: &[u8]) -> Result<()> {
        let parts = value.len().div_ceil(self.chunk);
        for (part, chunk) in value.chunks(self.chunk).enumerate() {
            let text = encode_part(chunk, part + 1 < parts);
            self.call(
                &format!("put {} value={text}", self.key(round, self.rank, part)),
                "put_result",
            )?;
        }
        self.send("barrier_in");
        Ok(())
    }

    fn fenced(&mut self, block: bool) -> Result<bool> {
        let limit = if block { Duration::MAX } else { Duration::ZERO };
        Ok(self.reply_within("barrier_out", limit)?.is_some())
    }

    fn fetch(&mut self, round: u32, rank: u32) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        for part in 0.. {
            let reply = self.call(&format!("get {}", self.key(round, rank, part)), "get_result")?;
            let (bytes, more) = decode_part(field(&reply, "value")?)
                .filter(|_| value.len() <= 2 * MAX_CONTRIBUTION)
                .ok_or_else(|| error!("the launcher gave a malformed value for rank {rank}"))?;
            value.extend(bytes);
            if !more {
                break;
            }
        }
        Ok(value)
    }

    fn is_lost(&mut self) -> bool {
        self.link.inbox.fill();
        self.link.inbox.is_closed()
    }

    fn finalize(&mut self) {
        let _ = self.call("finalize", "finalize_ack");
    }

    fn abort(&mut self, status: i32) {
        self.send(&format!("abort exitcode={status}"));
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

/// Hexadecimal, after `m` if more parts follow and `e` if not.
fn encode_part(bytes: &[u8], more: bool) -> String {
    let mut text = String::from(if more { "m" } else { "e" });
    bytes.iter().for_each(|byte| _ = write!(text, "{byte:02x}"));
    text
}

fn decode_part(text: &str) -> Option<(Vec<u8>, bool)> {
    let (mark, digits) = text.as_bytes().split_first()?;
    let (pairs @ [_, ..], []) = digits.as_chunks() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let bytes = pairs.iter().map(|&[high, low]| Some((digit(high)? * 16 + digit(low)?) as u8));
    b"em".contains(mark).then_some((bytes.collect::<Option<_>>()?, *mark == b'm'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    /// A client whose server has said `replies` and then hung up.
    fn client(replies: &[u8]) -> Pmi {
        let (near, mut far) = UnixStream::pair().unwrap();
        far.write_all(replies).unwrap();
        Pmi::new(Arc::new(near.into()))
    }

    #[test]
    fn a_value_is_joined_from_its_parts() {
        let replies = b"cmd=get_result rc=0 msg=success value=m00ff\ncmd=get_result value=e2a\n";
        assert_eq!(client(replies).fetch(1, 0), Ok(vec![0, 255, 42]));
    }

    #[test]
    fn refusals_and_endless_lines_are_errors() {
        let refusal = client(b"cmd=response_to_init rc=-1\n").start(0).unwrap_err();
        assert!(refusal.0.contains("rc=-1"), "{refusal}");
        assert!(client(&[b'x'; 2 * MAX_LINE]).start(0).unwrap_err().0.contains("over"));
        assert!(client(b"").fenced(true).unwrap_err().0.contains("closed"));
    }

    proptest! {
        #[test]
        fn parts_survive_encoding(bytes in vec(any::<u8>(), 1..400), more: bool) {
            prop_assert_eq!(decode_part(&encode_part(&bytes, more)), Some((bytes, more)));
        }

        #[test]
        fn any_replies_give_a_value_or_a_short_error(
            replies in "(cmd=get_result |cmd=|rc=-?[01] |value=[em]?|[0-9a-g]{1,3}|\n|.){0,30}",
        ) {
            match client(replies.as_bytes()).fetch(1, 0) {
                Ok(value) => prop_assert!(!value.is_empty() && replies.contains("value=e")),
                Err(refusal) => prop_assert!(refusal.0.len() < 800),
            }
        }
    }
}
