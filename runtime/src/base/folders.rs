//! Making a new folder durable, and private to its owner.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

/// Creates `folder`, and any above it, for its owner alone. One that exists stays as it is.
pub(crate) fn create_private(folder: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    builder.mode(0o700);
    builder.recursive(true).create(folder)
}

/// Makes `folder` in `root`, for its owner and for a group that may write to `root`. One that exists
/// is changed only if all users can read it, as earlier releases left it.
pub(crate) fn create_closed(folder: &Path, root: &Path) -> io::Result<()> {
    let is_new = !folder.exists();
    create_private(folder)?;
    #[cfg(unix)]
    if is_new || folder.metadata()?.permissions().mode() & 0o007 != 0 {
        let above = root.metadata()?.permissions().mode();
        let mode = if above & 0o020 == 0 { 0o700 } else { above & 0o2070 | 0o700 };
        if let Err(error) = std::fs::set_permissions(folder, PermissionsExt::from_mode(mode)) {
            tracing::warn!(folder = %folder.display(), %error, "cannot set who may read this folder");
        }
    }
    Ok(())
}

/// Options for a file that is open to the same users as `folder` is.
pub(crate) fn options_within(folder: &Path) -> OpenOptions {
    let mut options = File::options();
    #[cfg(unix)]
    options.mode(folder.metadata().map_or(0o600, |it| it.permissions().mode() & 0o660));
    options
}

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
