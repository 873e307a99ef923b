//! Reading the files that Gasline has written, as people may have saved them since.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// A kind of file.
pub struct Format {
    /// The command that writes it.
    pub writer: &'static str,
    /// Its `format` field.
    pub version: u32,
    /// The most bytes that one may have.
    pub limit: u64,
}

impl Format {
    /// Gives `parse` a file's bytes, and puts the file's name before its error.
    pub fn read<T>(
        &self,
        path: &Path,
        parse: impl FnOnce(&[u8]) -> Result<T, String>,
    ) -> Result<T, String> {
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(self.limit + 1).read_to_end(&mut bytes))
            .map_err(|cause| format!("cannot read {}: {cause}", path.display()))?;
        parse(&bytes).map_err(|why| format!("{} {why}", path.display()))
    }

    /// The error completes a sentence that starts with the file's name.
    pub fn parse<T: DeserializeOwned>(&self, bytes: &[u8]) -> Result<T, String> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        if bytes.len() as u64 > self.limit {
            return Err(format!("is over the limit of {} MiB", self.limit >> 20));
        }
        if matches!(bytes, [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
            return Err("is UTF-16; save it as UTF-8".into());
        }
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let Versioned { format } =
            serde_json::from_slice(bytes).map_err(|cause| self.malformed(&cause))?;
        if format != self.version {
            return Err(format!(
                "has format {format}, but this release reads format {}; use a newer gasline",
                self.version
            ));
        }
        serde_json::from_slice(bytes).map_err(|cause| self.malformed(&cause))
    }

    fn malformed(&self, cause: &serde_json::Error) -> String {
        // The message may quote a value of any length.
        let mut text = cause.to_string();
        if text.len() > 200 {
            text.truncate(text.floor_char_boundary(100));
            text += &format!("... at line {} column {}", cause.line(), cause.column());
        }
        format!("is not a file that `{}` wrote: {text}", self.writer)
    }
}
