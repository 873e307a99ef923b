//! Reading a graph from text.
//!
//! A line has two vertex numbers, parted by blanks or a comma. Further columns, blank lines and
//! comments that start with `#` or `%` are ignored.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use super::graph::Edge;

const MAX_LINE: usize = 4096;

/// Vertices are numbered from 0 as they appear, so a huge number in the text costs no memory.
#[derive(Debug, Default)]
pub struct EdgeList {
    pub edges: Vec<Edge>,
    numbers: HashMap<u64, u32>,
}

impl EdgeList {
    pub fn parse(mut text: impl BufRead) -> Result<Self, String> {
        let (mut list, mut line) = (Self::default(), Vec::new());
        for number in 1u64.. {
            line.clear();
            let read = text.by_ref().take(MAX_LINE as u64 + 1).read_until(b'\n', &mut line);
            if read.map_err(|error| error.to_string())? == 0 {
                break;
            }
            list.add(&line).map_err(|cause| format!("line {number}: {cause}"))?;
        }
        if list.edges.is_empty() {
            return Err("there are no edges; give two vertex numbers on each line".into());
        }
        Ok(list)
    }

    pub fn vertices(&self) -> u32 {
        self.numbers.len() as u32
    }

    /// The vertex that the text calls `label`.
    pub fn vertex(&self, label: u64) -> Option<u32> {
        self.numbers.get(&label).copied()
    }

    fn add(&mut self, line: &[u8]) -> Result<(), String> {
        if line.len() > MAX_LINE {
            return Err(format!("it is over the limit of {MAX_LINE} bytes; is this a text file?"));
        }
        let data = line.split(|byte| b"#%".contains(byte)).next().unwrap_or_default();
        let mut fields = (data.split(|byte| byte.is_ascii_whitespace() || *byte == b','))
            .filter(|field| !field.is_empty());
        let Some(first) = fields.next() else { return Ok(()) };
        let from = self.number(first)?;
        let to = self.number(fields.next().ok_or("an edge needs two vertex numbers")?)?;
        self.edges.push([from, to]);
        Ok(())
    }

    fn number(&mut self, field: &[u8]) -> Result<u32, String> {
        let Some(label) = str::from_utf8(field).ok().and_then(|text| text.parse().ok()) else {
            let shown = field[..field.len().min(24)].escape_ascii();
            return Err(format!("\"{shown}\" is not a vertex number from 0 to 2^64 - 1"));
        };
        match self.vertices() {
            u32::MAX => Err(format!("the graph reaches the limit of {} vertices", u32::MAX)),
            next => Ok(*self.numbers.entry(label).or_insert(next)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn refusal(text: impl Read) -> String {
        EdgeList::parse(std::io::BufReader::new(text)).unwrap_err()
    }

    #[test]
    fn a_refusal_names_the_line_and_the_cause() {
        assert!(refusal(&b"1 2\n3 -4\n"[..]).starts_with("line 2: \"-4\" is not a vertex"));
        assert!(refusal(&b"# one\n7\n"[..]).starts_with("line 2: an edge needs two"));
        assert!(refusal(&b"\n% nothing\n"[..]).contains("no edges"));
        assert!(refusal(std::io::repeat(b'1')).contains("limit of 4096 bytes"));
    }

    proptest! {
        #[test]
        fn what_is_written_is_read(
            lines in prop::collection::vec(
                (prop_oneof![0..9u64, any::<u64>()], 0..9u64, 0..3usize, 0..4usize),
                1..30,
            ),
        ) {
            let line = |&(from, to, gap, end): &(u64, u64, usize, usize)| {
                let end = ["\n", "\r\n\n", " 0.5\n", "# x\n% y\n"][end];
                format!("{from}{}{to}{end}", [" ", "\t ", ","][gap])
            };
            let list = EdgeList::parse(String::from_iter(lines.iter().map(line)).as_bytes()).unwrap();
            let edge = |&(from, to, ..): &(u64, u64, usize, usize)| [from, to].map(|label| list.vertex(label).unwrap());
            assert_eq!(list.edges, Vec::from_iter(lines.iter().map(edge)));
        }

        #[test]
        fn any_bytes_give_a_graph_or_a_short_refusal(
            bytes in prop::collection::vec(
                prop_oneof![
                    30 => prop::sample::select(&b"01234567890123456789    ,\n#"[..]),
                    1 => any::<u8>(),
                ],
                0..80,
            ),
        ) {
            match EdgeList::parse(&bytes[..]) {
                Ok(list) => assert!(list.edges.as_flattened().iter().all(|end| *end < list.vertices())),
                Err(cause) => assert!(cause.len() < 200 && !cause.contains('\n'), "{cause}"),
            }
        }
    }
}
