//! Standard input and output.

use crate::{LOCAL_RSH, on_two_hosts, script, shell};

#[test]
fn output_arrives_in_whole_lines() {
    // Short lines in slow pieces, lines longer than a pipe, and a last one with no newline.
    let writer = r#"r=$GASLINE_RANK
        for i in 1 2 3; do printf $r; sleep 0.02; echo $r; printf $r >&2; echo $r >&2; done
        head -c 1500000 /dev/zero | tr '\0' $r | fold -w 300000"#;
    for job in [script(4, writer), on_two_hosts(script(4, writer))] {
        let ended = job.run();
        for (text, lengths) in [
            (&ended.stdout, &[2, 2, 2, 300000, 300000, 300000, 300000, 300000][..]),
            (&ended.stderr, &[2; 3]),
        ] {
            for rank in ['0', '1', '2', '3'] {
                let own = text.lines().filter(|line| line.chars().all(|c| c == rank));
                assert_eq!(own.map(str::len).collect::<Vec<_>>(), lengths);
            }
        }
        ended.succeeded();
    }
}

#[test]
fn a_pipeline_that_waits_for_itself_is_not_taken_for_a_prompt() {
    let writer = "if test $GASLINE_RANK = 0; then printf a; sleep 0.4 | cat; echo b; else sleep 0.2; echo c; fi";
    script(2, writer).run().succeeded().printed("ab\n", 1);
}

#[test]
fn input_goes_to_rank_0_alone() {
    let counter = script(3, "echo $GASLINE_RANK read $(wc -c)").input(vec![b'x'; 1 << 20]);
    for job in [counter.clone(), on_two_hosts(counter)] {
        job.run().succeeded().printed("0 read 1048576\n", 1).printed(" read 0\n", 2);
    }
    on_two_hosts(script(2, "true")).input(vec![0; 4 << 20]).run().succeeded();
}

#[test]
fn a_reader_that_stops_ends_the_job_quietly() {
    let ended = shell("$gasline run -n 4 yes | head -1").run();
    ended.exited(141).printed("y\n", 1).check(ended.stderr.is_empty(), "complained");
}

#[test]
fn a_slow_reader_gets_everything_and_holds_the_ranks_back() {
    shell("$gasline run -n 4 seq 300000 | (sleep 1; wc -l)")
        .run()
        .succeeded()
        .printed("1200000", 1);
    let held =
        "$gasline run -n 1 --timeout 0.5 sh -c 'head -c 200M /dev/zero; echo done >&2' | sleep 2";
    let ended = shell(held).run();
    ended.exited(124).said(&["timed out"]).check(!ended.stderr.contains("done"), "kept 200 MiB");
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    shell("$gasline run -n 2 echo hi >/dev/full").run().exited(1).said_only(&["No space left"]);
}

#[test]
fn labels_start_each_line_with_its_rank() {
    let writer = r"printf 'a\n\nb'; sleep 0.1; echo c; echo wrong >&2; printf last";
    let alone = script(1, writer).flags(["--label"]).run();
    assert_eq!((&*alone.stdout, &*alone.stderr), ("0: a\n0: \n0: bc\n0: last", "0: wrong\n"));
    let ended = on_two_hosts(script(3, writer)).flags(["--label"]).run();
    for rank in 0..3 {
        ended.printed(&format!("{rank}: bc\n"), 1).said(&[&format!("{rank}: wrong")]);
    }
}

#[test]
fn input_can_go_to_another_rank_or_be_left_for_the_shell() {
    let run = |stdin: &str, hosts: &str| {
        let job = format!(
            "$gasline run -n 2 --stdin {stdin} {hosts} sh -c 'echo $GASLINE_RANK got $(cat)'"
        );
        shell(&format!("seq 3 | while read line; do echo turn; {job}; done"))
            .env("rsh", LOCAL_RSH)
            .run()
    };
    for hosts in ["", r#"--hosts a,b --rsh "$rsh""#] {
        run("none", hosts).succeeded().printed("turn", 3).printed(" got\n", 6);
        run("1", hosts).succeeded().printed("turn", 1).printed("1 got 2 3\n", 1);
    }
    script(2, "true").flags(["--stdin", "2"]).run().exited(2).said_only(&["--stdin 2"]);
}
