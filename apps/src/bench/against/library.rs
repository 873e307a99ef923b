//! An installed library that offers GASNet-EX, and building the sweep on it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::janitor::Group;
use super::session::gist;
use crate::bench::Result;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../sweep/", $name)))),*] };
}

/// The files of the sweep, so that an installed command needs no source tree.
const SOURCES: [(&str, &str); 10] = sources!(
    "sweep.h",
    "main.c",
    "data.c",
    "transfers.c",
    "events.c",
    "messages.c",
    "pieces.c",
    "atomics.c",
    "collectives.c",
    "patterns.c"
);

/// The name of the built sweep.
pub const PROGRAM: &str = "sweep";

const CONDUITS: [&str; 4] = ["smp", "udp", "ofi", "ibv"];

pub struct Library {
    pub prefix: PathBuf,
    /// As in "GASNet-EX 2025.8.0".
    pub name: String,
    pub is_gasline: bool,
}

impl Library {
    /// The installation that this command is part of.
    pub fn own() -> Result<Self> {
        let command = std::env::current_exe()?;
        let found = command.ancestors().nth(2).and_then(|prefix| Self::at(prefix).ok());
        found.filter(|library| library.is_gasline).ok_or_else(|| {
            let command = command.display();
            format!(
                "--against needs Gasline's C library, and {command} is in no installation; \
                 run `make install PREFIX=DIR`, and then DIR/bin/gasline"
            )
            .into()
        })
    }

    pub fn at(prefix: &Path) -> Result<Self> {
        let shown = prefix.display();
        let remedy = "give the folder in which GASNet-EX or Gasline is installed";
        let prefix =
            prefix.canonicalize().map_err(|cause| format!("{shown}: {cause}; {remedy}"))?;
        let header = std::fs::read_to_string(prefix.join("include/gasnet_config.h")).ok();
        let header = header
            .filter(|_| prefix.join("include/gasnetex.h").exists())
            .ok_or_else(|| format!("{shown} has no include/gasnetex.h; {remedy}"))?;
        let defined = |name: &str| {
            let start = format!("#define {name} ");
            header.lines().find_map(|line| Some(line.strip_prefix(&start)?.trim_matches('"')))
        };
        let gasline = defined("GASLINE_VERSION");
        let mut name = match gasline {
            Some(version) => format!("Gasline {version}"),
            None => format!("GASNet-EX {}", defined("GASNETI_RELEASE_VERSION").unwrap_or("")),
        };
        if defined("GASNET_DEBUG").is_some() {
            name += " (a debug build)";
        }
        let library = Self { prefix, name, is_gasline: gasline.is_some() };
        if library.conduits().is_empty() {
            return Err(format!(
                "{shown} has no thread-safe (PAR) library for any of {}; \
                 configure it with --enable-par and install it again",
                CONDUITS.join(", ")
            )
            .into());
        }
        Ok(library)
    }

    /// Those for which it has a PAR library.
    pub fn conduits(&self) -> Vec<&'static str> {
        CONDUITS.into_iter().filter(|conduit| self.recipe(conduit).is_some()).collect()
    }

    /// The file that says how to build on a conduit. Gasline has one for all conduits.
    pub fn recipe(&self, conduit: &str) -> Option<PathBuf> {
        let package = format!("pkgconfig/gasnet-{conduit}-par.pc");
        let own = [
            format!("lib/{package}"),
            format!("lib64/{package}"),
            format!("include/{conduit}-conduit/{conduit}-par.mak"),
        ];
        let own = own.iter().map(|file| self.prefix.join(file)).find(|file| file.exists())?;
        let shared = self.prefix.join("lib/pkgconfig/gasline.pc");
        Some(if self.is_gasline && shared.exists() { shared } else { own })
    }

    /// Builds [`PROGRAM`] in the new `folder`, with the compiler and flags that `recipe` gives.
    pub fn build(&self, recipe: &Path, folder: &Path, deadline: Instant) -> Result<()> {
        let text = std::fs::read_to_string(recipe)
            .map_err(|cause| format!("cannot read {}: {cause}", recipe.display()))?;
        let variables = Variables::parse(&text);
        let words = |names: &[&str]| variables.words(names, &self.prefix);
        std::fs::create_dir(folder)?;
        for (name, source) in SOURCES {
            std::fs::write(folder.join(name), source)?;
        }
        let stems = || SOURCES.iter().filter_map(|(name, _)| name.strip_suffix(".c"));

        let mut compile = words(&["GASNET_CC", "GASNET_CPPFLAGS", "GASNET_CFLAGS"]);
        compile.push("-c".into());
        compile.extend(stems().map(|stem| format!("{stem}.c").into()));
        let mut link = words(&["GASNET_LD", "GASNET_LDFLAGS"]);
        link.extend(["-o".into(), PROGRAM.into()]);
        link.extend(stems().map(|stem| format!("{stem}.o").into()));
        link.extend(words(&["GASNET_LIBS"]));
        for step in [compile, link] {
            run_compiler(&step, folder, deadline).map_err(|why| {
                format!("cannot build the sweep as {} says: {why}", recipe.display())
            })?;
        }
        Ok(())
    }
}

