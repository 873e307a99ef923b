//! The install, used in the ways that real clients use GASNet's.

use std::process::Command;

use gasline_tests::{Job, Scratch};

use crate::install::{PREFIX, STRICT, build, cc, pkg_config, run, source};

const HELLO: &str = "ffi/examples/hello.c";

#[test]
fn each_header_stands_alone_as_c99_and_as_cxx11() {
    let scratch = Scratch::default();
    let headers = std::fs::read_dir(PREFIX.join("include")).unwrap().flatten();
    let names = headers.filter_map(|header| header.file_name().into_string().ok());
    let files: Vec<_> = (names.filter(|name| name.ends_with(".h")))
        .map(|name| scratch.file(&format!("{name}.c"), format!("#include <{name}>\nint unused;\n")))
        .collect();
    assert_eq!(files.len(), 14);
    for (compiler, language) in [("cc", ["-xc", "-std=c99"]), ("c++", ["-xc++", "-std=c++11"])] {
        let mut command = Command::new(compiler);
        command.args(language).args(STRICT).args(["-pedantic", "-Wshadow", "-fsyntax-only", "-I"]);
        run(command.arg(PREFIX.join("include")).args(&files));
    }
}

#[test]
fn two_segment_modes_are_refused() {
    let mut command = cc("gasline");
    command.args(["-DGASNET_SEGMENT_EVERYTHING", "-DGASNET_SEGMENT_FAST", "-fsyntax-only"]);
    let output = command.arg(source(HELLO)).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("Define only one of GASNET_SEGMENT"));
}

#[test]
fn build_scripts_find_each_version_once_and_each_conduit_by_its_header() {
    let header = std::fs::read_to_string(PREFIX.join("include/gasnet_config.h")).unwrap();
    for (name, value) in [("MAJOR", "2025"), ("MINOR", "8"), ("PATCH", "0")] {
        let name = format!("GASNET_RELEASE_VERSION_{name}");
        let lines: Vec<_> = header.lines().filter(|line| line.contains(&name)).collect();
        assert_eq!(lines, [format!("#define {name} {value}")]);
    }
    let core = PREFIX.join("include/udp-conduit/gasnet_core.h");
    run(cc("gasnet-udp-par").arg("-fsyntax-only").arg(core));
}

#[test]
fn the_headers_agree_with_mpis_in_either_order() {
    let scratch = Scratch::default();
    let files = [["mpi", "gasnet"], ["gasnet", "mpi"]].map(|[first, second]| {
        let text =
            format!("#include <{first}.h>\n#include <{second}.h>\nint id = PLATFORM_ARCH_64;");
        scratch.file(&format!("{first}.c"), text)
    });
    for compiler in ["mpicc.openmpi", "mpicc.mpich"] {
        let mut command = Command::new(compiler);
        command.args(STRICT).args(pkg_config("gasline", &["--cflags"])).arg("-fsyntax-only");
        run(command.args(&files));
    }
}

#[test]
fn every_package_has_the_same_settings_in_both_forms() {
    let scratch = Scratch::default();
    let names = "PREFIX CC CXX LD CFLAGS CXXFLAGS CPPFLAGS CXXCPPFLAGS LDFLAGS LIBS DEFINES \
                 INCLUDES OPT_CFLAGS OPT_CXXFLAGS MISC_CFLAGS MISC_CXXFLAGS MISC_CPPFLAGS \
                 MISC_CXXCPPFLAGS";
    for conduit in ["smp", "udp", "ofi", "ibv"] {
        for model in ["seq", "par"] {
            let package = format!("gasnet-{conduit}-{model}");
            let defined = pkg_config(&package, &["--print-variables"]);
            let variable = |name| pkg_config(&package, &[&format!("--variable=GASNET_{name}")]);
            for name in names.split(' ') {
                assert!(defined.contains(&format!("GASNET_{name}")), "{package} lacks {name}");
            }
            let defines = [model.to_uppercase(), format!("CONDUIT_{}=1", conduit.to_uppercase())];
            assert_eq!(variable("DEFINES")[1..], defines.map(|name| format!("-DGASNET_{name}")));
            assert_eq!(variable("LIBS")[0], format!("-L{}/lib", PREFIX.display()));
            assert!(variable("CC")[0].starts_with('/') && variable("CC") == variable("LD"));

            let fragment = PREFIX.join(format!("include/{conduit}-conduit/{conduit}-{model}.mak"));
            let rule = "first: ; @echo $(GASNET_CPPFLAGS) $(GASNET_LIBS)";
            let makefile =
                scratch.file("Makefile", format!("include {}\n{rule}", fragment.display()));
            let printed =
                run(Command::new("make").arg("-sf").arg(makefile).env_remove("MAKEFLAGS"));
            assert_eq!(printed.trim(), [variable("CPPFLAGS"), variable("LIBS")].concat().join(" "));
        }
    }
}

