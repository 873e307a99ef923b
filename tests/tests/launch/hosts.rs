//! Starting on other hosts.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use gasline_tests::{Job, Scratch};
use nix::sys::signal::{Signal, kill};

use crate::start::all_said_hello;
use crate::{LOCAL_RSH, bare, on_two_hosts, ranks, script, shell};

const AWKWARD: &str = "a b 'c' \"d\" $e `f` \\ *\n;g\t";

#[test]
fn a_host_file_places_ranks_with_one_connection_to_each_host() {
    let scratch = Scratch::default();
    let file = scratch.file("hosts", "\u{feff}a slots=2\r\n# spare\r\nb:2\r\na\r\n");
    let rsh = r#"sh -c 'echo Welcome to $0; printf "no newline"; exec sh -c "$1"'"#;
    let ended = ranks(5, "hello").flags(["--rsh", rsh, "--hostfile"]).flags([&file]).run();
    all_said_hello(&ended, 5);
    ended.printed("2 of 5 on a", 1).printed("on a", 3).printed("on b", 2);
    ended.said(&["Welcome to a"]).said(&["Welcome to b"]);

    let spread = ranks(4, "hello").flags(["--rsh", LOCAL_RSH, "--hosts", "a:9,b:9,c", "-N", "2"]);
    spread.run().succeeded().printed("on a", 2).printed("on b", 2);
    let file = scratch.file("hosts", "a\nb cpus=2\n");
    ranks(2, "hello").flags(["--hostfile"]).flags([file]).run().exited(2).said_only(&["line 2"]);
}

#[test]
fn every_batch_system_gives_its_hosts() {
    let scratch = Scratch::default();
    let file = |name, text| scratch.file(name, text).into_os_string();
    let by_slot = file("by-slot", "a\na\na\nb\n");
    let by_host = file("by-host", "a 3 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n");
    for (name, value) in [
        ("PBS_NODEFILE", by_slot.clone()),
        ("LSB_DJOB_HOSTFILE", by_slot.clone()),
        ("LSB_MCPU_HOSTS", "a 3 b 1 ".into()),
        ("LSB_HOSTS", "a a a b".into()),
        ("PE_HOSTFILE", by_host),
        ("OAR_NODEFILE", by_slot),
    ] {
        let within = |job: Job| job.env(name, &value).env("GASLINE_RSH", LOCAL_RSH).run();
        within(shell("$gasline run $ranks hello")).printed("of 4 on a", 3).printed("of 4 on b", 1);
        within(bare("hello").under_gasnet("gasnetrun_ofi", "-n 2")).printed("1 of 2 on b", 1);
        within(ranks(2, "hello").flags(["--hosts", "c[1-2]"])).printed("1 of 2 on c2", 1);
    }
    ranks(2, "hello")
        .env("PBS_NODEFILE", "/none")
        .run()
        .exited(2)
        .said_only(&["PBS_NODEFILE", "/none"]);
    let mixed = ranks(1, "hello").env("SLURM_JOB_NODELIST", "localhost").env("SLURM_HET_SIZE", "2");
    mixed.run().succeeded().said_only(&["warning", "heterogeneous"]);
    let by_ppn = shell("$gasline run --ppn 2 $ranks hello").env("GASLINE_RSH", LOCAL_RSH);
    by_ppn.env("LSB_HOSTS", "a b").run().printed("of 4 on b", 2);
}

#[test]
fn flags_may_be_written_as_for_mpirun() {
    let scratch = Scratch::default();
    scratch.file("-np", "a:2\nb:2\n");
    for flags in [
        "-np 4 -host a,b --bind-to none --allow-run-as-root",
        "-x A=1 -ppn 2 -hosts=a,b -oversubscribe",
        "-ln 4 -hostfile ./-np",
        "-n4 -machinefile=-np --",
    ] {
        let job = shell(&format!("$gasline run {flags} echo -np -host")).directory(scratch.path());
        job.env("GASLINE_RSH", LOCAL_RSH)
            .run()
            .succeeded()
            .printed("-np -host\n", 4)
            .printed("--", 0);
    }
}

