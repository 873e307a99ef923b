//! Reading the applications' files. An error here is a sentence for the user.

pub mod matrix_market;
pub mod text;

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use self::text::Text;

pub type Result<T> = std::result::Result<T, String>;

const GZIP: &[u8] = b"\x1f\x8b";

/// The first field of a block of BGZF, the gzip of `bgzip`, and where it is.
const BGZF_FIELD: &[u8] = b"BC\x02\x00";
const BGZF_FIELD_AT: usize = 12;

/// Gives `parse` the text of a file, which is unpacked if gzip or bgzip packed it.
pub fn read<T>(path: &Path, parse: impl FnOnce(Text<'_>) -> Result<T>) -> Result<T> {
    let open = || -> io::Result<_> {
        let mut file = File::open(path)?;
        let mut start = Vec::new();
        file.by_ref().take((BGZF_FIELD_AT + BGZF_FIELD.len()) as u64).read_to_end(&mut start)?;
        let is_packed = start.starts_with(GZIP);
        if is_packed && start.get(BGZF_FIELD_AT..) == Some(BGZF_FIELD) {
            check_last_block(&file)?;
        }
        let bytes = io::Cursor::new(start).chain(file);
        let mut text = match is_packed {
            true => Text::new(flate2::read::MultiGzDecoder::new(bytes)),
            false => Text::new(bytes),
        };
        // A folder or a bad archive fails here, and so not as a fault of line 1.
        text.bytes.fill_buf()?;
        Ok(text)
    };
    let text = open().map_err(|error| error.to_string());
    text.and_then(parse).map_err(|cause| format!("{}: {cause}", path.display()))
}

/// BGZF that is cut between two blocks is still good gzip, so it ends with an empty block.
fn check_last_block(file: &File) -> io::Result<()> {
    // The checksum and the length of the block's text.
    let mut trailer = [0; 8];
    // A pipe has no length, and its end cannot be seen yet.
    if let Some(at) = file.metadata()?.len().checked_sub(trailer.len() as u64) {
        file.read_exact_at(&mut trailer, at)?;
    }
    match trailer == [0; 8] {
        true => Ok(()),
        false => {
            Err(io::Error::other("it lacks the last block that bgzip writes; is it cut short?"))
        }
    }
}

/// The start of a field, fit for a message.
pub fn shown(field: &str) -> String {
    format!("\"{}\"", String::from_iter(field.chars().take(24)).escape_default())
}

#[test]
fn a_packed_file_is_known_by_its_contents() {
    use std::io::Write;
    let block = |text: &str| {
        let header = flate2::GzBuilder::new().extra([BGZF_FIELD, b"\0\0"].concat());
        let mut packer = header.write(Vec::new(), Default::default());
        packer.write_all(text.as_bytes()).unwrap();
        packer.finish().unwrap()
    };
    let text_of = |name: &str, bytes: &[u8]| {
        let path = std::env::temp_dir().join(format!("gasline-{}-{name}", std::process::id()));
        std::fs::write(&path, bytes).unwrap();
        let text = read(&path, |text| Ok(io::read_to_string(text.bytes).unwrap()));
        std::fs::remove_file(path).unwrap();
        text
    };
    let blocks = ["one\n", "two\n", ""].map(block);
    assert_eq!(text_of("a.bgz", &blocks.concat()).unwrap(), "one\ntwo\n");
    assert_eq!(text_of("unpacked.gz", b"one\n").unwrap(), "one\n");
    assert!(text_of("a.bgz", &blocks[..2].concat()).unwrap_err().contains("cut short"));
}
