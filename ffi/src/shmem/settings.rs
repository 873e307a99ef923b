//! The variables that the specification defines.

use gasline_env::{BadValue, ENVIRONMENT, own_variable};

pub const SIZE: &str = "SHMEM_SYMMETRIC_SIZE";

pub const HELP: &str = "\
SHMEM_VERSION         if set, the library's version is printed at the start
SHMEM_INFO            if set, this is
SHMEM_DEBUG           if set, each PE says where its symmetric memory is and who maps it
SHMEM_SYMMETRIC_SIZE  the bytes of each PE's heap, as in 512M or 1.5G. By default it is the PE's
                      share of its host's memory, whose pages are taken only when used
`gasline info` lists Gasline's own settings.";

/// The deprecated name of a variable.
fn old(name: &str) -> String {
    name.replacen("SHMEM", "SMA", 1)
}

pub fn is_set(name: &str) -> bool {
    own_variable(name).or_else(|| own_variable(&old(name))).is_some()
}

pub fn heap_size() -> Result<Option<usize>, BadValue> {
    ENVIRONMENT
        .get(SIZE, bytes)?
        .map_or_else(|| ENVIRONMENT.get(&old(SIZE), bytes), |it| Ok(Some(it)))
}

/// Whatever follows the multiplier is ignored, as the specification says.
fn bytes(text: &str) -> Result<usize, BadValue> {
    let lower = text.to_ascii_lowercase();
    let multiplier = lower.char_indices().find_map(|(at, it)| Some((at, "kmgt".find(it)?)));
    let (number, shift) =
        multiplier.map_or((&*lower, 0), |(at, nth)| (&lower[..at], 10 * (nth + 1)));
    let number = number.trim().parse::<f64>().ok().filter(|it| it.is_finite() && *it >= 0.0);
    let bytes = number.map(|number| (number * (1u64 << shift) as f64).ceil() as usize);
    bytes.ok_or_else(|| BadValue::new(text, "a number of bytes, such as 512M or 1.5G"))
}
