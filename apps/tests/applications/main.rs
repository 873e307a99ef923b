//! Each application checks its own answer. Here they run on each conduit that needs no adapter.

mod profile;
mod small;

use std::io::Write;
use std::path::PathBuf;

use gasline::{Test, World};
use gasline_cli::applications::*;
use nix::sys::resource::{Resource, setrlimit};

use self::small::with_file;

fn scratch(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name)
}

#[test]
fn on_smp() {
    for ranks in [1, 3] {
        Test::new(ranks).env("GASLINE_CONDUIT", "smp").run(small::all);
    }
}

fn on_network(conduit: &str, ranks: u32, sharing: &str) {
    let test = Test::new(ranks).env("GASLINE_CONDUIT", conduit).env("GASLINE_IFACE", "lo");
    test.env("GASLINE_PSHM_SIZE", sharing).run(small::all);
}

#[test]
fn on_udp() {
    on_network("udp", 3, "1");
    on_network("udp", 5, "2");
}

#[test]
fn on_ofi() {
    on_network("ofi", 3, "1");
}

#[test]
fn bfs_reads_an_edge_list() {
    let from_file = |world: &World, text: &str, root| {
        with_file(world, ("edges.txt", text.as_bytes()), |path| {
            bfs::run(world, &bfs::Options { edges: Some(path), root, ..options("") })
        })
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
fn uts_shares_its_work_with_no_progress_thread() {
    let test = Test::new(3).env("GASLINE_CONDUIT", "udp").env("GASLINE_IFACE", "lo");
    test.env("GASLINE_NO_PSHM", "1").env("GASLINE_PROGRESS", "off").run(|world| {
        let outcome = uts::run(world, &options("--roots 3000 --probability 0"))?;
        assert!(outcome.work == 3001 && outcome.summary.contains("3000 leaves, to depth 1"));
        Ok(())
    });
}

#[test]
fn kmers_reads_a_packed_file() {
    gasline::test(3, |world| {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        // AAC is there twice, and once more as GTT. The others are ACA, CAA and ACG.
        packer.write_all(b">one\nAACA\nAC\n>two\nGTTNACG\n")?;
        let outcome = with_file(world, ("reads.fa.gz", &packer.finish()?), |path| {
            kmers::run(world, &kmers::Options { file: Some(path), ..options("-k 3") })
        })?;
        let expected = "4 distinct 3-mers, 3 seen once; the commonest is AAC, with a count of 3";
        assert_eq!((&outcome.summary[..], outcome.work), (expected, 6));
        Ok(())
    });
}

#[test]
fn problems_that_cannot_be_solved_are_refused() {
    gasline::test(1, |world| {
        let text = b"%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 1\n2 2 1\n2 1 -3";
        let indefinite = with_file(world, ("saddle.mtx", text), |path| {
            cg::run(world, &cg::Options { matrix: Some(path), ..options("") })
        });
        assert!(indefinite.unwrap_err().to_string().contains("not positive definite"));
        let hurried = cg::run(world, &options("--size 9 --iterations 2"));
        assert!(hurried.unwrap_err().to_string().contains("more --iterations than 2"));
        let endless = uts::run(world, &options("--probability 0.125"));
        assert!(endless.unwrap_err().to_string().contains("below 1/8"));

        // A lone rank's segment counts towards the limit.
        let status = std::fs::read_to_string("/proc/self/status")?;
        let used = status.lines().find_map(|line| line.strip_prefix("VmData:")).unwrap();
        let limit = gasline_boot::parse_size(used)? + (256 << 20);
        setrlimit(Resource::RLIMIT_DATA, limit, limit)?;
        for outcome in [
            bfs::run(world, &options("--scale 22")),
            cg::run(world, &options("--size 400")),
            gups::run(world, &options("--log-size 26")),
            heat::run(world, &options("--size 8000")),
            histogram::run(world, &options("--bins 60000000")),
            index_gather::run(world, &options("--reads 60000000")),
            kmers::run(world, &options("--reads 4000000")),
            sort::run(world, &options("--keys 60000000")),
        ] {
            assert!(outcome.unwrap_err().to_string().contains("or run with more memory"));
        }
        Ok(())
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
    let corner = &pixels[..3];
    let centre = &pixels[3 * (20 * 40 + 20)..][..3];
    assert_eq!((corner, centre), (&[0; 3][..], &[255; 3][..]));
}