fn run_compiler(words: &[std::ffi::OsString], folder: &Path, deadline: Instant) -> Result<()> {
    let log_path = folder.join("log");
    let log = std::fs::File::create(&log_path)?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir(folder).env("TMPDIR", folder);
    command.stdout(log.try_clone()?).stderr(log);
    let mut compiler = Group::spawn(&mut command).map_err(|cause| {
        format!("cannot run the compiler {}: {cause}; install it", words[0].display())
    })?;
    while Instant::now() < deadline {
        match compiler.child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(format!("{status}{}", gist(&log_path)).into()),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    Err("the time limit passed; raise --seconds".into())
}

/// The assignments of a pkg-config file or a makefile fragment. GASNet writes both in the same
/// plain form, so neither pkg-config nor make has to be installed.
struct Variables(HashMap<String, String>);

impl Variables {
    /// How deep references may nest, which ends a circle of them.
    const DEPTH: u32 = 8;

    fn parse(text: &str) -> Self {
        let assignment = |line: &str| {
            let (name, value) = line.split('#').next()?.split_once('=')?;
            Some((name.trim().to_owned(), value.trim().to_owned()))
        };
        Self(text.replace("\\\n", " ").lines().filter_map(assignment).collect())
    }

    /// The value of `name`, with each `$(NAME)` and `${NAME}` in it replaced.
    fn value(&self, name: &str, depth: u32) -> String {
        let mut rest = self.0.get(name).filter(|_| depth < Self::DEPTH).map_or("", String::as_str);
        let mut value = String::new();
        while let Some((before, after)) = rest.split_once('$') {
            let reference = after.strip_prefix(['(', '{']).and_then(|it| it.split_once([')', '}']));
            let Some((inner, after)) = reference else { break };
            value += before;
            value += &self.value(inner, depth + 1);
            rest = after;
        }
        value + rest
    }

    /// The values of `names` as words of a command. Paths lead into `prefix`, even if the
    /// installation was moved there.
    fn words(&self, names: &[&str], prefix: &Path) -> Vec<std::ffi::OsString> {
        let installed = self.value("GASNET_PREFIX", 0);
        let moved = |word: String| {
            let (flag, path) = word.split_at(word.find('/').unwrap_or(0));
            match Path::new(path).strip_prefix(&installed) {
                Ok(inside) if matches!(flag, "-I" | "-L") && !installed.is_empty() => {
                    [flag.as_ref(), prefix.join(inside).as_os_str()].into_iter().collect()
                }
                _ => word.into(),
            }
        };
        let split = |name: &&str| shlex::Shlex::new(&self.value(name, 0)).collect::<Vec<_>>();
        names.iter().flat_map(split).map(moved).collect()
    }
}

#[test]
fn a_recipe_is_expanded_and_follows_a_moved_installation() {
    let variables = Variables::parse(
        "# GASNET_CC = no\nGASNET_PREFIX = /old\nGASNET_CC = cc -m64 # why\nLOOP = $(LOOP)\n\
         DIRS=-L${GASNET_PREFIX}/lib -L/older\nGASNET_LIBS = $(DIRS) \\\n  '-la b' $(UNSET)$(LOOP)\n",
    );
    let words = variables.words(&["GASNET_CC", "GASNET_LIBS"], Path::new("/new $place"));
    assert_eq!(words, ["cc", "-m64", "-L/new $place/lib", "-L/older", "-la b"]);
}

#[test]
fn every_file_of_the_sweep_is_embedded() {
    let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/sweep")).unwrap();
    let names = folder.map(|file| file.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| name.ends_with(".c") || name.ends_with(".h")) {
        assert!(SOURCES.iter().any(|source| source.0 == name), "{name}");
    }
}
