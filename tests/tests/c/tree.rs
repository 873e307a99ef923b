//! `make gasnet-tree`, used as Chapel and UPC++ use GASNet's source.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gasline_tests::{Job, Scratch, c_library, launcher};

use crate::install::{STRICT, run, source};

/// The source, unpacked from the tarball. Its place is fixed, so that its build can be reused.
static TREE: LazyLock<PathBuf> = LazyLock::new(|| {
    let place = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let tree = place.join("gasnet-tree");
    run(make(&source("")).arg("gasnet-tree").env("GASNET_TREE", &tree));
    std::fs::remove_dir_all(&tree).unwrap();
    run(Command::new("tar").args(["-xf", "gasnet-tree.tar.gz"]).current_dir(place));
    tree
});

pub fn make(directory: &Path) -> Command {
    let mut command = Command::new("make");
    command.arg("-s").current_dir(directory).env_remove("MAKEFLAGS").env_remove("DESTDIR");
    command
}

/// A home for cargo that has no registry, to show that the tree needs none, and that turns off
/// optimising, which would take minutes.
static CARGO_HOME: LazyLock<PathBuf> = LazyLock::new(|| {
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("empty-cargo-home");
    let settings = r#"
        [profile]
        release = { opt-level = 0, lto = "off", codegen-units = 16 }
        [profile.c-library]
        opt-level = 0
        lto = "off"
        package = { "*".opt-level = 0, gasline-boot.opt-level = 0 }"#;
    std::fs::create_dir_all(&home).unwrap();
    std::fs::write(home.join("config.toml"), settings).unwrap();
    home
});

fn build(directory: &Path, goal: &str) {
    let place = Path::new(env!("CARGO_TARGET_TMPDIR"));
    run(make(directory)
        .args(goal.split(' '))
        .env("CARGO_HOME", &*CARGO_HOME)
        .env("CARGO_TARGET_DIR", place.join("gasnet-tree-build")));
}

fn configure(directory: &Path, options: &str) -> Job {
    Job::bare(TREE.join("configure")).args(options.split_whitespace()).directory(directory)
}

/// Builds a small client with a Makefile fragment, if the macros pass these `checks`.
pub fn hello(fragment: PathBuf, scratch: &Scratch, checks: &str) -> PathBuf {
    let text = format!(
        r#"#include <gasnet.h>
        _Static_assert({checks}, "it is not as configured");
        int main(int argc, char **argv) {{
          if (gasnet_init(&argc, &argv) != GASNET_OK) return 1;
          printf("room for %ld\n", (long)gasnet_getMaxLocalSegmentSize());
          if (getenv("GASLINE_STRICT")) printf("strict is %s\n", getenv("GASLINE_STRICT"));
          return gasnet_barrier(0, 0);
        }}"#
    );
    scratch.file("hello.c", text);
    let rule = "hello: ; $(GASNET_CC) $(GASNET_CPPFLAGS) $(STRICT) $(GASNET_LDFLAGS) hello.c \
                $(GASNET_LIBS) -o $@";
    scratch.file("Makefile", format!("include {}\n{rule}", fragment.display()));
    run(make(scratch.path()).env("STRICT", STRICT.join(" ")));
    scratch.path().join("hello")
}

