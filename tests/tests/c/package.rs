//! The package that `make dist` writes, used away from the checkout and with no cargo.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use gasline_tests::{Job, Scratch, c_library, launcher};

use crate::install::{PREFIX, run, source};
use crate::tree::{hello, make};

const NO_CARGO: &str = "/usr/bin:/bin";

fn name() -> String {
    format!("gasline-{}-{}", env!("CARGO_PKG_VERSION"), std::env::consts::ARCH)
}

/// It holds this test's own command and library, since a release build would take minutes.
static TARBALL: LazyLock<PathBuf> = LazyLock::new(|| {
    let place = Path::new(env!("CARGO_TARGET_TMPDIR")).join("dist");
    run(Command::new(source("ffi/tree/write")).arg(&place).arg(launcher()).arg(c_library()));
    fs::remove_dir_all(place.join(name())).unwrap();
    place.join(name() + ".tar.gz")
});

/// Unpacks the package in the new directory `place`, and returns its one folder.
fn unpack(place: &Path) -> PathBuf {
    fs::create_dir(place).unwrap();
    run(Command::new("tar").arg("-xf").arg(&*TARBALL).current_dir(place));
    assert_eq!(fs::read_dir(place).unwrap().count(), 1);
    place.join(name())
}

/// The name, type and mode of everything in these `folders` of `root`.
fn contents(root: &Path, folders: &str) -> Vec<String> {
    let mut find = Command::new("find");
    find.args(folders.split(' ')).args(["-printf", "%p %M\n"]).current_dir(root);
    let mut lines: Vec<_> = run(&mut find).lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn it_installs_what_make_install_does_and_cmake_finds_that() {
    let scratch = Scratch::default();
    let package = unpack(&scratch.path().join("two words"));
    let stage = scratch.path().join("stage");
    let mut install = Command::new("sh");
    install.args(["-c", "umask 077 && \"$0\" /opt/gasline"]).arg(package.join("install"));
    install.env("PATH", NO_CARGO).env("DESTDIR", &stage);
    run(&mut install);
    // Again, as an upgrade does.
    run(&mut install);
    fs::remove_dir_all(package).unwrap();
    let prefix = stage.join("opt/gasline");
    assert_eq!(
        contents(&prefix, "bin include lib share"),
        contents(&PREFIX, "bin include lib share")
    );

    let project = "cmake_minimum_required(VERSION 3.13)
        project(hello C)
        find_package(Gasline 999 QUIET)
        if(Gasline_FOUND)
          message(FATAL_ERROR \"any version will do\")
        endif()
        find_package(Gasline 0.1 REQUIRED)
        foreach(library gasline shared)
          add_executable(on-${library} hello.c)
          target_link_libraries(on-${library} Gasline::${library})
        endforeach()
        enable_testing()
        add_test(NAME static COMMAND Gasline::command run -n 2 $<TARGET_FILE:on-gasline>)
        add_test(NAME shared COMMAND Gasline::command run -n 2 $<TARGET_FILE:on-shared>)";
    scratch.file("CMakeLists.txt", project);
    fs::copy(source("ffi/examples/hello.c"), scratch.path().join("hello.c")).unwrap();
    run(Command::new("cmake")
        .arg(".")
        .env("CMAKE_PREFIX_PATH", prefix)
        .current_dir(scratch.path()));
    run(&mut make(scratch.path()));
    let ended = Job::bare("ctest").arg("-V").directory(scratch.path()).run();
    ended.succeeded().printed("rank 0 heard from rank 1", 2);

    let names = run(Command::new("nm").arg(scratch.path().join("on-gasline")));
    assert!(names.contains("gex_Segment_Attach") && names.contains("gasline_core"));
    assert!(!names.contains("gex_TM_Split"), "what is not called was linked");
}

#[test]
fn it_serves_as_gasnets_source_and_debug_is_strict() {
    let [scratch, directory, client] = [(); 3].map(|()| Scratch::default());
    let package = unpack(&scratch.path().join("unpacked"));
    for marker in ["gasnet.h", "gasnetex.h", "gasnet_config.h.in", "docs/GASNet-EX.txt"] {
        assert!(package.join(marker).is_file(), "there is no {marker}");
    }
    let before = contents(&package, ".");
    let prefix = client.path().join("installed");
    let configure = Job::bare(package.join("configure")).directory(directory.path());
    let configure =
        configure.args(["--enable-debug", "--enable-trace", "--enable-stats", "--prefix"]);
    let ended = configure.arg(&prefix).env("PATH", NO_CARGO).run();
    ended.succeeded().check(ended.stderr.is_empty(), "it warned");
    run(make(directory.path()).arg("install").env("PATH", NO_CARGO));
    assert_eq!(contents(&package, "."), before, "the package may be read-only");

    let hello = hello(prefix.join("include/smp-conduit/smp-par.mak"), &client, "GASNET_DEBUG");
    let job = Job::bare(hello).env("GASNET_PSHM_NODES", "2");
    job.clone().run().succeeded().printed("strict is 1", 2);
    job.env("GASLINE_STRICT", "0").run().succeeded().printed("strict is 0", 2);
}

#[test]
fn a_command_that_cannot_run_here_is_not_installed() {
    let scratch = Scratch::default();
    let loader = "#!/bin/sh\necho \"version GLIBC_2.999 not found\" >&2; exit 1 # GLIBC_2.4";
    let command = scratch.file("gasline", loader);
    run(Command::new("chmod").arg("+x").arg(&command));
    let prefix = scratch.path().join("prefix");
    let ended = Job::bare(source("ffi/install")).arg(&prefix).arg(command).arg("archive").run();
    ended.exited(1).said(&["needs glibc 2.999 or later", "This host has glibc 2.", "source"]);
    assert!(!prefix.exists());
}

#[test]
fn the_manual_and_the_completions_know_the_commands_flags() {
    let read = |path: &str| fs::read_to_string(PREFIX.join("share").join(path)).unwrap();
    assert!(read("man/man1/gasline.1").contains(r"gasline\-run(1)"));
    assert!(read("man/man1/gasline-run.1").contains(r"\-\-hostfile"));
    assert!(read("zsh/site-functions/_gasline").contains("--hostfile"));
    assert!(read("fish/vendor_completions.d/gasline.fish").contains("-l hostfile"));
    let tab = r#". "$0"; COMP_WORDS=(gasline run --hostf) COMP_CWORD=2
                 _gasline gasline --hostf run; echo "${COMPREPLY[@]}""#;
    let script = PREFIX.join("share/bash-completion/completions/gasline");
    assert_eq!(run(Command::new("bash").args(["-c", tab]).arg(script)), "--hostfile\n");
}
