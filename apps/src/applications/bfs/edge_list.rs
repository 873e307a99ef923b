//! Reading a graph from a MatrixMarket file, or from a list of edges.
//!
//! A line of a list has two vertex numbers, parted by blanks, a comma or a semicolon. Further
//! columns, a header, empty rows and comments that start with `#` or `%` are ignored. A row that
//! only looks like a comment, such as a spreadsheet's `#N/A,3`, is refused.

use std::collections::HashMap;

use super::graph::{Edge, admit};
use crate::applications::input::matrix_market::Banner;
use crate::applications::input::text::Text;
use crate::applications::input::{Result, shown};
use crate::applications::room::Room;

const BLANKS: [char; 2] = [' ', '\t'];
const PARTINGS: [char; 4] = [' ', '\t', ',', ';'];
const MARKS: [char; 2] = ['#', '%'];
const REMEDY: &str = "give a smaller graph";

/// How the names of the two columns of a header start. Any other might not be an edge's ends.
const NAMES: [&str; 13] = [
    "source", "src", "from", "start", "target", "dst", "dest", "to", "end", "node", "vertex",
    "head", "tail",
];

/// Vertices are numbered from 0 as they appear, so a huge number in the text costs no memory.
#[derive(Debug, Default)]
pub struct EdgeList {
    pub edges: Vec<Edge>,
    numbers: HashMap<u64, u32>,
}