#[test]
fn it_builds_and_installs_as_chapel_asks() {
    let (directory, client) = (Scratch::default(), Scratch::default());
    let (directory, prefix) = (directory.path(), client.path().join("install"));
    run(Command::new("./Bootstrap").arg("-T").current_dir(&*TREE));
    let options = "--enable-segment-everything --disable-auto-conduit-detect --enable-udp \
                   --disable-pshm --disable-hwloc --disable-seq --enable-par --disable-parsync \
                   -with-mpi-cc=mpicc --enable-segment-everything CC=gcc MPI_CC=mpicc --prefix";
    let spawn = "--with-gasnet-cspawn-cmd=sh -c 'echo \"spawn\"ed %N'; exit 7";
    let ended = configure(directory, options).arg(&prefix).arg(spawn).run();
    ended.succeeded().said_only(&["warning", "MPI_CC=mpicc is ignored"]);
    build(directory, "all");
    build(&directory.join("other/amudp"), "amudprun-host");
    std::fs::rename(directory.join("other/amudp/amudprun-host"), directory.join("run")).unwrap();
    build(directory, "install");

    assert!(prefix.join("lib/pkgconfig/gasnet-udp-par.pc").exists());
    for absent in ["lib/pkgconfig/gasnet-udp-seq.pc", "include/smp-conduit"] {
        assert!(!prefix.join(absent).exists(), "{absent} was disabled");
    }
    let fragment = prefix.join("include/udp-conduit/udp-par.mak");
    let hello = hello(fragment, &client, "GASNET_SEGMENT_EVERYTHING && !GASNET_PSHM");
    for launcher in [prefix.join("bin/amudprun"), directory.join("run")] {
        let job = Job::bare(&hello).under([launcher]).flags(["-np", "2"]);
        let ended = job.clone().env("GASNET_SPAWNFN", "L").run();
        ended.succeeded().printed("room for -1", 2).printed("strict", 0);
        job.env("GASNET_SPAWNFN", "C").run().printed("spawned 2", 1);
    }
}

#[test]
fn its_build_directory_serves_as_upcxx_asks() {
    let (directory, client) = (Scratch::default(), Scratch::default());
    for marker in ["gasnet.h", "gasnetex.h", "gasnet_config.h.in"] {
        assert!(TREE.join(marker).is_file(), "there is no {marker}");
    }
    let specification = std::fs::read_to_string(TREE.join("docs/GASNet-EX.txt")).unwrap();
    assert!(specification.contains("GEX_SPEC_VERSION_MINOR 19"));
    let options = "--disable-parsync --enable-seq --enable-par --enable-pthreads --enable-smp \
                   --disable-segment-everything --enable-debug --with-cc=cc --with-max-segsize=3MB/P";
    configure(directory.path(), options).run().succeeded();
    let (conduit, staged) = (directory.path().join("smp-conduit"), client.path().join("staged"));
    build(&conduit, "smp-seq.mak seq");
    build(directory.path(), &format!("install prefix=/opt/x DESTDIR={}", staged.display()));
    assert!(staged.join("opt/x/lib/libgasnet-ibv-par.a").exists());

    directory.file("template", "@CONDUITS@; @CC_FAMILY@; @CXX_SUBFAMILY@@EXESUFFIX@.");
    let mut status = Command::new("./config.status");
    run(status.env("CONFIG_FILES", "filled:template").current_dir(directory.path()));
    let filled = std::fs::read_to_string(directory.path().join("filled")).unwrap();
    assert_eq!(filled, "smp udp ibv; GNU; .");

    let hello = hello(conduit.join("smp-seq.mak"), &client, "GASNET_DEBUG && GASNET_SEGMENT_FAST");
    let job = Job::bare(&hello).env("GASNET_PSHM_NODES", "2");
    job.clone().run().succeeded().printed("room for 3145728", 2);
    job.env("GASNET_MAX_SEGSIZE", "4MB/P").run().succeeded().printed("room for 4194304", 2);
}

