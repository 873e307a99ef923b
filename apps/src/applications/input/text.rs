//! Text, whatever its byte order mark and line endings.

use std::io::{self, BufRead, BufReader, Read};

use super::Result;

const MAX_LINE: usize = 4096;

/// UTF-8 whose lines end in `\n`.
pub struct Text<'a> {
    pub bytes: BufReader<Box<dyn Read + Send + 'a>>,
    line: Vec<u8>,
    number: u64,
}

impl<'a> Text<'a> {
    pub fn new(bytes: impl Read + Send + 'a) -> Self {
        let decoded = encoding_rs_io::DecodeReaderBytesBuilder::new().strip_bom(true).build(bytes);
        let mut last = 0;
        let newlines = move |byte| match (std::mem::replace(&mut last, byte), byte) {
            (b'\r', b'\n') => None,
            (_, b'\r') => Some(b'\n'),
            _ => Some(byte),
        };
        let bytes = Box::new(Filter(decoded, newlines));
        Self { bytes: BufReader::with_capacity(64 << 10, bytes), line: Vec::new(), number: 0 }
    }

    /// Gives `visit` each line, until it returns something. An error gains the line's number.
    pub fn find<T>(
        &mut self,
        mut visit: impl FnMut(&str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut limited = self.bytes.by_ref().take(MAX_LINE as u64 + 1);
            let found = match limited.read_until(b'\n', &mut self.line) {
                Err(error) => Err(error.to_string()),
                Ok(0) => return Ok(None),
                Ok(..=MAX_LINE) => visit(&String::from_utf8_lossy(&self.line)),
                Ok(_) => {
                    Err(format!("it is over the limit of {MAX_LINE} bytes; is this a text file?"))
                }
            };
            if let Some(found) = found.map_err(|cause| format!("line {}: {cause}", self.number))? {
                return Ok(Some(found));
            }
        }
    }

    /// The same, for all the lines that are left.
    pub fn for_each(&mut self, mut visit: impl FnMut(&str) -> Result<()>) -> Result<()> {
        self.find(|line| visit(line).map(|()| None::<()>)).map(drop)
    }
}

/// Changes each byte of a reader by a function, which may also drop it.
pub struct Filter<R, F>(pub R, pub F);

impl<R: Read, F: FnMut(u8) -> Option<u8>> Read for Filter<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (len, mut kept) = (self.0.read(buffer)?, 0);
            for at in 0..len {
                if let Some(byte) = self.1(buffer[at]) {
                    buffer[kept] = byte;
                    kept += 1;
                }
            }
            if kept > 0 || len == 0 {
                return Ok(kept);
            }
        }
    }
}

#[test]
fn every_ending_is_one_even_between_two_reads() {
    let pieces = b"\xef\xbb\xbfa\rb\r".chain(&b"\n"[..]).chain(&b"c\r\n\nd"[..]);
    assert_eq!(io::read_to_string(Text::new(pieces).bytes).unwrap(), "a\nb\nc\n\nd");
}
