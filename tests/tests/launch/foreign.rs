//! Starting under other launchers.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use gasline_tests::Running;
use nix::sys::signal::{Signal, kill};

use crate::start::all_said_hello;
use crate::{bare, hydra, mpirun, offline};

#[test]
fn hydra_starts_ranks() {
    all_said_hello(&hydra(5, bare("hello")).run(), 5);
    let by_port =
        bare("hello").under(["mpiexec.hydra", "-pmi-port", "-hosts", "127.0.0.1", "-n", "3"]);
    all_said_hello(&offline(by_port).run(), 3);
}

#[test]
fn mpirun_starts_ranks() {
    all_said_hello(&mpirun(5, bare("hello")).run(), 5);
}

#[test]
fn a_ranks_child_is_a_job_of_its_own() {
    for launcher in [hydra, mpirun] {
        launcher(2, bare("parent")).run().succeeded().printed("rank 0 of 1 ", 2);
    }
}

#[test]
fn a_failure_at_start_up_is_told_once() {
    for launcher in [hydra, mpirun] {
        launcher(4, bare("refuse")).run().exited(7).said(&["no such conduit"]);
    }
}

/// One of two ranks under a simulated PMI launcher. It moves only while the test serves it.
struct PmiRank {
    number: u32,
    process: Running,
    connection: BufReader<TcpStream>,
}

impl PmiRank {
    fn start(number: u32, action: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let job = bare(action).env("PMI_PORT", listener.local_addr().unwrap().to_string());
        let (mut process, mut accepted) = (job.env("PMI_ID", number.to_string()).start(), None);
        process.wait_until(|_| {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        let (connection, _) = accepted.unwrap();
        connection.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self { number, process, connection: BufReader::new(connection) }
    }

    fn reply(&mut self, text: &str) {
        self.connection.get_mut().write_all(format!("cmd={text}\n").as_bytes()).unwrap();
    }

    /// Serves requests. True when the rank has entered a barrier, and false when it is leaving.
    fn reaches_barrier(&mut self, store: &mut HashMap<String, String>) -> bool {
        loop {
            let mut line = String::new();
            self.connection.read_line(&mut line).unwrap();
            let fields: HashMap<_, _> =
                line.split_whitespace().filter_map(|word| word.split_once('=')).collect();
            let reply = match fields["cmd"] {
                "initack" => {
                    let rank = self.number;
                    format!("initack\ncmd=set size=2\ncmd=set rank={rank}\ncmd=set debug=0")
                }
                "init" => "response_to_init rc=0".into(),
                "get_maxes" => "maxes vallen_max=1024".into(),
                "get_my_kvsname" => "my_kvsname kvsname=job".into(),
                "put" => {
                    store.insert(fields["key"].into(), fields["value"].into());
                    "put_result rc=0".into()
                }
                "get" => format!("get_result rc=0 value={}", store[fields["key"]]),
                "barrier_in" => return true,
                "finalize" => {
                    self.reply("finalize_ack");
                    return false;
                }
                _ => panic!("rank {} sent {line}", self.number),
            };
            self.reply(&reply);
        }
    }
}

/// A launcher may kill every rank as soon as one has failed. Here the rank that knows the reason
/// is always the later to leave a barrier.
#[test]
fn the_reason_is_printed_before_any_rank_leaves() {
    let [mut bystander, mut failing] = [0, 1].map(|number| PmiRank::start(number, "refuse"));
    let store = &mut HashMap::new();
    assert!(bystander.reaches_barrier(store) && failing.reaches_barrier(store));
    bystander.reply("barrier_out");
    while bystander.reaches_barrier(store) {
        failing.reply("barrier_out");
        assert!(failing.reaches_barrier(store));
        bystander.reply("barrier_out");
    }
    kill(failing.process.pid(), Signal::SIGKILL).unwrap();
    failing.process.wait().said_only(&["rank 1 on ", "no such conduit"]);
    bystander.process.wait().exited(7);
}