#[test]
fn an_option_is_obeyed_or_draws_one_warning() {
    let directory = Scratch::default();
    let options = "--disable-pshm --disable-pthreads --with-smp-spawner=mpi LIBS=-lutil --disable-pmi \
                   --with-ofi-home=/a OFI_HOME=/a --enable-hwloc --disable-ibv-odp --enable-mmap";
    let job = configure(directory.path(), options).arg("PMIRUN_CMD=my-srun -n %N %C");
    let ended = job.env("MPIRUN_CMD", "my-mpirun -np %N %C").run();
    ended
        .succeeded()
        .printed("models seq;", 1)
        .check(ended.stderr.lines().count() == 3, "said more");
    for ignored in ["--disable-pmi", "OFI_HOME", "--enable-hwloc"] {
        ended.said(&["warning", ignored, "is ignored"]);
    }

    // Installing the library that is built already saves building another.
    let prefix = directory.path().join("installed");
    let mut install = Command::new(source("ffi/install"));
    install.env("CONFIGURED", directory.path().join("config.settings")).env_remove("DESTDIR");
    run(install.arg(&prefix).arg(launcher()).arg(c_library()));
    let fragment = prefix.join("include/udp-conduit/udp-seq.mak");
    assert!(std::fs::read_to_string(&fragment).unwrap().contains("-lrt -lutil\n"));
    let client = Scratch::default();
    let hello = hello(fragment, &client, "GASNET_SEGMENT_FAST && !GASNET_PSHM");
    let ended = Job::new(2, hello).env("GASLINE_LOG", "debug").run();
    ended.succeeded().check(ended.stderr.matches("neighbours=1").count() == 2, "shared memory");
    for (name, flags, command) in [
        ("gasnetrun_ibv", "-t -n 2 -spawner=pmi true", "my-srun -n 2"),
        ("gasnetrun_smp", "-t -n 2 true", "my-mpirun -np 2"),
    ] {
        Job::bare(prefix.join("bin").join(name)).args(flags.split(' ')).run().printed(command, 1);
    }
}

#[test]
fn configurations_that_share_a_cargo_directory_each_install_their_own_library() {
    let [first, second] = ["CFLAGS=-O0", "CFLAGS=-O2"].map(|options| {
        let directory = Scratch::default();
        configure(directory.path(), options).run().succeeded();
        build(directory.path(), "all");
        directory
    });
    let prefix = first.path().join("installed");
    build(first.path(), &format!("install prefix={}", prefix.display()));
    let library = |root: &Path| std::fs::read(root.join("lib/libgasline.a")).unwrap();
    assert!(library(first.path()) != library(second.path()), "CFLAGS had no effect");
    assert!(library(&prefix) == library(first.path()), "another configuration's was installed");
}

#[test]
fn an_option_that_cannot_be_honoured_is_an_error() {
    let directory = Scratch::default();
    let cases: [(&str, &[&str]); _] = [
        ("--enable-ucx", &["cannot honour --enable-ucx", "smp, udp, ofi and ibv"]),
        ("--enable-kind-ze", &["--enable-kind-ze", "CUDA"]),
        ("--enable-aligned-segments", &["--enable-aligned-segments"]),
        ("--with-maxeps=34", &["--with-maxeps=34", "33"]),
        ("--with-ibv-max-medium=big", &["65536"]),
        ("--host=sparc-sun-solaris", &["--host", "this processor"]),
        ("--prefix=/a --libdir=/b", &["--libdir=/b", "--prefix"]),
        ("--prefix=relative", &["absolute"]),
        ("--enable-segment-fast --enable-segment-large", &["conflict"]),
        ("--disable-auto-conduit-detect", &["no conduit", "--enable-udp"]),
        ("--disable-seq --disable-par --disable-parsync", &["--enable-par"]),
        ("CC=no-such-cc", &["no-such-cc"]),
        ("CARGO=no-such-cargo", &["Rust 1.95", "PATH"]),
        ("--frobnicate", &["--frobnicate", "--help"]),
    ];
    for (options, words) in cases {
        configure(directory.path(), options).run().exited(1).said_only(words);
        assert!(!directory.path().join("Makefile").exists());
    }
    let harmless = "--disable-mpi --enable-mpi-compat --enable-kind-ze=probe --enable-kind-hip --with-ibv-max-hcas=4 \
                    --prefix=/a --libdir=/a/lib --mandir=/m --enable-teleport --enable-ofi";
    let ended = configure(directory.path(), harmless).run();
    ended.succeeded().said_only(&["--enable-teleport"]).printed("conduits smp udp ofi ibv;", 1);
}