#[test]
fn an_alias_links_statically_and_starts_in_gasnets_ways() {
    let arguments = [source(HELLO), "-O2".into(), "-Wl,--gc-sections".into()];
    let hello = build("hello-udp", "gasnet-udp-seq", &arguments);
    assert!(!run(Command::new("ldd").arg(&hello)).contains("gasline"));
    let bytes = std::fs::read(&hello).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    assert!(text.contains("$GASNetConduitName: UDP $"));
    assert!(text.contains("$GASNetThreadModel: GASNET_SEQ $"));
    assert_eq!(text.matches("$GASNetConduitName").count(), 1);

    let launched =
        |name: &str, flag| Job::bare(&hello).under([PREFIX.join(name)]).flags([flag, "3"]);
    for job in [
        Job::bare(&hello).env("GASNET_PSHM_NODES", "3"),
        launched("bin/amudprun", "-np").env("GASNET_SUPERNODE_MAXSIZE", "1"),
        launched("bin/gasnetrun_smp", "-n"),
        Job::bare(&hello).arg("3").env("GASNET_SPAWNFN", "L"),
    ] {
        job.run().succeeded().printed("heard", 3).printed("rank 0 heard from rank 2", 1);
    }
}

#[test]
fn the_library_works_shared_and_inside_a_module_that_is_loaded_late() {
    let scratch = Scratch::default();
    let lib = PREFIX.join("lib");
    let shared = scratch.path().join("hello");
    run(cc("gasline")
        .arg(source(HELLO))
        .arg("-L")
        .arg(&lib)
        .args(["-lgasline", "-o"])
        .arg(&shared));
    Job::new(2, shared).env("LD_LIBRARY_PATH", &lib).run().succeeded().printed("heard", 2);

    let options = ["-shared", "-fPIC", "-Wl,--gc-sections,--exclude-libs,ALL", "-Dmain=entry"];
    let module =
        build("hello.so", "gasline", &[&[source(HELLO)], &options.map(Into::into)[..]].concat());
    assert!(!run(Command::new("readelf").arg("-d").arg(&module)).contains("STATIC_TLS"));
    let host = "#include <dlfcn.h>
        int main(int argc, char **argv) {
          return ((int (*)(int, char **))dlsym(dlopen(argv[1], RTLD_NOW), \"entry\"))(argc, argv);
        }";
    let loader = scratch.path().join("loader");
    run(Command::new("cc").arg(scratch.file("host.c", host)).args(["-ldl", "-o"]).arg(&loader));
    Job::new(2, loader).arg(module).run().succeeded().printed("heard", 2);
}

#[test]
fn a_prefix_that_flags_cannot_carry_is_refused() {
    let scratch = Scratch::default();
    let prefix = scratch.path().join("two words");
    let job = Job::bare(source("ffi/install")).arg(&prefix).args(["command", "archive"]);
    job.run().exited(1).said_only(&["two words", "without spaces"]);
    assert!(!prefix.exists());
}
