//! Which files a path, a folder or a glob names.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::{MatchOptions, Pattern};

use super::compression::Compression;
use super::folder::{self, Folder, Stamp, is_hidden};
use super::io_failure;
use crate::base::codec;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;

/// The names of those that were read are part of a source's position.
const MOST_FILES: usize = 100_000;
/// What Spark and Hadoop leave beside their files.
const MARKERS: [&str; 3] = ["_SUCCESS", "_metadata", "_common_metadata"];

#[derive(Clone, Debug)]
enum Choice {
    One(PathBuf),
    All,
    Matching(Pattern),
}

#[derive(Clone, Debug)]
pub(super) struct Listing {
    pub(super) folder: Arc<dyn Folder>,
    choice: Choice,
}

#[derive(Clone, Debug)]
pub(super) struct Listed {
    pub(super) name: PathBuf,
    pub(super) bytes: u64,
    pub(super) modified: Timestamp,
}

impl Listed {
    /// A file that is compressed after it was read is still that file.
    pub(super) fn id(&self) -> u64 {
        let is_compressed = Compression::of(&self.name).is_some();
        let name = if is_compressed { self.name.with_extension("") } else { self.name.clone() };
        codec::digest(serde_bytes::Bytes::new(name.as_os_str().as_encoded_bytes()))
    }

    /// Whether it is compressed, and its length.
    pub(super) fn size(&self) -> (bool, u64) {
        (Compression::of(&self.name).is_some(), self.bytes)
    }
}

impl Listing {
    pub(super) fn new(place: &Path) -> Result<Self, Failure> {
        let is_plain = |part: &Path| !part.to_string_lossy().contains(['*', '?', '[']);
        let (whole, failure) = (folder::open(place), io_failure(place));
        if let (Ok(whole), Some((parent, name))) = (&whole, place.parent().zip(place.file_name()))
            && whole.has_file(Path::new("")).map_err(&failure)?
        {
            return Ok(Self { folder: folder::open(parent)?, choice: Choice::One(name.into()) });
        }
        if is_plain(place) || place.is_dir() {
            return Ok(Self { folder: whole?, choice: Choice::All });
        }
        let base =
            place.ancestors().find(|it| is_plain(it) || it.is_dir()).unwrap_or(Path::new(""));
        let pattern = Pattern::new(&place.strip_prefix(base)?.to_string_lossy());
        let pattern = pattern.map_err(|error| Failure::fatal(error).context(place.display()))?;
        Ok(Self { folder: folder::open(base)?, choice: Choice::Matching(pattern) })
    }

    /// The files, in order of name.
    pub(super) fn list(&self) -> Result<Vec<Listed>, Failure> {
        let levels = match &self.choice {
            Choice::One(_) => 1,
            Choice::Matching(glob) if !glob.as_str().contains("**") => {
                glob.as_str().split('/').count()
            }
            _ => usize::MAX,
        };
        let options = MatchOptions {
            require_literal_separator: true,
            require_literal_leading_dot: true,
            ..MatchOptions::new()
        };
        let is_chosen = |name: &Path| match &self.choice {
            Choice::One(one) => name == one,
            Choice::All => !name.file_name().is_some_and(is_hidden),
            Choice::Matching(glob) => {
                glob.matches_with(&name.to_string_lossy(), options)
                    && !MARKERS.iter().any(|it| name.ends_with(it))
            }
        };
        let place = self.folder.locate(Path::new(""));
        let mut files = self.folder.list(levels).map_err(io_failure(&place))?;
        files.retain(|(name, _)| is_chosen(name));
        if files.len() > MOST_FILES {
            let message =
                format!("it has over {MOST_FILES} files to read; move away those that have been");
            return Err(Failure::fatal(message).context(place.display()));
        }
        // Paths would compare folder by folder, and so put `day/1` before `day-2/1`.
        files.sort_by(|(a, _), (b, _)| a.as_os_str().cmp(b.as_os_str()));
        let listed = |(name, (bytes, modified)): (_, Stamp)| Listed {
            name,
            bytes,
            modified: modified.into(),
        };
        Ok(files.into_iter().map(listed).collect())
    }
}
