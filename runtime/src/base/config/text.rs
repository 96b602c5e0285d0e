//! Small files of text.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::base::error::{Error, ErrorKind, Result, fail};

const LARGEST_FILE_BYTES: u64 = 1 << 20;

pub(super) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(LARGEST_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::new(ErrorKind::Config, error))?;
    if read as u64 > LARGEST_FILE_BYTES {
        fail!(Config, "a settings file may have at most {LARGEST_FILE_BYTES} bytes");
    }
    match String::from_utf8(bytes) {
        Ok(text) if !text.contains('\0') => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        _ => fail!(Config, "it is not UTF-8 text; save it as UTF-8"),
    }
}
