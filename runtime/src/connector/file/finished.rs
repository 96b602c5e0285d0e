//! Which files have been read, and whether one of such a name is still that file.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::compression::Compression;
use super::folder::Folder;
use super::io_failure;
use super::listing::Listed;
use crate::base::failure::Failure;
use crate::base::time::Timestamp;

/// So many files are remembered even when they are gone, as they may come back.
const ALWAYS_REMEMBERED: usize = 1000;

/// A Parquet file ends with the sizes and ranges of all its columns, so only this much of it counts.
pub(super) const TAIL_BYTES: u64 = 64 << 10;

/// The length and the CRC-32 of what a file holds, once it is decompressed.
pub(super) type Content = (u64, u32);

/// The files that were read to their end: whether each was compressed, and its length.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Finished(Arc<BTreeMap<u64, (bool, u64)>>);

/// When each of those was last written, and its content. Stored formats 1 and 2 do not say.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Proofs(Arc<BTreeMap<u64, (Timestamp, Content)>>);

impl Finished {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// How a source tells its files from others.
#[derive(Clone, Copy)]
pub(super) struct Rules {
    /// Whether only so many bytes at a file's end count, as reading it all would double the transfer.
    pub(super) tail_bytes: Option<u64>,
    /// Whether a name may be used again for another file.
    pub(super) is_watched: bool,
}

impl Rules {
    /// The content of `file`, and that of its first `prefix` bytes.
    pub(super) fn measure(
        self,
        folder: &dyn Folder,
        file: &Listed,
        prefix: u64,
    ) -> Result<[Content; 2], Failure> {
        let measure = || {
            let (mut raw, (length, _)) = folder.open(&file.name)?;
            let mut length = raw
                .seek(SeekFrom::Start(self.tail_bytes.map_or(0, |it| length.saturating_sub(it))))?;
            let mut bytes = flate2::CrcReader::new(match Compression::of(&file.name) {
                Some(compression) => compression.decode(raw),
                None => Box::new(raw),
            });
            length +=
                io::copy(&mut (&mut bytes).take(prefix.saturating_sub(length)), &mut io::sink())?;
            let start = (length, bytes.crc().sum());
            length += io::copy(&mut bytes, &mut io::sink())?;
            Ok([(length, bytes.crc().sum()), start])
        };
        measure().map_err(io_failure(&folder.locate(&file.name)))
    }
}

/// A source's memory of its files.
pub(super) struct History<'a>(pub(super) &'a mut Finished, pub(super) &'a mut Proofs);

impl History<'_> {
    pub(super) fn add(&mut self, file: &Listed, content: Content) {
        Arc::make_mut(&mut self.0.0).insert(file.id(), file.size());
        Arc::make_mut(&mut self.1.0).insert(file.id(), (file.modified, content));
    }

    fn retain(&mut self, keep: impl Fn(&u64) -> bool) {
        Arc::make_mut(&mut self.0.0).retain(|id, _| keep(id));
        Arc::make_mut(&mut self.1.0).retain(|id, _| keep(id));
    }

    /// Whether `file` is as it was when it was read, by its length and its time.
    fn is_untouched(&self, file: &Listed) -> bool {
        let has_its_time = self.1.0.get(&file.id()).is_none_or(|(time, _)| *time == file.modified);
        has_its_time && self.0.0.get(&file.id()) == Some(&file.size())
    }

    /// Whether `file`, which has the name of one that was read, is another.
    fn is_another(
        &mut self,
        file: &Listed,
        folder: &dyn Folder,
        rules: Rules,
    ) -> Result<bool, Failure> {
        let ((was_compressed, had), (is_compressed, has)) = (self.0.0[&file.id()], file.size());
        let refuse = |how: String| {
            let message =
                format!("{how}; a file must appear whole, as by a rename, and then not change");
            Err(Failure::fatal(message).context(folder.locate(&file.name).display()))
        };
        let resized = || refuse(format!("it had {had} bytes when it was read, and now has {has}"));
        let Some(&(_, read)) = self.1.0.get(&file.id()) else {
            return if was_compressed == is_compressed { resized() } else { Ok(false) };
        };
        match rules.measure(folder, file, read.0)? {
            [all, _] if all == read => {
                self.add(file, read);
                Ok(false)
            }
            [_, start] if start != read && rules.is_watched => Ok(true),
            _ if was_compressed == is_compressed && had != has => resized(),
            _ => refuse("it holds other records than when it was read".to_owned()),
        }
    }

    /// Those of `files` that are still to be read. It forgets files that are gone, if there are many.
    pub(super) fn rest(
        &mut self,
        files: &[Listed],
        folder: &dyn Folder,
        rules: Rules,
    ) -> Result<Vec<Listed>, Failure> {
        // Those that stored format 2 lists get their proofs now, before another file can take their names.
        for file in files.iter().filter(|_| rules.is_watched) {
            if !self.1.0.contains_key(&file.id()) && self.is_untouched(file) {
                self.add(file, rules.measure(folder, file, 0)?[0]);
            }
        }
        // While a file is being compressed, both forms are there.
        let untouched: BTreeSet<_> =
            files.iter().filter(|it| self.is_untouched(it)).map(Listed::id).collect();
        let (mut ids, mut rest) = (untouched.clone(), Vec::new());
        for file in files.iter().filter(|file| !untouched.contains(&file.id())) {
            if !ids.insert(file.id()) && rest.iter().any(|it: &Listed| it.id() == file.id()) {
                let problem = "it is there uncompressed too, or in another form; keep one";
                return Err(Failure::fatal(problem).context(folder.locate(&file.name).display()));
            }
            if !self.0.0.contains_key(&file.id()) {
                rest.push(file.clone());
            } else if self.is_another(file, folder, rules)? {
                Arc::make_mut(&mut self.0.0).remove(&file.id());
                Arc::make_mut(&mut self.1.0).remove(&file.id());
                rest.push(file.clone());
            }
        }
        let present = ids.len() - rest.len();
        if !files.is_empty() && self.0.0.len() > present + ALWAYS_REMEMBERED {
            self.retain(|id| ids.contains(id));
        }
        Ok(rest)
    }
}
