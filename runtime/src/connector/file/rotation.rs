//! Finding one's place among a log file and its rotated forms.
//!
//! A file is known by its content, since names move and copies have new inodes. The mark stays in
//! an old file until a line of the next has been read, so that it always says which file it means.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::family::{LogFile, family, inode, is_compressed, passed_over};
use super::lines::BOM;
use crate::base::data::LARGEST_RECORD_BYTES;
use crate::base::error::explain_io;
use crate::base::failure::Failure;

/// So much of a file's start, and of what precedes the mark, is checked.
const SAMPLE_BYTES: u64 = 1024;

/// How much of which file has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogPosition {
    offset: u64,
    lines: u64,
    /// The CRC-32 of the two samples.
    sample: u32,
    /// It only decides between files that have the same samples.
    inode: u64,
    /// While no line has been read: when the log was first looked at.
    since: Option<SystemTime>,
}

/// Each line's number, and its text unless that is too long.
type Lines = Vec<(u64, Option<Vec<u8>>)>;

/// An open log.
#[derive(Debug)]
pub struct LogReader {
    live: Arc<Path>,
    /// It stays readable if it is deleted or moved away.
    file: File,
    name: PathBuf,
    /// Where that was, with links followed.
    target: PathBuf,
    mark: LogPosition,
    /// How long the file was at the last look.
    length: u64,
    skips_gaps: bool,
}

fn read_at(mut file: &File, offset: u64, most_bytes: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))?;
    file.take(most_bytes).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// The checksum of the samples, if the file is that long.
fn sample(file: &File, offset: u64) -> io::Result<Option<u32>> {
    let length = offset.min(SAMPLE_BYTES);
    let both = [read_at(file, 0, length)?, read_at(file, offset - length, length)?].concat();
    Ok((both.len() as u64 == 2 * length).then(|| crc32fast::hash(&both)))
}

impl LogPosition {
    fn fits(&self, file: &File) -> io::Result<bool> {
        Ok(sample(file, self.offset)? == Some(self.sample))
    }
}

/// The file that `mark` is in. Of several that fit, the same inode goes first, then the youngest.
fn locate(live: &Path, mark: LogPosition) -> io::Result<Option<(PathBuf, File)>> {
    let mut fitting = Vec::new();
    for member in family(live)? {
        let file = File::open(&member.path)?;
        if mark.fits(&file)? {
            fitting.push((inode(&file.metadata()?) == mark.inode, member.path, file));
        }
    }
    Ok(fitting.into_iter().max_by_key(|(same, ..)| *same).map(|(_, path, file)| (path, file)))
}

/// A writer that does not append goes on at its old offset after a truncation, and leaves zeros.
fn end_of_hole(file: &File) -> io::Result<u64> {
    let (mut end, mut wanted) = (0, 1);
    loop {
        let zeros =
            read_at(file, end, wanted)?.iter().take_while(|&&byte| byte == 0).count() as u64;
        if zeros < wanted {
            return Ok(end + zeros);
        }
        (end, wanted) = (end + zeros, 1 << 20);
    }
}

/// Whole lines from `mark` on, and the mark after them. `None` means that `mark` does not fit.
/// In a file that is `closed`, the last line needs no line break.
fn scan(
    file: &File,
    mark: LogPosition,
    closed: bool,
    (most_lines, most_bytes): (usize, usize),
) -> io::Result<Option<(Lines, LogPosition)>> {
    let first = if mark.offset == 0 { end_of_hole(file)? } else { mark.offset };
    let (mut start, mut wanted) = (first, most_bytes.clamp(4096, 1 << 20) as u64);
    let (bytes, at_end) = loop {
        let bytes = read_at(file, start, wanted)?;
        let at_end = (bytes.len() as u64) < wanted;
        if at_end || bytes.contains(&b'\n') {
            break (bytes, at_end);
        } else if bytes.len() > LARGEST_RECORD_BYTES {
            start += wanted;
        } else {
            wanted *= 2;
        }
    };
    let mut next = LogPosition { inode: inode(&file.metadata()?), since: None, ..mark };
    let mut lines = Lines::new();
    let is_whole = |line: &&[u8]| line.ends_with(b"\n") || (closed && at_end);
    for line in bytes.split_inclusive(|&byte| byte == b'\n').take_while(is_whole).take(most_lines) {
        let text = line.strip_prefix(BOM).unwrap_or(line);
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let fits = (start == first || !lines.is_empty()) && text.len() <= LARGEST_RECORD_BYTES;
        start += line.len() as u64;
        (next.offset, next.lines) = (start, next.lines + 1);
        lines.push((next.lines, fits.then(|| text.to_vec())));
    }
    // Checked last, so that a truncation in the midst of all this is noticed.
    let Some(sample) = sample(file, next.offset)? else { return Ok(None) };
    Ok(mark.fits(file)?.then_some((lines, LogPosition { sample, ..next })))
}

