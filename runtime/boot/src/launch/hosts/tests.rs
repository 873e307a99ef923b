use gasline_env::Source;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn shown(hosts: Result<Hosts>) -> String {
    let show = |host: &Host| format!("{}:{}", host.name, host.slots);
    hosts
        .map_or_else(|why| why.0, |hosts| hosts.list.iter().map(show).collect::<Vec<_>>().join(" "))
}

fn file(text: &str) -> Result<Hosts> {
    Hosts::from_bytes(text.as_bytes(), "f")
}

fn allocated(variables: &str) -> Result<Hosts> {
    let value = |name: &str| {
        let mut pairs = variables.split(';').filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|pair| pair.0 == name).map(|pair| pair.1.into())
    };
    Hosts::allocated(&Source(&value))
}

fn counts(hosts: Result<Hosts>, ranks: Option<u32>, host_count: Option<u32>) -> Result<Vec<u32>> {
    Ok(hosts?.place(ranks, host_count)?.iter().map(|place| place.rank_count).collect())
}

#[test]
fn files_are_read_as_people_write_them() {
    let text = "\u{feff}# rack\r\na\r\n\r\n b:4 # big\nme@c\tslots = 2\rA\n::1\n[fe80::2%e0]:3";
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect::<Vec<_>>();
    for bytes in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        assert_eq!(shown(Hosts::from_bytes(&bytes, "f")), "a:2 b:4 me@c:2 ::1:1 fe80::2%e0:3");
    }
}

#[test]
fn files_are_read_as_other_tools_write_them() {
    for text in [
        "n1 slots=2 max-slots=4\nn2 max_slots=4 slots= 2",
        "n1 max-slots=2\nn2 np=2",
        "n1:2 ifhn=n1-ib\nn2:2 ifhn=n2-ib binding=user:0,1",
        "n1 2 all.q@n1 UNDEFINED\nn2 1 all.q@n2 0,0\nn2 1 long.q UNDEFINED",
        "n1 2 n2 2",
        "n[1-2] slots=2",
        "n[1,2]:1\nn1, n2",
    ] {
        assert_eq!(shown(file(text)), "n1:2 n2:2", "{text}");
    }
    assert_eq!(shown(file("a 2 me@b 3\nc user=you")), "a:2 me@b:3 you@c:1");
}

#[test]
fn ranges_expand_as_in_slurm() {
    for (list, wanted) in [
        ("node[01-02,07]-ib", "node01-ib:1 node02-ib:1 node07-ib:1"),
        ("n[9-10]:2,m [::1]:3", "n9:2 n10:2 m:1 ::1:3"),
        ("r[1-2]n[099-100]", "r1n099:1 r1n100:1 r2n099:1 r2n100:1"),
        ("1,2,a 2, b", "1:1 2:1 a:2 b:1"),
        ("n1 2 10.0.0.[1-2] 3", "n1:2 10.0.0.1:3 10.0.0.2:3"),
    ] {
        assert_eq!(shown(Hosts::from_list(list)), wanted);
    }
    for bad in ["n[1", "n1]", "n[]", "n[2-1]", "n[1-]", "n[a-b]", "n[[1]]", "n[+1]", "n[1,]"] {
        assert!(shown(Hosts::from_list(bad)).contains(" is not "), "{bad}");
    }
}

#[test]
fn a_range_past_the_limit_is_refused_before_it_is_expanded() {
    let many_lines = "n[1-1000000]\n".repeat(10_000);
    for text in
        ["n[0-18446744073709551615]", "a[1-9999]b[1-9999]c[1-9999]", "n[1-600000]:2", &many_lines]
    {
        assert_eq!(shown(file(text)), "the ranges in f expand past the limit of 1048576 ranks");
    }
}

#[test]
fn a_bad_line_is_named() {
    for line in [
        "a b",
        "a:0",
        "a 0",
        "a:x",
        "a:",
        ":4",
        "a slots=",
        "a cpus=2",
        "-oX",
        "a;b",
        "a:2:2",
        "slots=2",
        "a slots=3 max-slots=2",
        "a user=-oX",
    ] {
        let refusal = shown(file(&format!("ok\r\n\n{line}\n")));
        assert!(refusal.starts_with("f, line 3: "), "{line}: {refusal}");
    }
    assert!(file("# nothing\n").is_err());
    assert!(Hosts::from_file(Path::new("/dev/zero")).unwrap_err().0.contains("limit"));
}

