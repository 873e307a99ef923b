//! Host lists and host files, as Slurm, Open MPI, MPICH, SGE, LSF and people write them.

use std::net::Ipv6Addr;

use super::Host;
use crate::launch::MAX_RANKS;
use crate::{Result, error, quoted};

const MAX_NAME: usize = 255;

/// A file's text: UTF-16 if its byte-order mark says so, and otherwise UTF-8. A general decoder
/// would put the tables of every other encoding in each C program.
pub fn decode(bytes: &[u8]) -> String {
    let unit = match bytes {
        [0xFF, 0xFE, ..] => u16::from_le_bytes,
        [0xFE, 0xFF, ..] => u16::from_be_bytes,
        _ => return String::from_utf8_lossy(bytes).into(),
    };
    let (pairs, odd_byte) = bytes.as_chunks();
    let units = Vec::from_iter(pairs.iter().copied().map(unit));
    let mut text = String::from_utf16_lossy(&units);
    if !odd_byte.is_empty() {
        text.push(char::REPLACEMENT_CHARACTER);
    }
    text
}

/// A name that may hold ranges, with what was said of its hosts.
pub struct Entry<'a> {
    parts: Vec<Part<'a>>,
    user: Option<&'a str>,
    slots: Option<u32>,
    max_slots: Option<u32>,
    /// Whether it was written as `NAME:SLOTS`.
    pub has_colon: bool,
}

enum Part<'a> {
    Text(&'a str),
    Numbers(Vec<Span>),
}

struct Span {
    first: u64,
    last: u64,
    /// The digits of `first` as it was written, to which every number is padded.
    width: usize,
}

/// Reads a list such as `a,b:4`, `node[01-04,07]-ib` or `a 2 b 2`.
pub fn list(text: &str) -> Result<Vec<Entry<'_>>> {
    // What follows a comma is a host, even if it is a number.
    let parts = words(text, |c| c == ',').map(|part| entries(words(part, char::is_whitespace)));
    Ok(parts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Reads one line of a host file, less its comment.
pub fn line(text: &str) -> Result<Vec<Entry<'_>>> {
    let mut words: Vec<_> = words(text, char::is_whitespace).collect();
    // SGE follows the slots with a queue and processors.
    if let [_, slots, queue, rest @ ..] = &words[..]
        && is_number(slots)
        && (rest == ["UNDEFINED"]
            || queue.contains('@') && !rest.iter().any(|word| is_number(word)))
    {
        words.truncate(2);
    }
    // Two bare names are more likely a mistake than a list.
    if let [first, second, ..] = &words[..]
        && !first.ends_with(',')
        && !is_number(second)
        && !words.iter().skip(1).take(2).any(|word| word.contains('='))
    {
        return Err(malformed(text));
    }
    // A comma in the value of a keyword, as in MPICH's binding=user:0,1, divides nothing.
    let pieces = |word| self::words(word, move |c| c == ',' && !str::contains(word, '='));
    entries(words.into_iter().flat_map(pieces))
}

fn malformed(text: &str) -> crate::Error {
    error!("{} is not HOST, HOST:SLOTS, HOST SLOTS or HOST slots=SLOTS", quoted(text))
}

pub fn is_number(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit())
}

/// Splits `text` at the separators that are outside brackets.
fn words(text: &str, is_separator: impl Fn(char) -> bool) -> impl Iterator<Item = &str> {
    let mut inside = false;
    let divides = move |c| {
        inside = c == '[' || inside && c != ']';
        !inside && is_separator(c)
    };
    text.split(divides).filter(|word| !word.is_empty())
}

/// Reads names, each of which may be followed by its slots and by `keyword=value` words.
fn entries<'a>(words: impl Iterator<Item = &'a str>) -> Result<Vec<Entry<'a>>> {
    let (mut words, mut entries) = (words.peekable(), Vec::<Entry<'a>>::new());
    while let Some(word) = words.next() {
        let setting = word
            .split_once('=')
            .or_else(|| Some((word, &words.next_if(|next| next.starts_with('='))?[1..])));
        match (entries.last_mut(), setting) {
            (Some(entry), Some((keyword, ""))) => entry.set(keyword, words.next().unwrap_or(""))?,
            (Some(entry), Some((keyword, value))) => entry.set(keyword, value)?,
            (Some(entry), None) if is_number(word) && entry.slots.is_none() => {
                entry.slots = Some(slots(word)?);
            }
            (None, Some(_)) => return Err(malformed(word)),
            _ => entries.push(Entry::new(word)?),
        }
    }
    Ok(entries)
}

fn slots(text: &str) -> Result<u32> {
    match text.parse() {
        Ok(slots @ 1..=MAX_RANKS) => Ok(slots),
        _ => Err(error!("{} is not a count of slots from 1 to {MAX_RANKS}", quoted(text))),
    }
}

/// Whether `text` is safe in the command line of a remote shell.
fn is_plain(text: &str, also: &str) -> bool {
    text.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c) || also.contains(c))
}