impl LogReader {
    /// Opens the log at `mark`.
    pub(super) fn find(
        live: Arc<Path>,
        mark: LogPosition,
        skips_gaps: bool,
    ) -> Result<Self, Failure> {
        // In the midst of a rotation the live file may be missing, so any such error is retried.
        let failed = |error| Failure::transient(explain_io(&error)).context(live.display());
        if mark.offset > 0 {
            let before = family(&live).map_err(failed)?;
            if let Some((name, file)) = locate(&live, mark).map_err(failed)? {
                return Ok(Self::new(live, (name, file), mark, skips_gaps));
            }
            let message = format!(
                "the job had read {} lines of a file that is no longer here, under this or a \
                 rotated name, so the lines after those may be lost",
                mark.lines
            );
            if before != family(&live).map_err(failed)? {
                return Err(Failure::transient("it is being rotated").context(live.display()));
            } else if !skips_gaps {
                return Err(Failure::fatal(message + "; to go on without them, use `skip_gaps`")
                    .context(live.display()));
            }
            tracing::warn!(file = %live.display(), "{message}");
        }
        let is_ours =
            |it: &LogFile| fs::metadata(&it.path).is_ok_and(|it| inode(&it) == mark.inode);
        if mark.offset == 0
            && mark.inode != 0
            && live.is_symlink()
            && !skips_gaps
            && !family(&live).map_err(failed)?.iter().any(is_ours)
        {
            let message = "it points to another file than when the job last looked, and lines of the \
                           earlier one may be lost; to go on without them, use `skip_gaps`";
            return Err(Failure::fatal(message).context(live.display()));
        }
        // If nothing has been read yet, all that was written since the first look is still to come.
        let is_unread = |member: &LogFile| {
            let written = fs::metadata(&member.path).and_then(|it| it.modified()).ok();
            mark.since.is_some()
                && written >= mark.since
                && !member.is_empty
                && !is_compressed(&member.path)
        };
        let unread = family(&live).map_err(failed)?.into_iter().find(is_unread);
        let name = unread.map_or(live.to_path_buf(), |member| member.path);
        let (file, mark) = (
            File::open(&name).map_err(failed)?,
            LogPosition { since: mark.since, ..LogPosition::default() },
        );
        Ok(Self::new(live, (name, file), mark, skips_gaps))
    }

    fn new(
        live: Arc<Path>,
        (name, file): (PathBuf, File),
        mark: LogPosition,
        skips_gaps: bool,
    ) -> Self {
        let target = name.canonicalize().unwrap_or_else(|_| name.clone());
        Self { live, file, name, target, mark, length: 0, skips_gaps }
    }

    pub(super) fn mark(&self) -> LogPosition {
        self.mark
    }

    /// The name under which the file was opened.
    pub(super) fn name(&self) -> &Path {
        &self.name
    }

    /// The next lines. If the mark has not moved, there is nothing new.
    pub(super) fn read(&mut self, most_lines: usize, most_bytes: usize) -> Result<Lines, Failure> {
        self.advance((most_lines, most_bytes)).map_err(|error| {
            let is_fatal = error.kind() == io::ErrorKind::Unsupported;
            let error = explain_io(&error);
            let failure = if is_fatal { Failure::fatal(error) } else { Failure::transient(error) };
            failure.context(self.live.display())
        })
    }

