//! What each rank tells the others at start-up, and the terms on which they must agree.

use gasline_boot::{Job, Settings};
use gasline_pshm::Address;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// The interface through which a program starts the job. Each has its own first collectives, so
/// all ranks must use the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    /// The safe API, or the raw layer.
    Rust,
    /// The C API.
    C,
    /// The C API, built for a large segment, which is not registered in advance.
    CWithLargeSegment,
    /// The C API, built for segment-everything.
    CWithEverything,
    /// OpenSHMEM.
    Shmem,
}

#[derive(Serialize, Deserialize)]
pub struct Introduction<'a> {
    pub address: Address,
    pub host_identity: &'a str,
    pub host_name: &'a str,
    /// GASNet's variables that are set for this rank and have no effect.
    pub ignored: Vec<&'a str>,
    /// See [`terms`].
    pub terms: Vec<&'a str>,
}

/// Whatever changes the messages that a rank sends or expects. Each is worded for an error.
pub fn terms(interface: Interface, conduit: Option<&str>, settings: &Settings) -> [String; 5] {
    let number = |number: Option<u32>| number.map_or("unset".into(), |it| it.to_string());
    let interface = match interface {
        Interface::Rust => "the Rust API",
        Interface::C | Interface::CWithLargeSegment => "the C API with attached segments",
        Interface::CWithEverything => "the C API with segment-everything",
        Interface::Shmem => "OpenSHMEM",
    };
    [
        interface.into(),
        format!("conduit {}", conduit.unwrap_or("unset")),
        format!("pshm size {}", number(settings.pshm_size)),
        format!("GASLINE_CHANNELS {}", number(settings.channels)),
        format!("GASLINE_SMALL_BUFFERS={}", u8::from(settings.small_buffers)),
    ]
}

/// What decides the layout of every message, an introduction included. It is sent first, as a line
/// of text, so that any version can read it.
fn build() -> String {
    let order = if cfg!(target_endian = "little") { "little" } else { "big" };
    format!("Gasline {} for {} bits, {order}-endian\n", env!("CARGO_PKG_VERSION"), usize::BITS)
}

impl<'a> Introduction<'a> {
    /// Collective: gives the bytes of every rank's introduction.
    pub fn exchange(&self, job: &Job) -> Result<Vec<Vec<u8>>> {
        Ok(job.allgather(&self.encode())?)
    }

    fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, build().into_bytes()).expect("it is plain data")
    }

    /// Reads every rank's, and refuses a job whose ranks disagree.
    pub fn read_all(encoded: &'a [Vec<u8>]) -> Result<Vec<Self>> {
        let build = build();
        let read = |(rank, bytes): (usize, &'a Vec<u8>)| {
            let rest = bytes.strip_prefix(build.as_bytes());
            rest.and_then(|rest| postcard::from_bytes(rest).ok()).ok_or_else(|| {
                let line = bytes.split(|byte| *byte == b'\n').next().unwrap_or_default();
                let theirs = str::from_utf8(line).ok().filter(|line| line.starts_with("Gasline "));
                Error::invalid(format!(
                    "the ranks run different versions of Gasline: rank {rank} has {}, and this one \
                     has {}; link every program to the same",
                    theirs.unwrap_or("an older one"),
                    build.trim_end(),
                ))
            })
        };
        let all: Vec<Self> = encoded.iter().enumerate().map(read).collect::<Result<_>>()?;
        for (rank, other) in all.iter().enumerate() {
            let mut pairs = all[0].terms.iter().zip(&other.terms);
            if let Some((first, theirs)) = pairs.find(|(first, theirs)| first != theirs) {
                return Err(Error::invalid(format!(
                    "rank 0 has {first}, but rank {rank} has {theirs}; give every rank the same \
                     settings and build"
                )));
            }
        }
        Ok(all)
    }
}

#[test]
fn a_rank_of_another_version_is_named() {
    let mine = Introduction {
        address: gasline_pshm::Invitation::new().unwrap().address(),
        host_identity: "a",
        host_name: "a",
        ignored: Vec::new(),
        terms: Vec::new(),
    };
    let refusal = |other: &[u8]| {
        Introduction::read_all(&[mine.encode(), other.to_vec()]).err().map(|it| it.to_string())
    };
    assert_eq!(refusal(&mine.encode()), None);
    let newer = [&b"Gasline 99.0.0\n"[..], &postcard::to_stdvec(&mine).unwrap()].concat();
    assert!(refusal(&newer).unwrap().contains("rank 1 has Gasline 99.0.0, and this one"));
    assert!(refusal(&[7; 40]).unwrap().contains("rank 1 has an older one"));
}