#[test]
fn slots_fill_in_order_and_then_in_proportion() {
    let counts = |list, ranks, host_count| counts(Hosts::from_list(list), ranks, host_count);
    assert_eq!(counts("a,b", Some(5), None), Ok(vec![3, 2]));
    assert_eq!(counts("a:4,b:4", Some(3), None), Ok(vec![3]));
    assert_eq!(counts("a:1,b:3", Some(8), None), Ok(vec![2, 6]));
    assert_eq!(counts("a,b,a", None, None), Ok(vec![2, 1]));
    assert_eq!(counts("a:4,b:4,c", Some(4), Some(2)), Ok(vec![2, 2]));
    assert!(counts("a", Some(2), Some(2)).is_err() && counts("a", Some(0), None).is_err());
}

#[test]
fn max_slots_is_never_passed() {
    let hosts = file("a slots=2 max-slots=3\nb slots=1 max-slots=9");
    assert_eq!(counts(hosts.clone(), Some(9), None), Ok(vec![3, 6]));
    assert!(counts(hosts, Some(13), None).unwrap_err().0.contains("max-slots"));
}

#[test]
fn a_small_job_uses_every_host_of_an_allocation() {
    let hosts = allocated("LSB_MCPU_HOSTS=a 8 b 1 c 8");
    for (ranks, wanted) in [(2, &[1, 1][..]), (3, &[1, 1, 1]), (8, &[4, 1, 3]), (20, &[9, 2, 9])] {
        assert_eq!(counts(hosts.clone(), Some(ranks), None).unwrap(), wanted);
    }
}

#[test]
fn only_a_batch_system_names_this_host_loosely() {
    let (given, mut allocated) = (Hosts::default(), allocated("LSB_HOSTS=a").unwrap());
    allocated.set_slots(2);
    for (listed, own) in [("a", "a.site"), ("a.site", "a")] {
        assert!(allocated.is_own(listed, own) && !given.is_own(listed, own));
    }
    assert!(!allocated.is_own("a.one", "a.two"));
}

#[test]
fn slurm_gives_a_shell_its_job_and_a_task_its_step() {
    let job = "SLURM_JOB_NODELIST=n[1-3]; SLURM_JOB_CPUS_PER_NODE=8(x3)";
    let step = "SLURM_STEP_NODELIST=n[1-2]; SLURM_TASKS_PER_NODE=3,2";
    for (variables, wanted) in [
        ("SLURM_TASKS_PER_NODE=2(x2),1".into(), "n1:2 n2:2 n3:1"),
        (format!("{step}; SLURM_STEP_ID=0"), "n1:3 n2:2"),
        (format!("{step}; SLURM_STEP_ID=0; SLURM_PTY_PORT=1"), "n1:8 n2:8 n3:8"),
        (format!("{step}; SLURM_STEP_ID=4294967290"), "n1:8 n2:8 n3:8"),
        ("SLURM_STEP_NODELIST=n2; SLURM_STEP_ID=1; PBS_NODEFILE=/none".into(), ""),
        ("GASLINE_JOB=3:4:1".into(), ""),
    ] {
        assert_eq!(shown(allocated(&format!("{job}; {variables}"))), wanted, "{variables}");
    }
    let bad = shown(allocated(&format!("{job}; SLURM_TASKS_PER_NODE=2(x")));
    assert!(bad.starts_with("SLURM_TASKS_PER_NODE: "), "{bad}");
}

proptest! {
    #[test]
    fn any_file_is_refused_or_yields_safe_names(bytes in prop_oneof![
        vec(any::<u8>(), 0..64),
        "([a-c\\[\\]:%0-2 ,#=\r\n-]| slots=| user=){0,16}".prop_map(String::into_bytes),
    ]) {
        for Host { name, slots, .. } in Hosts::from_bytes(&bytes, "f").unwrap_or_default().list {
            prop_assert!(slots > 0 && !name.starts_with('-') && !name.contains([' ', '[', ',']));
        }
    }

    #[test]
    fn every_rank_is_placed_once(
        slots in vec((1..9u32, 0..40u32), 1..6),
        ranks in 1..99u32,
        is_allocation: bool,
    ) {
        let host = |&(slots, more)| Host { name: "h".into(), slots, max_slots: slots + more };
        let hosts = Hosts { list: slots.iter().map(host).collect(), is_allocation, ..Hosts::default() };
        match hosts.place(Some(ranks), None) {
            Ok(placed) => prop_assert!(placed.iter().flat_map(Place::ranks).eq(0..ranks)),
            Err(_) => prop_assert!(ranks > hosts.list.iter().map(|host| host.max_slots).sum()),
        }
    }
}