    fn advance(&mut self, most: (usize, usize)) -> io::Result<Lines> {
        let Some((lines, mark)) = scan(&self.file, self.mark, false, most)? else {
            return self.after_truncation().map(|()| Lines::new());
        };
        let metadata = self.file.metadata()?;
        self.length = self.length.max(metadata.len());
        if self.mark.offset == 0 && self.mark.since.is_none() {
            // Its own time, as file systems have a coarser clock than ours.
            self.mark.since = Some(metadata.modified()? + Duration::from_nanos(1));
        }
        if self.mark.offset == 0 {
            self.mark.inode = mark.inode;
        }
        let is_live = fs::metadata(&self.live).is_ok_and(|it| inode(&it) == mark.inode);
        if !lines.is_empty() || is_live {
            self.mark = if lines.is_empty() { self.mark } else { mark };
            return Ok(lines);
        }
        // The writer is done with this file only once it has written to a later one.
        let members = family(&self.live)?;
        let Some(next) = self.successor(&members)? else { return Ok(lines) };
        match scan(&self.file, self.mark, true, most)? {
            Some((lines, _)) if lines.is_empty() => {}
            rest => {
                return Ok(rest.map_or_else(Lines::new, |(lines, mark)| self.reach(mark, lines)));
            }
        }
        let (file, target) = (File::open(&next.path)?, next.path.canonicalize()?);
        self.check_passed_over(&members, &target)?;
        let is_closed = members.iter().skip_while(|it| *it != next).skip(1).any(|it| !it.is_empty);
        match scan(&file, LogPosition::default(), is_closed, most)? {
            Some((lines, mark)) if !lines.is_empty() && members == family(&self.live)? => {
                (self.file, self.name, self.target, self.length) =
                    (file, next.path.clone(), target, 0);
                Ok(self.reach(mark, lines))
            }
            _ => Ok(Lines::new()),
        }
    }

    /// A link may have been pointed elsewhere more than once since it was last looked at.
    fn check_passed_over(&self, members: &[LogFile], next: &Path) -> io::Result<()> {
        let ours = self.file.metadata()?;
        let is_ours =
            |it: &LogFile| fs::metadata(&it.path).is_ok_and(|it| inode(&it) == inode(&ours));
        if !self.live.is_symlink() || members.iter().any(is_ours) || self.skips_gaps {
            return Ok(());
        }
        let Some(missed) = passed_over(&self.target, &ours, next)? else { return Ok(()) };
        let message = format!(
            "it may have pointed to {} for a while, and that was not read; to go on without it, use `skip_gaps`",
            missed.display()
        );
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    fn reach(&mut self, mark: LogPosition, lines: Lines) -> Lines {
        self.mark = mark;
        lines
    }

    fn successor<'a>(&self, members: &'a [LogFile]) -> io::Result<Option<&'a LogFile>> {
        let ours = self.file.metadata()?;
        let is_ours = |member: &LogFile| {
            fs::metadata(&member.path).is_ok_and(|it| inode(&it) == inode(&ours))
        };
        let (own, since) = (members.iter().position(is_ours), ours.modified()?);
        let is_later = |(index, member): &(usize, &LogFile)| match own {
            Some(own) => *index > own,
            None => member.written.is_none_or(|written| written > since),
        };
        let mut later = members.iter().enumerate().filter(is_later).map(|(_, member)| member);
        self.check_compressed(members, own.is_some())?;
        Ok(later.find(|it| !it.is_empty && !is_compressed(&it.path)))
    }

    /// Refuses to pass over a later file that is compressed. Most tools keep a file's time when
    /// they compress it. If this one's did not, one such file is this very file.
    fn check_compressed(&self, members: &[LogFile], is_listed: bool) -> io::Result<()> {
        let seconds = |time: SystemTime| {
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
        };
        let ours = seconds(self.file.metadata()?.modified()?);
        let packed = members.iter().filter(|it| is_compressed(&it.path));
        let times: Vec<_> = packed
            .filter_map(|it| fs::metadata(&it.path).ok()?.modified().ok())
            .map(seconds)
            .collect();
        let may_be_ours = usize::from(!is_listed && !times.contains(&ours));
        if times.iter().filter(|&&time| time > ours).count() > may_be_ours && !self.skips_gaps {
            let message = "a rotated file was compressed before it was read; to go on without its lines, use `skip_gaps`";
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        Ok(())
    }

    fn after_truncation(&mut self) -> io::Result<()> {
        if let Some((name, file)) = locate(&self.live, self.mark)? {
            (self.name, self.file) = (name, file);
            return Ok(());
        }
        let unread = std::mem::take(&mut self.length).saturating_sub(self.mark.offset);
        if unread > 0 && !self.skips_gaps {
            let message = format!(
                "it was truncated with {unread} bytes unread, and no uncompressed copy is here; to go on without them, use `skip_gaps`"
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        tracing::warn!(file = %self.name.display(), lines = self.mark.lines, "the file was truncated, and no copy is here");
        self.mark = LogPosition::default();
        Ok(())
    }
}
