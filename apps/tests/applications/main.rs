//! Each application checks its own answer. Here they run on each conduit that needs no adapter.

mod small;

use std::path::PathBuf;

use gasline::{Test, World};
use gasline_cli::applications::{bfs, heat, options};

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

#[test]
fn on_smp() {
    for ranks in [1, 3] {
        Test::new(ranks).env("GASLINE_CONDUIT", "smp").run(small::all);
    }
}

#[test]
fn on_networks() {
    for (conduit, ranks, sharing) in [("udp", 3, "1"), ("udp", 5, "2"), ("ofi", 3, "1")] {
        let test = Test::new(ranks).env("GASLINE_CONDUIT", conduit).env("GASLINE_IFACE", "lo");
        test.env("GASLINE_PSHM_SIZE", sharing).run(small::all);
    }
}

#[test]
fn bfs_reads_an_edge_list() {
    let from_file = |world: &World, text: &str, root| {
        let path = scratch("edges.txt");
        if world.rank() == 0 {
            std::fs::write(&path, text)?;
        }
        bfs::run(world, &bfs::Options { edges: Some(path), root, ..options("") })
    };
    gasline::test(3, |world| {
        let text = "# a path and an island\n10 20\n20 30\n30 9000000000\n7 8\n";
        assert!(from_file(world, text, None)?.summary.ends_with("4 of 6 vertices, to depth 3"));
        assert!(from_file(world, text, Some(8))?.summary.ends_with("2 of 6 vertices, to depth 1"));
        Ok(())
    });
    Test::new(2).fails_with("edges.txt: line 2: \"x\"", |world| {
        from_file(world, "1 2\n2 x\n", None).map(drop)
    });
}

#[test]
fn heat_draws_the_plate() {
    let path = scratch("heat.png");
    gasline::test(2, |world| {
        let options = options("--size 40 --steps 0");
        heat::run(world, &heat::Options { picture: Some(path.clone()), ..options }).map(drop)
    });
    let file = std::io::BufReader::new(std::fs::File::open(&path).unwrap());
    let mut pixels = [0; 40 * 40 * 3];
    png::Decoder::new(file).read_info().unwrap().next_frame(&mut pixels).unwrap();
    std::fs::remove_file(path).unwrap();
    let (corner, centre) = (&pixels[..3], &pixels[3 * (20 * 40 + 20)..][..3]);
    assert_eq!((corner, centre), (&[0; 3][..], &[255; 3][..]));
}
