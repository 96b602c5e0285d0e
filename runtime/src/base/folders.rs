//! Making a new folder durable.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;

/// Syncs `folder` and those above it, any of which may be new. One that we may not read, or that
/// cannot be synced, was not made by us.
pub(crate) fn sync_upwards(folder: &Path) -> io::Result<()> {
    let folder = folder.canonicalize()?;
    File::open(&folder)?.sync_all()?;
    let foreign =
        [ErrorKind::PermissionDenied, ErrorKind::InvalidInput, ErrorKind::ReadOnlyFilesystem];
    for above in folder.ancestors().skip(1) {
        match File::open(above).and_then(|above| above.sync_all()) {
            Err(error) if !foreign.contains(&error.kind()) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