#[test]
fn arguments_variables_and_directory_arrive_intact() {
    let scratch = Scratch::default();
    let directory = scratch.path().join(AWKWARD);
    std::fs::create_dir(&directory).unwrap();
    let check = r#"printf '%s|' "$1" "$2" "$INHERITED" "$GIVEN" "$DISPLAY" "${SSH_TTY-none}$SLINGSHOT_VNIS" "$(pwd -P)" \
        "$(printf %s "$3" | od -An -tx1)" | tr '\n' N"#;
    let job =
        script(2, check).args([AWKWARD, ""]).arg(OsStr::from_bytes(b"\xff")).directory(&directory);
    let job = job
        .env("INHERITED", AWKWARD)
        .env("DISPLAY", ":7")
        .env("SLINGSHOT_VNIS", "7")
        .env("SSH_TTY", "/dev/pts/9");
    let ended =
        on_two_hosts(job).flags(["-x", &format!("GIVEN=={AWKWARD}"), "-x", "DISPLAY"]).run();
    let wanted = format!("{AWKWARD}||{AWKWARD}|={AWKWARD}|:7|none|{}| ff|", directory.display());
    ended.succeeded().printed(&wanted.replace('\n', "N"), 2);
}

#[test]
fn a_host_that_does_not_start_is_named() {
    let with = |fault: &str| {
        let rsh = format!(r#"sh -c 'test $0 = b && {{ {fault}; }}; exec sh -c "$1"'"#);
        ranks(4, "hello").flags(["--hosts", "a,b", "--rsh", &rsh])
    };
    let refused = with("echo refused >&2; exit 255").run();
    refused.exited(1).said(&["refused"]).said(&["ranks 2-3 on b", "255"]);
    with("exec </dev/null").run().exited(1).said(&["ranks 2-3 on b"]).said(&["standard input"]);
    with("cat /dev/zero").run().exited(1).said(&["ranks 2-3 on b", "greeting"]);
    let hung = with("sleep 1000").env("GASLINE_HOST_TIMEOUT", "3").run();
    hung.exited(1).said_only(&["ranks 2-3 on b", "no answer"]);
}

#[test]
fn a_suspended_launcher_and_busy_ranks_are_not_taken_for_lost() {
    let job = on_two_hosts(script(2, r#"echo up; sleep 5; exec "$0" hello"#));
    let mut job = job.env("GASLINE_HOST_TIMEOUT", "3").start();
    job.wait_for_output("up", 2);
    kill(job.pid(), Signal::SIGTSTP).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(4500));
    kill(job.pid(), Signal::SIGCONT).unwrap();
    all_said_hello(&job.wait(), 2);
}

/// Runs `commands` beside an sshd on 127.0.0.x, which `$ssh` reaches, in namespaces of their own.
fn with_sshd(scratch: &Scratch, commands: &str) -> Job {
    let setup = r#"set -e
        mount -t tmpfs none /run; mkdir /run/sshd
        ssh-keygen -q -t ed25519 -N '' -f key
        /usr/sbin/sshd -D -f /dev/null -h $PWD/key -o PidFile=none -o StrictModes=no \
            -o AuthorizedKeysFile=$PWD/key.pub -o AcceptEnv=GASLINE_TEST_JOB &
        trap "kill $!" EXIT
        ssh="ssh -F none -i key -o BatchMode=yes -o StrictHostKeyChecking=no -o LogLevel=error \
            -o UserKnownHostsFile=/dev/null -o SendEnv=GASLINE_TEST_JOB"
        until ss -Hltn | grep -q :22; do sleep 0.02; done
        "#;
    shell(&format!("{setup}{commands}")).offline().directory(scratch.path())
}

#[test]
fn a_real_sshd_starts_ranks() {
    let run = r#"$gasline run -n 4 --hosts 127.0.0.2,127.0.0.3 --rsh "$ssh" \
        sh -c 'test "$1" = "$AWKWARD" -a -n "$SSH_CONNECTION" -a -f key && $ranks hello' sh "$AWKWARD""#;
    let ended = with_sshd(&Scratch::default(), run).env("AWKWARD", AWKWARD).run();
    all_said_hello(ended.printed("on 127.0.0.3", 2), 4);
}

#[test]
fn a_host_that_is_cut_off_is_named_and_cleans_up_after_itself() {
    let run = r#"GASLINE_HOST_TIMEOUT=6 $gasline run -n 2 --hosts localhost,127.0.0.3 --rsh "$ssh" \
            sh -c 'echo $$ >pid$GASLINE_RANK; exec sleep 1000' & job=$!
        until test -s pid0 -a -s pid1 || ! kill -0 $job; do sleep 0.02; done
        nft 'table inet cut { chain in { type filter hook input priority 0; ip daddr 127.0.0.3 drop; ip saddr 127.0.0.3 drop; }; }'
        wait $job || status=$?
        while kill -0 $(cat pid1) 2>/dev/null; do sleep 0.1; done
        # The server's own process would wait on the dead connection.
        nft flush ruleset
        exit $status"#;
    with_sshd(&Scratch::default(), run).run().exited(1).said(&["lost rank 1 on 127.0.0.3"]);
}
