//! The names in a sink's folder: giving files their real ones, and judging those that are there.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::encoding::EXTENSIONS;
use crate::base::failure::Failure;
use crate::connector::file::folder::Folder;
use crate::connector::file::io_failure;
use crate::dataflow::endpoint::{BatchId, Recovery};

/// The name of a batch's file of this number. They sort in their order.
pub(super) fn published(batch: BatchId, number: usize, extension: &str) -> String {
    match number {
        0 => format!("{batch}.{extension}"),
        _ => format!("{batch}_{number:07}.{extension}"),
    }
}

pub(super) fn pending(batch: BatchId, number: usize) -> PathBuf {
    format!(".{}", published(batch, number, "pending")).into()
}

/// The batch that `file` is of, if its name has this start and one of these extensions.
fn batch_of(file: &Path, start: &str, extensions: &[&str]) -> Option<BatchId> {
    let (stem, extension) = file.file_name()?.to_str()?.strip_prefix(start)?.rsplit_once('.')?;
    stem.split('_').next().filter(|_| extensions.contains(&extension))?.parse().ok()
}

/// Refuses a folder that does not go with the store, and removes what will never be committed.
pub(super) fn recover(
    folder: &dyn Folder,
    levels: usize,
    recovery: &Recovery,
) -> Result<(), Failure> {
    let place = folder.locate(Path::new(""));
    let failure = io_failure(&place);
    let refuse = |reason: &str| Err(Failure::fatal(reason).context(place.display()));
    let marker = PathBuf::from(format!(".standfast-{:016x}", recovery.store));
    let is_marked = folder.has_file(&marker).map_err(&failure)?;
    if recovery.expects_output() && !is_marked {
        return refuse(
            "the store says that earlier output was written, but not to this folder; name the \
             same folder, or use a new store, or set `output.accept_rollback`",
        );
    }
    let check_owner = || {
        let owner = folder.open(&marker).and_then(|(bytes, _)| io::read_to_string(bytes));
        match owner.map_err(&failure)? == recovery.name() {
            true => Ok(()),
            false => refuse("another sink of this job writes to it; give each a folder of its own"),
        }
    };
    // Otherwise that sink's files would be taken for another run's.
    if is_marked {
        check_owner()?;
    }
    let files = match folder.list(levels) {
        Err(error) if error.kind() == ErrorKind::NotFound && !is_marked => Vec::new(),
        files => files.map_err(&failure)?,
    };
    for batch in files.iter().filter_map(|(file, _)| batch_of(file, "", &EXTENSIONS)) {
        if batch.job() != recovery.job() {
            return refuse(
                "it holds the output of a run with another store, or with none, and this \
                 run would repeat that; use that run's store, or an empty folder",
            );
        }
        recovery.check_not_ahead(&batch).map_err(|it| it.context(place.display()))?;
    }
    if !is_marked {
        folder.create_once(&marker, recovery.name().as_bytes()).map_err(&failure)?;
        check_owner()?;
    }
    let is_abandoned = |file: &Path| {
        batch_of(file, ".", &["pending"]).is_some_and(|it| recovery.is_abandoned(&it))
    };
    for (file, _) in files.iter().filter(|(file, _)| is_abandoned(file)) {
        match folder.remove(file) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(failure(error)),
            _ => {}
        }
    }
    Ok(())
}

/// Gives the files of `batch` their `names`, unless they have them.
pub(super) fn publish(
    folder: &dyn Folder,
    batch: BatchId,
    names: &[String],
    may_be_gone: bool,
) -> Result<(), Failure> {
    let mut changed = BTreeSet::from([Path::new("")]);
    for (number, name) in names.iter().map(Path::new).enumerate() {
        let (hidden, place) = (pending(batch, number), folder.locate(name));
        match folder.rename(&hidden, name) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(io_failure(&folder.locate(&hidden))(error));
            }
            Err(_) if !folder.has_file(name).map_err(io_failure(&place))? => {
                if may_be_gone {
                    tracing::warn!(file = %place.display(), "an earlier file is not here, and is taken as published");
                    continue;
                }
                let message = "this file should have been published, but is gone; put it back, or \
                               if it was published and then moved, set `output.accept_rollback`";
                return Err(Failure::fatal(message).context(place.display()));
            }
            _ => changed.extend(name.parent()),
        }
    }
    changed
        .into_iter()
        .rev()
        .try_for_each(|within| folder.sync(within).map_err(io_failure(&folder.locate(within))))
}
