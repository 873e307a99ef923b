use super::*;

/// A made-up job in which each rank gets from the next few, and every 500th is late to a barrier.
fn job(size: u32, name: &str) -> Profile {
    let group = Matrix::group_for(size);
    merge((0..size).map(|rank| {
        let is_late = rank % 500 == 1;
        let waiting = if is_late { 0.1 } else { 3.0 };
        let site = |line: u32, call: &str, kind, calls: u64, seconds| Site {
            place: format!("{name}:{line}"),
            call: call.into(),
            function: name.into(),
            kind,
            calls,
            bytes: 8 * calls,
            seconds,
            sizes: vec![Size { up_to: 8, calls }],
            ..Site::default()
        };
        let mut sites = vec![
            site(10, "gex_RMA_GetBlocking", Kind::BlockingGet, 1_000_000, 4.0),
            Site { waiting, ..site(20, "gex_Coll_BarrierNB", Kind::Collective, 10, waiting) },
            site(30, name, Kind::Handler, 5, 0.5),
        ];
        sites.push(site(100 + rank, "gex_RMA_PutNBI", Kind::Transfer, 1, 0.0));
        let columns = 0..size.div_ceil(group);
        let bytes = Vec::from_iter(columns.map(|to| 1 << 20 >> to.abs_diff(rank / group).min(20)));
        let times = Rank {
            host: name.into(),
            is_complete: true,
            seconds: 10.0,
            computing: 5.5 - waiting,
            communicating: 4.0,
            waiting,
            handling: 0.5,
        };
        let [program, conduit] = [name, "udp"].map(String::from);
        Snapshot { program, conduit, rank: times, sites, operations: bytes.clone(), bytes }
    }))
}

#[test]
fn the_findings_name_the_line_the_remedy_and_the_late_rank() {
    let lines = summary(&job(3, "a.c"));
    assert_eq!(
        lines[0],
        "3 ranks for 10.0 s: 35% computing, 40% communicating, 20% waiting, 5% handling"
    );
    assert!(lines[1].starts_with("3,000,000 calls of gex_RMA_GetBlocking at a.c:10, of 8 B each"));
    assert!(
        lines[1].contains("gex_RMA_GetNBI") && lines[2].contains("waiting for rank 1, late by")
    );
}

#[test]
fn the_page_of_a_large_job_is_small() {
    let profile = job(4096, "a.c");
    assert_eq!((profile.matrix.group, profile.matrix.bytes.len()), (32, 128));
    assert_eq!((profile.sites[1].late_ranks, profile.sites[1].late[0].rank), (9, 1));
    let html = page(&profile);
    assert!(html.len() < 2 << 20 && html.matches('<').count() < 20_000);
    assert!(profile.json().len() < 4 << 20);
}

#[test]
fn names_stay_text() {
    let profile = job(2, "<script>'\"&\u{1b}[2J");
    let html = page(&profile);
    assert!(!html.contains("<script") && html.contains("&lt;script&gt;&#39;&quot;&amp;"));
    assert!(!(html + &summary(&profile).concat()).contains('\u{1b}'));
}
