//! The bases of all reads in one string, where an `N` after each keeps k-mers from joining two.

use std::io::{BufRead, BufReader, Read};

use needletail::Sequence;

use crate::applications::input::text::{Filter, Text};
use crate::applications::input::{Result, shown};
use crate::applications::random;
use crate::applications::room::Room;

const READ: u64 = 100;
const COVERAGE: u64 = 10;

/// The IUPAC codes for nucleotides and gaps. Any other letter is not DNA or RNA.
const CODES: &[u8] = b"ACGTUNRYSWKMBDHVX-.";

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
    // A line is held whole, so the parser must not be given more than fits.
    let mut text = text.bytes.take(room.0 / 4);
    let without_blanks = Filter(&mut text, |byte| (byte != b' ' && byte != b'\t').then_some(byte));
    let bases = records(BufReader::new(without_blanks), k, room);
    if text.limit() == 0 {
        room.admit(&[(room.0 / 4 + 1, 4)], REMEDY)?;
    }
    bases
}

fn records(text: impl BufRead, k: u8, room: Room) -> Result<Vec<u8>> {
    let mut reader = Reader { text, line: Vec::new(), number: 0, bases: Vec::new(), k, room };
    if !reader.next_filled()? {
        return Err("it is empty; give a FASTA or FASTQ file".into());
    }
    match reader.line[0] {
        b'>' => reader.fasta()?,
        b'@' => reader.fastq()?,
        _ => return Err(reader.fault("a FASTA file starts with >, and a FASTQ file with @")),
    }
    Ok(reader.bases)
}

/// Needletail's own reader takes no FASTQ whose lines are wrapped.
struct Reader<R> {
    text: R,
    /// The current line, without its ending.
    line: Vec<u8>,
    number: u64,
    bases: Vec<u8>,
    k: u8,
    room: Room,
}

impl<R: BufRead> Reader<R> {
    fn fasta(&mut self) -> Result<()> {
        while self.next()? {
            match self.line.first() {
                Some(b'>') => self.end_read()?,
                _ => self.take_bases()?,
            }
        }
        self.end_read()
    }

    fn fastq(&mut self) -> Result<()> {
        loop {
            self.fastq_record()?;
            if !self.next_filled()? {
                return Ok(());
            }
            if self.line[0] != b'@' {
                return Err(
                    self.fault("a FASTQ record starts with @; has the last too many qualities?")
                );
            }
        }
    }

    /// Reads what follows a record's name. Qualities may start with `@` or `+`, so only their
    /// number shows where they end.
    fn fastq_record(&mut self) -> Result<()> {
        let first = self.number;
        let cut_short =
            || format!("line {first}: the file ends inside this record; is it cut short?");
        let mut length = 0;
        loop {
            if !self.next()? {
                return Err(cut_short());
            }
            if self.line.starts_with(b"+") {
                break;
            }
            self.take_bases()?;
            length += self.line.len();
        }
        let mut qualities = 0;
        while qualities < length {
            if !self.next()? {
                return Err(cut_short());
            }
            if self.line.is_empty() {
                break;
            }
            qualities += self.line.len();
        }
        if qualities != length {
            return Err(format!(
                "line {first}: the record has {length} bases, but {qualities} qualities up to line {}",
                self.number
            ));
        }
        self.end_read()
    }

    fn take_bases(&mut self) -> Result<()> {
        if let Some(letter) = self.line.iter().find(|it| !CODES.contains(&it.to_ascii_uppercase()))
        {
            let letter = shown(&String::from_utf8_lossy(&[*letter]));
            return Err(self.fault(&format!("{letter} is not a base; give DNA or RNA")));
        }
        self.admit(self.line.len())?;
        self.bases.extend_from_slice(&self.line.normalize(false));
        Ok(())
    }

    fn end_read(&mut self) -> Result<()> {
        self.admit(1)?;
        self.bases.push(b'N');
        Ok(())
    }

    fn admit(&self, more: usize) -> Result<()> {
        admit(self.room, (self.bases.len() + more) as u64, self.k).map_err(|why| self.fault(&why))
    }

    /// Moves to the next line, if there is one.
    fn next(&mut self) -> Result<bool> {
        self.line.clear();
        self.number += 1;
        let read = self.text.read_until(b'\n', &mut self.line);
        self.line.pop_if(|last| *last == b'\n');
        Ok(read.map_err(|error| self.fault(&error.to_string()))? > 0)
    }

    /// Moves to the next line that is not empty, if there is one.
    fn next_filled(&mut self) -> Result<bool> {
        while self.next()? && self.line.is_empty() {}
        Ok(!self.line.is_empty())
    }

    fn fault(&self, cause: &str) -> String {
        format!("line {}: {cause}", self.number)
    }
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
            "@one\nACG\nTTN\n+\n@II\n+II\n\n@two\nGG\n+\n@\n+\n",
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
            ("@a\nAC\n+\nII\n@b\nACG\n+\nII\n", "line 5: the file ends"),
            ("@a\nACG\n+\nII\n@bb\nAC\n+\nII\n", "line 1: the record has 3 bases, but 5"),
            ("@a\nACG\n+\n\n@b\nA\n", "line 1: the record has 3 bases, but 0"),
            ("@a\nAC\n+\nII\nII\n", "line 5: a FASTQ record starts with @"),
            ("@a\nAC\n+\nII\n@b\nACG", "line 5: the file ends"),
            ("", "it is empty"),
        ] {
            let refusal = parse(text.as_bytes()).unwrap_err();
            assert!(refusal.contains(cause), "{refusal}");
        }
        let endless = b">one\n".chain(std::io::repeat(b'A'));
        assert!(parse(endless).unwrap_err().contains("room for 1 MiB"));
    }
}