impl EdgeList {
    pub fn parse(mut text: Text<'_>, room: Room) -> Result<Self> {
        let (mut list, mut has_header) = (Self::default(), false);
        let banner = text.find(|line| {
            let Some(cells) = cells(line)? else {
                return if list.edges.is_empty() { Banner::parse(line) } else { Ok(None) };
            };
            if list.edges.is_empty() && !has_header && cells.into_iter().all(is_name) {
                has_header = true;
                return Ok(None);
            }
            list.add([label(cells[0])?, label(cells[1])?], room).map(|()| None)
        })?;
        if let Some(banner) = banner {
            let size = banner.size(&mut text, |size| admit(room, 0, size.entries, REMEDY))?;
            let labels = |ends: Edge| ends.map(|index| u64::from(index) + 1);
            banner.entries(&mut text, size, |ends, _| list.add(labels(ends), room))?;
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

    fn add(&mut self, labels: [u64; 2], room: Room) -> Result<()> {
        if self.vertices() > u32::MAX - 2 {
            return Err(format!("the graph reaches the limit of {} vertices", u32::MAX - 1));
        }
        admit(room, self.vertices(), self.edges.len() as u64, REMEDY)?;
        let edge = labels.map(|label| {
            let next = self.vertices();
            *self.numbers.entry(label).or_insert(next)
        });
        self.edges.push(edge);
        Ok(())
    }
}

/// The first two cells of a line, unless it has none.
fn cells(line: &str) -> Result<Option<[&str; 2]>> {
    let data = without_comment(line.trim_end_matches('\n'))?;
    if data.trim_matches(PARTINGS).is_empty() {
        return Ok(None);
    }
    let start = data.trim_start_matches(BLANKS);
    let (first, rest) = start.split_at(start.find(PARTINGS).unwrap_or(start.len()));
    let second = rest.trim_start_matches(PARTINGS);
    let (indent, gap) = (&data[..data.len() - start.len()], &rest[..rest.len() - second.len()]);
    let mark = gap.chars().find(|it| !BLANKS.contains(it));
    let has_empty_cell = match mark {
        Some(_) => gap.matches([',', ';']).count() > 1,
        None => gap.contains('\t') && indent.matches('\t').chain(gap.matches('\t')).count() > 1,
    };
    if first.is_empty() || (has_empty_cell && !second.is_empty()) {
        return Err(
            "a cell is empty; an edge needs a vertex number in each of the first two".into()
        );
    }
    // Only the same parting ends the cell, so that `1;2,500` is not taken for an edge from 1 to 2.
    let ends = |it: char| mark.map_or(BLANKS.contains(&it), |mark| it == mark);
    match second.split(ends).next().unwrap_or_default().trim_end() {
        "" => Err(format!("an edge needs two vertex numbers, and this is {}", shown(first))),
        second => Ok(Some([first, second].map(unquoted))),
    }
}

/// The part of a line before its comment, unless the comment is really one of the edge's ends.
fn without_comment(line: &str) -> Result<&str> {
    let Some(at) = line.find(MARKS) else { return Ok(line) };
    let (data, comment) = line.split_at(at);
    let (word, rest) = comment.split_at(comment.find(PARTINGS).unwrap_or(comment.len()));
    let cells_before = data.split(PARTINGS).filter(|cell| !cell.is_empty()).count();
    let is_in_cell = !data.is_empty() && !data.ends_with(PARTINGS);
    let is_cell = match (cells_before, is_in_cell) {
        (0, _) => is_first_cell(word, rest),
        (1, _) => true,
        // A percentage, or a mark within quotes.
        (2, true) => {
            word.starts_with('%') || !data.ends_with(|it: char| it.is_ascii_digit() || it == '"')
        }
        _ => false,
    };
    if !is_cell || cells_before == 1 && !is_in_cell && word.len() == 1 {
        return Ok(data);
    }
    let start = data.rfind(PARTINGS).map_or(0, |parting| parting + 1);
    Err(format!(
        "{} is not a vertex number; mend the row, or put a blank after {} if this is a comment",
        shown(unquoted(&line[start..at + word.len()])),
        &word[..1],
    ))
}

/// Whether a line that starts with a comment's mark is a row: its first `word`, and then the `rest`.
fn is_first_cell(word: &str, rest: &str) -> bool {
    let name = &word[1..];
    let next = rest.split(PARTINGS).find(|cell| !cell.is_empty()).map(unquoted);
    let has_vertex = next.is_some_and(|cell| label(cell).is_ok());
    let is_table = rest.trim_start_matches(' ').starts_with([',', ';']);
    // `#1,2` is an edge that has been commented out, and `#source,target` is a header.
    let is_disabled =
        word.starts_with('#') && label(unquoted(word.trim_start_matches('#'))).is_ok();
    if is_spreadsheet_error(word) {
        // `#TODO! check these` has the look of one.
        word == "#N/A"
            || next.is_none()
            || is_table
            || has_vertex
            || next.is_some_and(is_spreadsheet_error)
    } else if name.is_empty() {
        // A column called `#` holds row numbers, which must not be taken for vertices.
        rest.starts_with([',', ';']) && next.is_some()
    } else {
        // A column that is too narrow is saved as `####`.
        let is_overflow = word.trim_start_matches('#').is_empty() && rest.starts_with('\t');
        has_vertex && !is_disabled && (is_table || is_overflow)
    }
}

/// Whether a cell has the form of `#N/A`, `#REF!`, `#DIV/0!` or `#NAME?`, in any language.
fn is_spreadsheet_error(cell: &str) -> bool {
    let Some(name) = cell.strip_prefix('#') else { return false };
    let is_capitals = name.contains(char::is_uppercase) && !name.contains(char::is_lowercase);
    let is_missing = name.contains('/') && name.chars().count() == 3 || name == "NV";
    is_capitals && (name.ends_with(['!', '?']) || is_missing)
}

fn unquoted(cell: &str) -> &str {
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(cell)
}

fn is_name(cell: &str) -> bool {
    NAMES.iter().any(|name| cell.to_ascii_lowercase().starts_with(name))
}

fn label(cell: &str) -> Result<u64> {
    // Tables with a column of weights are often saved as all floating point.
    cell.strip_suffix(".0").unwrap_or(cell).parse().map_err(|_| {
        let cell = shown(cell);
        format!(
            "{cell} is not a vertex number from 0 to 2^64 - 1; put an edge's ends in the first two \
             columns, and # before a title"
        )
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parse(text: impl std::io::Read + Send) -> Result<EdgeList> {
        EdgeList::parse(Text::new(text), Room(1 << 20))
    }

    #[test]
    fn a_file_gives_one_graph_however_it_was_saved() {
        let wide =
            Vec::from_iter("\u{feff}2 1\r\n3 2\r\n".encode_utf16().flat_map(u16::to_le_bytes));
        let narrow = [
            "2 1\r3.0 2.0\r",
            "\u{feff}2,1\n3,2",
            "\"Source\";\"Target\";Weight\n\"2\";\"1\";0,5\n;;\n3 ; 2;1\n",
            "\t2 1 {'a': 1, 'b': 2}\n3\t2\t\t7\n",
            "#source,target\n# 9,9\n#9,9\n#TODO! check\n2,1,#N/A\n#,,\n3,2,50%\n",
            "#Nodes: 3\n#edges 2\n% 2 3 3\n%9 9\n#FromNodeId\tToNodeId\n####\n2 1#a\n3 2 % b\n",
            "2,1,inf\n3,2,nan\n",
            "%%MatrixMarket matrix coordinate real general\n3 3 2\n2 1 inf\n3 2 NaN % none\n",
            "%%MatrixMarket matrix coordinate pattern symmetric\n% note\n4 4 2\n2 1\n3 2\n",
            "\n%MatrixMarket MATRIX coordinate real general\r\n\r\n3 3 2\r\n2 1 1D0\r\n3 2 -.5",
        ];
        for text in narrow.map(str::as_bytes).into_iter().chain([&wide[..]]) {
            let list = parse(text).unwrap();
            assert_eq!(list.edges, [[0, 1], [2, 0]], "{}", text.escape_ascii());
            assert_eq!([2, 1, 3, 4].map(|it| list.vertex(it)), [Some(0), Some(1), Some(2), None]);
        }
    }

    #[test]
    fn a_refusal_names_the_line_and_the_cause() {
        for (text, cause) in [
            ("1 2\r3 -4\r", "line 2: \"-4\" is not a vertex"),
            ("# one\n7\n", "line 2: an edge needs two"),
            ("\n% nothing\n", "no edges"),
            ("1,,5\n2,3,5\n", "line 1: a cell is empty"),
            ("1,2\n,3,5\n", "line 2: a cell is empty"),
            ("1\t\t5\n", "line 1: a cell is empty"),
            ("\t2\t5\n", "line 1: a cell is empty"),
            ("1;2,500\n", "line 1: \"2,500\" is not"),
            ("1,500\t2\n", "line 1: \"500\\t2\" is not"),
            ("4,\"1,200\"\n", "line 1: \"\\\"1\" is not"),
            ("1.200 7\n", "line 1: \"1.200\" is not"),
            ("1,2\n#N/A,3\n", "line 2: \"#N/A\" is not a vertex"),
            ("1,2\n\"#N/A\",3\n", "line 2: \"#N/A\" is not a vertex"),
            ("1,2\n3,#N/A\n", "line 2: \"#N/A\" is not a vertex"),
            ("1,2\n#N/A N/A,3\n", "line 2: \"#N/A\" is not a vertex"),
            ("1,2\n#N/A\n", "line 2: \"#N/A\" is not a vertex"),
            ("1 2\n#REF! 3\n", "line 2: \"#REF!\" is not a vertex"),
            ("1\t2\n#VALUE!\t#DIV/0!\n", "line 2: \"#VALUE!\" is not a vertex"),
            ("1;2\n#NV;3\n", "line 2: \"#NV\" is not a vertex"),
            ("#NAME?,3\n", "line 1: \"#NAME?\" is not a vertex"),
            ("1,2\n#####,3\n", "line 2: \"#####\" is not a vertex"),
            ("1,2\n%5,3\n", "line 2: \"%5\" is not a vertex"),
            ("1,2\n3,5%\n", "line 2: \"5%\" is not a vertex"),
            ("#,source,target\n0,1,2\n", "line 1: \"#\" is not a vertex"),
            ("id,source,target\n0,1,2\n", "line 1: \"id\" is not"),
        ] {
            assert!(parse(text.as_bytes()).unwrap_err().contains(cause), "{text}");
        }
        assert!(parse(std::io::repeat(b'1')).unwrap_err().contains("limit of 4096 bytes"));
        assert!(parse("1 2\n".repeat(50_000).as_bytes()).unwrap_err().contains("room for 1 MiB"));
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
                let gap = [" ", "\t ", ","][gap];
                format!("{from}{gap}{to}{}", ["\n", "\r\n\n", &format!("{gap}0.5\r"), "# x\n% y\n"][end])
            };
            let list = parse(String::from_iter(lines.iter().map(line)).as_bytes()).unwrap();
            let edge = |&(from, to, ..): &(u64, u64, usize, usize)| [from, to].map(|label| list.vertex(label).unwrap());
            assert_eq!(list.edges, Vec::from_iter(lines.iter().map(edge)));
        }

        #[test]
        fn any_bytes_give_a_graph_or_a_short_refusal(
            bytes in prop::collection::vec(
                prop_oneof![
                    30 => prop::sample::select(&b"01234567890123456789    ,;\t\r\n#"[..]),
                    1 => any::<u8>(),
                ],
                0..80,
            ),
        ) {
            match parse(&bytes[..]) {
                Ok(list) => assert!(list.edges.as_flattened().iter().all(|end| *end < list.vertices())),
                Err(cause) => assert!(cause.len() < 400 && !cause.contains('\n'), "{cause}"),
            }
        }
    }
}
