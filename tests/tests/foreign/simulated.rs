//! Real ranks under a simulated PMI launcher, which counts requests and ends at will.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use gasline_tests::{Job, Running};
use nix::sys::signal::{Signal, kill};

use crate::ranks;

/// A rank's process and its connection, which moves only while the test serves it.
struct Rank {
    process: Running,
    connection: BufReader<TcpStream>,
}

struct Launcher {
    ranks: Vec<Rank>,
    store: HashMap<String, String>,
    requests: usize,
}

impl Launcher {
    /// Starts the ranks, and serves them until they have passed their one barrier.
    fn start(size: usize, job: &Job) -> Self {
        let mut launcher = Self::connected(size, job);
        (0..size).for_each(|rank| while launcher.serve(rank) != "barrier_in" {});
        (0..size).for_each(|rank| launcher.reply(rank, "barrier_out"));
        (1..size).for_each(|rank| while !launcher.serve(rank).starts_with("get gasline-secret") {});
        launcher
    }

    fn connected(size: usize, job: &Job) -> Self {
        let start = |number: usize| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            listener.set_nonblocking(true).unwrap();
            let job = job.clone().env("PMI_PORT", listener.local_addr().unwrap().to_string());
            let (mut process, mut accepted) = (job.env("PMI_ID", number.to_string()).start(), None);
            process.wait_until(|_| {
                accepted = listener.accept().ok();
                accepted.is_some()
            });
            let (connection, _) = accepted.unwrap();
            connection.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
            Rank { process, connection: BufReader::new(connection) }
        };
        Self { ranks: (0..size).map(start).collect(), store: HashMap::new(), requests: 0 }
    }

    fn reply(&mut self, rank: usize, text: &str) {
        let connection = self.ranks[rank].connection.get_mut();
        connection.write_all(format!("cmd={text}\n").as_bytes()).unwrap();
    }

    /// Serves one request, and gives its command and key.
    fn serve(&mut self, rank: usize) -> String {
        let mut line = String::new();
        self.ranks[rank].connection.read_line(&mut line).unwrap();
        self.requests += 1;
        let fields: HashMap<_, _> =
            line.split_whitespace().filter_map(|it| it.split_once('=')).collect();
        let reply = match fields.get("cmd").copied().unwrap_or_default() {
            "initack" => {
                let size = self.ranks.len();
                format!("initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0")
            }
            "init" => "response_to_init rc=0".into(),
            "get_maxes" => "maxes vallen_max=1024".into(),
            "get_my_kvsname" => "my_kvsname kvsname=job".into(),
            "put" => {
                self.store.insert(fields["key"].into(), fields["value"].into());
                "put_result rc=0".into()
            }
            "get" => format!("get_result rc=0 value={}", self.store[fields["key"]]),
            "finalize" => "finalize_ack".into(),
            command @ ("barrier_in" | "abort") => return command.into(),
            _ => {
                panic!("rank {rank} sent {line:?}, and said {}", self.ranks[rank].process.stderr())
            }
        };
        self.reply(rank, &reply);
        fields.get("key").map_or(fields["cmd"].into(), |key| format!("{} {key}", fields["cmd"]))
    }
}

/// Runs `test` in a network that has no interface up but loopback, so that ranks listen on no other.
fn offline(test: impl FnOnce() + Send + 'static) {
    let thread = std::thread::spawn(|| {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET).unwrap();
        Job::bare("ip").args(["link", "set", "lo", "up"]).run().succeeded();
        test()
    });
    assert!(thread.join().is_ok());
}

#[test]
fn a_rank_makes_eight_requests_whatever_the_size_and_the_rounds() {
    offline(|| {
        for (size, parents) in [(3, 1), (35, 3)] {
            let job = ranks("attach 1M").env("GASLINE_PSHM_SIZE", "2").env("GASLINE_CHANNELS", "3");
            let mut launcher = Launcher::start(size, &job);
            (0..size).for_each(|rank| assert_eq!(launcher.serve(rank), "finalize"));
            // A parent puts its address. Rank 0 puts the secret too, and gets neither.
            assert_eq!(launcher.requests, 8 * size + parents - 1);
            for rank in launcher.ranks {
                rank.process.wait().succeeded().printed("attached", 1);
            }
        }
    });
}

/// A launcher may kill every rank as soon as one has failed.
#[test]
fn the_reason_is_printed_before_any_rank_leaves() {
    offline(|| {
        let mut launcher = Launcher::start(2, &ranks("refuse"));
        launcher.serve(0);
        let [bystander, failing] = <[Rank; 2]>::try_from(launcher.ranks).ok().unwrap();
        kill(failing.process.pid(), Signal::SIGKILL).unwrap();
        failing.process.wait().said_only(&["rank 1 on ", "no such conduit"]);
        bystander.process.wait().exited(7);
    });
}

#[test]
fn a_rank_whose_time_runs_out_while_it_connects_still_has_the_job_ended() {
    offline(|| {
        let job = ranks("hello").env("GASLINE_START_TIMEOUT", "0.001");
        let mut launcher = Launcher::connected(1, &job);
        std::thread::sleep(Duration::from_millis(100));
        (0..4).for_each(|_| _ = launcher.serve(0));
        let Rank { process, connection } = launcher.ranks.remove(0);
        let mut requests = connection.lines().map_while(Result::ok);
        assert!(requests.any(|line| line == "cmd=abort exitcode=1"));
        process.wait().exited(1).said_only(&["not every rank joined"]);
    });
}

#[test]
fn ranks_end_when_the_launcher_has_gone() {
    offline(|| {
        let mut launcher = Launcher::start(3, &ranks("hang"));
        launcher.ranks.iter_mut().for_each(|rank| rank.process.wait_for_output("up", 1));
        let processes: Vec<_> = launcher.ranks.into_iter().map(|rank| rank.process).collect();
        processes.into_iter().for_each(|process| _ = process.wait().exited(1));
    });
}

#[test]
fn a_report_crosses_a_tree_of_three_levels_and_names_a_stopped_rank() {
    offline(|| {
        let mut launcher = Launcher::start(19, &ranks("hang"));
        launcher.ranks.iter_mut().for_each(|rank| rank.process.wait_for_output("up", 1));
        let pid = |rank: usize| launcher.ranks[rank].process.pid();
        let (stopped, asked) = (pid(5), pid(17));
        kill(stopped, Signal::SIGSTOP).unwrap();
        launcher.ranks[0].process.wait_until(|root| {
            kill(asked, Signal::SIGUSR1).unwrap();
            let report = root.stderr();
            report.contains("  rank 5: no answer") && report.contains("  rank 18: has not started")
        });
    });
}