pub fn is_ipv6(name: &str) -> bool {
    name.split('%').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok())
        && is_plain(name, ":%")
}

impl<'a> Entry<'a> {
    /// Reads `NAME` or `NAME:SLOTS`.
    fn new(word: &'a str) -> Result<Self> {
        let (name, count) = match word.rsplit_once(':') {
            Some((name, count)) if !is_ipv6(word) && !word.ends_with(']') => (name, Some(count)),
            _ => (word, None),
        };
        let address =
            name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
        let parts = if is_ipv6(address) { Some(vec![Part::Text(address)]) } else { parts(name) };
        let longest = |part: &Part<'_>| match part {
            Part::Text(text) => text.len(),
            Part::Numbers(spans) => {
                spans.iter().map(|s| s.width.max(s.last.to_string().len())).max().unwrap_or(0)
            }
        };
        // A leading dash would be an option to the remote shell.
        let fits = |parts: &Vec<_>| (1..=MAX_NAME).contains(&parts.iter().map(longest).sum());
        let parts =
            parts.filter(|parts| fits(parts) && !name.starts_with('-')).ok_or_else(|| {
                if name.contains('[') {
                    error!("{} is not a range of hosts such as node[01-04,07]", quoted(word))
                } else {
                    malformed(word)
                }
            })?;
        Ok(Self {
            parts,
            user: None,
            slots: count.map(slots).transpose()?,
            max_slots: None,
            has_colon: count.is_some(),
        })
    }

    fn set(&mut self, keyword: &str, value: &'a str) -> Result<()> {
        match keyword.to_ascii_lowercase().as_str() {
            "slots" | "np" | "cpu" | "count" => self.slots = Some(slots(value)?),
            "max-slots" | "max_slots" | "slots-max" | "slots_max" => {
                self.max_slots = Some(slots(value)?);
            }
            "user" | "username"
                if (1..=MAX_NAME).contains(&value.len())
                    && is_plain(value, "")
                    && !value.starts_with('-') =>
            {
                self.user = Some(value);
            }
            // Conduits choose their own interfaces, and --bind does the binding.
            "ifhn" | "binding" => {}
            _ => {
                return Err(error!(
                    "{} is not one of slots=N, max-slots=N, user=NAME and ifhn=NAME",
                    quoted(&format!("{keyword}={value}"))
                ));
            }
        }
        match (self.slots, self.max_slots) {
            (Some(slots), Some(most)) if slots > most => {
                Err(error!("{slots} slots are more than max-slots={most}"))
            }
            _ => Ok(()),
        }
    }

    fn slots(&self) -> u32 {
        self.slots.or(self.max_slots).unwrap_or(1)
    }

    /// The slots that its ranges stand for, or 0 if it has none. This expands nothing.
    pub fn range_slots(&self) -> u64 {
        let length = |span: &Span| (span.last - span.first).saturating_add(1);
        let counts = self.parts.iter().filter_map(|part| match part {
            Part::Text(_) => None,
            Part::Numbers(spans) => Some(spans.iter().map(length).fold(0, u64::saturating_add)),
        });
        counts.reduce(u64::saturating_mul).unwrap_or(0).saturating_mul(self.slots().into())
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host> + use<> {
        let mut names = vec![self.user.map(|user| format!("{user}@")).unwrap_or_default()];
        for part in &self.parts {
            match part {
                Part::Text(text) => names.iter_mut().for_each(|name| name.push_str(text)),
                Part::Numbers(spans) => {
                    let numbers =
                        || spans.iter().flat_map(|s| (s.first..=s.last).map(|n| (n, s.width)));
                    let longer = names.iter().flat_map(|name| {
                        numbers().map(move |(number, width)| format!("{name}{number:0width$}"))
                    });
                    names = longer.collect();
                }
            }
        }
        let (slots, max_slots) = (self.slots(), self.max_slots.unwrap_or(MAX_RANKS));
        names.into_iter().map(move |name| Host { name, slots, max_slots })
    }
}

/// Divides a name such as `rack[1-2]node[01-04,07]-ib`.
fn parts(mut name: &str) -> Option<Vec<Part<'_>>> {
    let span = |text: &str| {
        let (first, last) = text.trim().split_once('-').unwrap_or((text.trim(), text.trim()));
        let span =
            Span { first: first.parse().ok()?, last: last.parse().ok()?, width: first.len() };
        (is_number(first) && is_number(last) && span.first <= span.last).then_some(span)
    };
    let text = |text| is_plain(text, "@").then_some(Part::Text(text));
    let mut parts = Vec::new();
    while let Some((front, rest)) = name.split_once('[') {
        let (spans, rest) = rest.split_once(']')?;
        parts.extend([
            text(front)?,
            Part::Numbers(spans.split(',').map(span).collect::<Option<_>>()?),
        ]);
        name = rest;
    }
    parts.push(text(name)?);
    Some(parts)
}
