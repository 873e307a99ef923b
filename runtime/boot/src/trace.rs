//! A timeline in the JSON trace format that Perfetto opens.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::{Result, error};

/// Follows the comma after the last event.
const ENDING: &str = r#"{"ph":"M","pid":1,"name":"process_sort_index","args":{"sort_index":0}}]"#;

/// A file that is complete after every addition, so that a job may end at any moment.
pub struct TraceFile {
    file: File,
    path: PathBuf,
}

impl TraceFile {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).map_err(|cause| refusal(path, &cause))?;
        let mut trace = Self { file, path: path.into() };
        trace.add(b"[\n")?;
        Ok(trace)
    }

    /// Adds JSON objects, each followed by a comma.
    pub fn add(&mut self, events: &[u8]) -> Result<()> {
        let file = &mut self.file;
        let written = file.write_all(events).and_then(|()| match file.stream_position() {
            Ok(end) => {
                file.write_all(ENDING.as_bytes()).and_then(|()| file.seek(SeekFrom::Start(end)))
            }
            // A pipe gets no ending, which the format allows.
            Err(_) => Ok(0),
        });
        written.map(drop).map_err(|cause| refusal(&self.path, &cause))
    }
}

fn refusal(path: &Path, cause: &std::io::Error) -> crate::Error {
    error!("cannot write the trace {}: {cause}", path.display())
}
