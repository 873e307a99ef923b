//! The bases of all reads in one string, where an `N` after each keeps k-mers from joining two.

use std::io::{BufRead, BufReader, Read};

use needletail::Sequence;
use needletail::errors::{ParseError, ParseErrorKind};

use crate::applications::input::text::{Filter, Text};
use crate::applications::input::{Result, shown};
use crate::applications::random;
use crate::applications::room::Room;

const READ: u64 = 100;
const COVERAGE: u64 = 10;

/// The IUPAC codes for nucleotides and gaps. Any other letter is not DNA or RNA.
const CODES: &[u8] = b"ACGTUNRYSWKMBDHVX-.\n";

const REMEDY: &str = "give fewer reads";

/// The serial answer keeps every k-mer, and a table may be half empty or be in the middle of growing.
fn admit(room: Room, bases: u64, k: u8) -> Result<()> {
    room.admit(&[(bases, 14), (bases.min(1 << (2 * k)), 60)], REMEDY)
}

/// Reads of a random genome, in which one base in about 250 is wrong.
pub fn generate(reads: u32, k: u8, room: Room) -> Result<Vec<u8>> {
    let reads = u64::from(reads);
    admit(room, reads * (READ + 1), k)?;
    let mut bases = Vec::with_capacity((reads * (READ + 1)) as usize);
    for read in 0..reads {
        let start = random(1 << 60 | read) % (reads * READ / COVERAGE);
        bases.extend((0..READ).map(|at| {
            let noise = random(1 << 61 | (read * READ + at));
            let base = if (noise >> 2).is_multiple_of(188) { noise } else { random(start + at) };
            b"ACGT"[base as usize % 4]
        }));
        bases.push(b'N');
    }
    Ok(bases)
}

pub fn parse(text: Text<'_>, k: u8, room: Room) -> Result<Vec<u8>> {
    // The parser holds a whole record, so it must not be given more than fits.
    let mut text = text.bytes.take(room.0 / 4);
    let without_blanks = Filter(&mut text, |byte| (byte != b' ' && byte != b'\t').then_some(byte));
    let bases = records(BufReader::new(without_blanks), k, room);
    if text.limit() == 0 {
        room.admit(&[(room.0 / 4 + 1, 4)], REMEDY)?;
    }
    bases
}

fn records(mut text: impl BufRead + Send, k: u8, room: Room) -> Result<Vec<u8>> {
    let mut skipped = 0;
    while text.fill_buf().map_err(|error| error.to_string())?.starts_with(b"\n") {
        skipped += 1;
        text.consume(1);
    }
    let explain = |error: ParseError| {
        let line = skipped + error.position.line.max(1);
        match error.kind {
            ParseErrorKind::Io => error.msg,
            ParseErrorKind::EmptyFile => "it is empty; give a FASTA or FASTQ file".into(),
            ParseErrorKind::UnknownFormat => {
                format!("line {line}: a FASTA file starts with >, and a FASTQ file with @")
            }
            ParseErrorKind::UnexpectedEnd => {
                format!("line {line}: the file ends inside a record; is it cut short?")
            }
            _ => format!("line {line}: {}; a FASTQ record is four lines, with no gap", error.msg),
        }
    };
    let (mut reader, mut bases) = (needletail::parse_fastx_reader(text).map_err(explain)?, vec![]);
    while let Some(record) = reader.next() {
        let record = record.map_err(explain)?;
        let (letters, first) = (record.raw_seq(), skipped + record.start_line_number() + 1);
        if let Some(at) = letters.iter().position(|it| !CODES.contains(&it.to_ascii_uppercase())) {
            let line = first + letters[..at].iter().filter(|it| **it == b'\n').count() as u64;
            let letter = shown(&String::from_utf8_lossy(&letters[at..=at]));
            return Err(format!("line {line}: {letter} is not a base; give DNA or RNA"));
        }
        admit(room, (bases.len() + letters.len()) as u64, k)
            .map_err(|cause| format!("line {first}: {cause}"))?;
        bases.extend_from_slice(&record.normalize(false));
        bases.push(b'N');
    }
    Ok(bases)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: impl Read + Send) -> Result<Vec<u8>> {
        super::parse(Text::new(text), 21, Room(1 << 20))
    }

    #[test]
    fn a_file_gives_the_same_bases_however_it_was_saved() {
        for text in [
            ">one\nACGT\nTR\n>two\nGG\n",
            "\u{feff}\r\n>one\r\nacgu \r\n\r\ntn\r\n>two\r\nGG",
            ">one\rACGTTN\r>two\rGG\r",
            "@one\r\nACGTTN\r\n+\r\n@IIIII\r\n@two\r\nGG\r\n+two\r\nII \r\n \r\n",
        ] {
            assert_eq!(parse(text.as_bytes()).unwrap(), b"ACGTTNNGGN", "{text}");
        }
    }

    #[test]
    fn a_refusal_names_the_line_and_the_cause() {
        for (text, cause) in [
            ("\n>protein\nACG\nMKLV\n", "line 4: \"L\" is not a base"),
            ("\nACGT\n", "line 2: a FASTA file starts"),
            ("@a\nAC\n+\nII\n@b\nACG\n+\nII\n", "line 5: Sequence length is 3"),
            ("@a\nAC\n+\nII\n@b\nACG", "line 6: the file ends"),
            ("", "it is empty"),
        ] {
            let refusal = parse(text.as_bytes()).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
        let endless = b">one\n".chain(std::io::repeat(b'A'));
        assert!(parse(endless).unwrap_err().contains("room for 1 MiB"));
    }
}
