//! Reading the applications' files. An error here is a sentence for the user.

pub mod matrix_market;
pub mod text;

use std::fs::File;
use std::io::{self, BufRead};
use std::path::Path;

use self::text::Text;

pub type Result<T> = std::result::Result<T, String>;

/// Gives `parse` the text of a file, which is unpacked if its name ends in `.gz`.
pub fn read<T>(path: &Path, parse: impl FnOnce(Text<'_>) -> Result<T>) -> Result<T> {
    let open = || -> io::Result<_> {
        let file = File::open(path)?;
        let mut text = match path.extension().is_some_and(|it| it.eq_ignore_ascii_case("gz")) {
            true => Text::new(flate2::read::MultiGzDecoder::new(file)),
            false => Text::new(file),
        };
        // A folder or a bad archive fails here, and so not as a fault of line 1.
        text.bytes.fill_buf()?;
        Ok(text)
    };
    let text = open().map_err(|error| error.to_string());
    text.and_then(parse).map_err(|cause| format!("{}: {cause}", path.display()))
}

/// The start of a field, fit for a message.
pub fn shown(field: &str) -> String {
    format!("\"{}\"", String::from_iter(field.chars().take(24)).escape_default())
}
