//! Which files a path, a folder or a glob names, and which of them have been read.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};

use super::compression::Compression;
use super::folder::{self, Folder, is_hidden};
use super::io_failure;
use crate::base::codec;
use crate::base::failure::Failure;

/// The names of those that were read are part of a source's position.
const MOST_FILES: usize = 100_000;
/// So many files are remembered even when they are gone, as they may come back.
const ALWAYS_REMEMBERED: usize = 1000;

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
}

impl Listed {
    /// A file that is compressed after it was read is still that file.
    pub(super) fn id(&self) -> u64 {
        let is_compressed = Compression::of(&self.name).is_some();
        let name = if is_compressed { self.name.with_extension("") } else { self.name.clone() };
        codec::digest(serde_bytes::Bytes::new(name.as_os_str().as_encoded_bytes()))
    }

    fn size(&self) -> (bool, u64) {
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
            Choice::Matching(glob) => glob.matches_with(&name.to_string_lossy(), options),
        };
        let place = self.folder.locate(Path::new(""));
        let mut files = self.folder.list(levels).map_err(io_failure(&place))?;
        files.retain(|(name, _)| is_chosen(name));
        if files.len() > MOST_FILES {
            let message =
                format!("it has over {MOST_FILES} files to read; move away those that have been");
            return Err(Failure::fatal(message).context(place.display()));
        }
        files.sort();
        Ok(files.into_iter().map(|(name, bytes)| Listed { name, bytes }).collect())
    }
}

/// The files that were read to their end: whether each was compressed, and its length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Finished(Arc<BTreeMap<u64, (bool, u64)>>);

impl Finished {
    pub(super) fn add(&mut self, file: &Listed) {
        Arc::make_mut(&mut self.0).insert(file.id(), file.size());
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Those of `files` that are still to be read. It forgets files that are gone, if there are many.
    pub(super) fn rest(
        &mut self,
        files: &[Listed],
        folder: &dyn Folder,
    ) -> Result<Vec<Listed>, Failure> {
        let (mut ids, mut rest) = (BTreeSet::new(), Vec::new());
        for file in files {
            let (is_first, (is_compressed, bytes)) = (ids.insert(file.id()), file.size());
            let problem = match self.0.get(&file.id()) {
                Some(&(was, had)) if was == is_compressed && had != bytes => format!(
                    "it had {had} bytes when it was read, and now has {bytes}; a file must appear \
                     whole, as by a rename, and then not change"
                ),
                Some(_) => continue,
                None if is_first => {
                    rest.push(file.clone());
                    continue;
                }
                None => "it is there uncompressed too, or in another form; keep one".to_owned(),
            };
            return Err(Failure::fatal(problem).context(folder.locate(&file.name).display()));
        }
        let present = ids.len() - rest.len();
        if !files.is_empty() && self.0.len() > present + ALWAYS_REMEMBERED {
            Arc::make_mut(&mut self.0).retain(|id, _| ids.contains(id));
        }
        Ok(rest)
    }
}
