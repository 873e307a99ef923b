//! Lists of hosts, and the placing of ranks on them.

use std::collections::HashMap;
use std::io::Read;
use std::net::Ipv6Addr;
use std::ops::Range;
use std::path::Path;

use super::MAX_RANKS;
use crate::{Result, error, local_host_name, quoted};

const MAX_FILE: u64 = 16 << 20;
const MAX_NAME: usize = 255;

/// Hosts in the order of their first mention, each with its slots. A bare name is one slot.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hosts(Vec<(String, u32)>);

/// The ranks of one host.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub host: String,
    pub ranks: Range<u32>,
    listed: bool,
}

impl Place {
    /// Whether it is reached through the remote shell. One that the user chose is always used.
    pub fn is_remote(&self, chosen_shell: bool) -> bool {
        self.listed && (chosen_shell || self.host != "localhost" && self.host != local_host_name())
    }
}

impl Hosts {
    /// Reads a list such as `a,b:4`. Spaces may stand for the commas.
    pub fn from_list(list: &str) -> Result<Self> {
        let words = list.split(|c: char| c == ',' || c.is_whitespace()).filter(|w| !w.is_empty());
        Self::merge(words.map(entry), "the list of hosts")
    }

    /// Reads a host file: one `host`, `host:4` or `host slots=4` on each line, and `#` comments.
    pub fn from_file(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|cause| error!("cannot read the host file {name}: {cause}"))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(error!("the host file {name} is over the limit of 16 MiB"));
        }
        Self::from_text(&decode(&bytes), &name)
    }

    fn from_text(text: &str, name: &str) -> Result<Self> {
        let text = text.replace("\r\n", "\n");
        let entries = text.split(['\n', '\r']).zip(1..).filter_map(|(line, number)| {
            // Files that were joined end to end have a byte-order mark in the middle too.
            let line = line.split('#').next()?.trim_start_matches('\u{feff}').trim();
            let located = |why| error!("{name}, line {number}: {why}");
            (!line.is_empty()).then(|| entry(line).map_err(located))
        });
        Self::merge(entries, name)
    }

    fn merge<'a>(
        entries: impl Iterator<Item = Result<(&'a str, u32)>>,
        name: &str,
    ) -> Result<Self> {
        let (mut hosts, mut places) = (Vec::<(String, u32)>::new(), HashMap::new());
        for entry in entries {
            let (host, slots) = entry?;
            let place = *places.entry(host.to_ascii_lowercase()).or_insert(hosts.len());
            match hosts.get_mut(place) {
                Some((_, total)) => *total = (*total + slots).min(MAX_RANKS),
                None => hosts.push((host.into(), slots)),
            }
        }
        if hosts.is_empty() { Err(error!("{name} names no host")) } else { Ok(Self(hosts)) }
    }

    /// How many hosts a job could use. With none listed, that is this one.
    pub fn count(&self) -> u32 {
        self.0.len().max(1) as u32
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Gives each host consecutive ranks. Slots are filled in order, and more ranks than slots are
    /// shared out in proportion. With `host_count`, the first that many hosts get equal shares.
    pub(super) fn place(&self, ranks: Option<u32>, host_count: Option<u32>) -> Result<Vec<Place>> {
        let mut hosts = if self.is_empty() { vec![(local_host_name(), 1)] } else { self.0.clone() };
        if let Some(count) = host_count {
            if count == 0 || count as usize > hosts.len() {
                let known = hosts.len();
                return Err(error!(
                    "-N {count} is not within the {known} known; list the hosts with --hosts or --hostfile"
                ));
            }
            hosts.truncate(count as usize);
            if let Some(ranks) = ranks.filter(|&ranks| ranks < count) {
                return Err(error!(
                    "-N {count} asks for more hosts than the {ranks} ranks can use"
                ));
            }
            if ranks.is_some() {
                hosts.iter_mut().for_each(|(_, slots)| *slots = 1);
            }
        }
        let total: u64 = hosts.iter().map(|&(_, slots)| u64::from(slots)).sum();
        let ranks = ranks.map_or(total, u64::from);
        if ranks == 0 || ranks > u64::from(MAX_RANKS) {
            return Err(error!("a job has from 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        let (rounds, mut rest, mut next) = (ranks / total, ranks % total, 0);
        let places = hosts.into_iter().map(|(host, slots)| {
            let extra = rest.min(slots.into());
            rest -= extra;
            let first = next;
            next += (rounds * u64::from(slots) + extra) as u32;
            Place { host, ranks: first..next, listed: !self.is_empty() }
        });
        Ok(places.filter(|place| !place.ranks.is_empty()).collect())
    }
}

/// Reads UTF-8, or the UTF-16 that Windows tools save.
fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into(),
    };
    String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
}

fn entry(text: &str) -> Result<(&str, u32)> {
    let bad = || error!("{} is not HOST, HOST:SLOTS or HOST slots=SLOTS", quoted(text));
    let is_ipv6 =
        |name: &str| name.split('%').next().is_some_and(|a| a.parse::<Ipv6Addr>().is_ok());
    let with_keyword = text.split_once('=').and_then(|(front, slots)| {
        let (name, keyword) = front.trim_end().rsplit_once(char::is_whitespace)?;
        keyword.eq_ignore_ascii_case("slots").then_some((name, slots))
    });
    let (name, slots) = match with_keyword.or(text.rsplit_once(':')) {
        Some(parts) if !is_ipv6(text) && !text.ends_with(']') => parts,
        _ => (text, "1"),
    };
    let name = name.trim_end();
    let name = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
    let colons = is_ipv6(name);
    let allowed =
        |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c) || colons && ":%".contains(c);
    // A leading dash would be an option to the remote shell.
    if name.is_empty()
        || name.len() > MAX_NAME
        || name.starts_with('-')
        || !name.chars().all(allowed)
    {
        return Err(bad());
    }
    match slots.trim().parse() {
        Ok(slots @ 1..=MAX_RANKS) => Ok((name, slots)),
        _ => Err(error!("{} needs a count of slots from 1 to {MAX_RANKS}", quoted(text))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::collection::vec;
    use proptest::prelude::*;

    fn counts(list: &str, ranks: Option<u32>, host_count: Option<u32>) -> Result<Vec<usize>> {
        let places = Hosts::from_list(list)?.place(ranks, host_count)?;
        Ok(places.iter().map(|place| place.ranks.len()).collect())
    }

    #[test]
    fn files_are_read_as_people_write_them() {
        let text = "\u{feff}# rack\r\na\r\n\r\n b:4 # big\nme@c\tslots = 2\rA\n::1\n[fe80::2%e0]:3";
        let wanted = [("a", 2), ("b", 4), ("me@c", 2), ("::1", 1), ("fe80::2%e0", 3)];
        let wanted = Hosts(wanted.map(|(host, slots)| (host.into(), slots)).into());
        let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), &utf16] {
            assert_eq!(Hosts::from_text(&decode(bytes), "f").as_ref(), Ok(&wanted));
        }
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in ["a b", "a:0", "a:x", "a:", ":4", "a slots=", "a cpus=2", "-oX", "a;b", "a:2:2"]
        {
            let refusal = Hosts::from_text(&format!("ok\r\n\n{line}\n"), "f").unwrap_err();
            assert!(refusal.to_string().starts_with("f, line 3: "), "{refusal}");
        }
        assert!(Hosts::from_text("# nothing\n", "f").is_err());
        assert!(Hosts::from_file(Path::new("/dev/zero")).unwrap_err().0.contains("limit"));
    }

    #[test]
    fn slots_fill_in_order_and_then_in_proportion() {
        assert_eq!(counts("a,b", Some(5), None), Ok(vec![3, 2]));
        assert_eq!(counts("a:4,b:4", Some(3), None), Ok(vec![3]));
        assert_eq!(counts("a:1,b:3", Some(8), None), Ok(vec![2, 6]));
        assert_eq!(counts("a,b,a", None, None), Ok(vec![2, 1]));
        assert_eq!(counts("a:4,b:4,c", Some(4), Some(2)), Ok(vec![2, 2]));
        assert!(counts("a", Some(2), Some(2)).is_err() && counts("a", Some(0), None).is_err());
    }

    proptest! {
        #[test]
        fn any_file_is_refused_or_yields_safe_names(bytes in prop_oneof![
            vec(any::<u8>(), 0..64),
            "([a-c\\[\\]:%0-9 #=\r\n-]| slots=){0,24}".prop_map(String::into_bytes),
        ]) {
            for (name, slots) in Hosts::from_text(&decode(&bytes), "f").unwrap_or_default().0 {
                prop_assert!(slots > 0 && !name.starts_with('-') && !name.contains([' ', '[']));
            }
        }

        #[test]
        fn every_rank_is_placed_once(slots in vec(1..9u32, 1..6), ranks in 1..99u32) {
            let hosts = Hosts(slots.iter().map(|&slots| ("h".into(), slots)).collect());
            let placed = hosts.place(Some(ranks), None).unwrap();
            prop_assert!(placed.into_iter().flat_map(|place| place.ranks).eq(0..ranks));
        }
    }
}
