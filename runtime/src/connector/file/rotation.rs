//! Finding one's place among a log file and its rotated forms.
//!
//! A file is known by its content, since names move and copies have new inodes. The mark stays in
//! an old file until a line of the next has been read, so that it always says which file it means.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::lines::BOM;
use crate::base::data::LARGEST_RECORD_BYTES;
use crate::base::failure::Failure;

/// So much of a file's start, and of what precedes the mark, is checked.
const SAMPLE_BYTES: u64 = 1024;
const COMPRESSED: [&str; 6] = ["gz", "bz2", "xz", "zst", "zip", "lz4"];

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

/// A file of the log, as it was listed.
#[derive(Clone, PartialEq)]
struct LogFile {
    path: PathBuf,
    born: SystemTime,
    /// When it was last written. The live file has none.
    written: Option<SystemTime>,
    is_empty: bool,
}

/// An open log.
#[derive(Debug)]
pub struct LogReader {
    live: Arc<Path>,
    /// It stays readable if it is deleted or moved away.
    file: File,
    name: PathBuf,
    mark: LogPosition,
    /// How long the file was at the last look.
    length: u64,
    skips_gaps: bool,
}

fn inode(metadata: &Metadata) -> u64 {
    #[cfg(unix)]
    return std::os::unix::fs::MetadataExt::ino(metadata);
    #[cfg(not(unix))]
    0
}

fn born(metadata: &Metadata) -> io::Result<SystemTime> {
    metadata.created().or_else(|_| metadata.modified())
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

/// Whether `text` begins with a year, a month and a day, as `2030-01-31` and `20300131` do.
fn starts_with_date(mut text: &str) -> bool {
    [(4, 1970..=2999), (2, 1..=12), (2, 1..=31)].into_iter().all(|(width, range)| {
        let Some((digits, rest)) = text.split_at_checked(width) else { return false };
        text = rest.strip_prefix(['-', '_', '.']).unwrap_or(rest);
        digits.bytes().all(|it| it.is_ascii_digit())
            && digits.parse().is_ok_and(|number: u16| range.contains(&number))
    })
}

/// Whether `name` is what rotation makes of `live`: a number or a date has been put in. A number
/// counts only after a dot, as `worker-2.log` is the log of another worker.
fn is_rotated(name: &str, live: &Path) -> bool {
    let text =
        |part: Option<&std::ffi::OsStr>| part.unwrap_or_default().to_string_lossy().into_owned();
    let is_stamp = |stamp: &str| match stamp.split_at_checked(1) {
        Some((".", rest)) => rest.starts_with(|c: char| c.is_ascii_digit()),
        Some(("-" | "_", rest)) => starts_with_date(rest),
        _ => false,
    };
    let packed = name.rsplit_once('.').filter(|(_, ending)| COMPRESSED.contains(ending));
    let name = packed.map_or(name, |(plain, _)| plain);
    let ending = format!(".{}", text(live.extension()));
    let inside =
        name.strip_prefix(&text(live.file_stem())).and_then(|rest| rest.strip_suffix(&ending));
    let after = name.strip_prefix(&text(live.file_name()));
    inside.into_iter().chain(after).any(is_stamp)
}

fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|ending| COMPRESSED.iter().any(|it| ending == *it))
}

/// The files of the log, oldest first.
fn family(live: &Path) -> io::Result<Vec<LogFile>> {
    let member = |path: PathBuf| {
        let metadata = fs::metadata(&path).ok().filter(Metadata::is_file)?;
        let written = metadata.modified().ok().filter(|_| path != live);
        Some(LogFile { written, born: born(&metadata).ok()?, is_empty: metadata.len() == 0, path })
    };
    let mut members = Vec::new();
    let folder = live.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name();
        members.extend(
            is_rotated(&name.to_string_lossy(), live)
                .then(|| member(live.with_file_name(name)))
                .flatten(),
        );
    }
    // Within one tick of the clock, a higher number is older, and a later date is younger.
    let number = |path: &Path| path.extension()?.to_str()?.parse::<u16>().ok();
    members.sort_by_key(|it| (it.written, std::cmp::Reverse(number(&it.path)), it.path.clone()));
    Ok(members.into_iter().chain(member(live.to_owned())).collect())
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

/// Whole lines from `mark` on, and the mark after them. `None` means that `mark` does not fit.
/// In a file that is `closed`, the last line needs no line break.
fn scan(
    file: &File,
    mark: LogPosition,
    closed: bool,
    (most_lines, most_bytes): (usize, usize),
) -> io::Result<Option<(Lines, LogPosition)>> {
    let (mut start, mut wanted) = (mark.offset, most_bytes.clamp(4096, 1 << 20) as u64);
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
        let text = line.strip_prefix(BOM).filter(|_| start == 0).unwrap_or(line);
        let text = text.strip_suffix(b"\n").unwrap_or(text);
        let text = text.strip_suffix(b"\r").unwrap_or(text);
        let fits = start == next.offset && text.len() <= LARGEST_RECORD_BYTES;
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
        let failed = |error| Failure::transient(error).context(live.display());
        if mark.offset > 0 {
            let before = family(&live).map_err(failed)?;
            if let Some((name, file)) = locate(&live, mark).map_err(failed)? {
                return Ok(Self { live, file, name, mark, length: 0, skips_gaps });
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
        Ok(Self { live, file, name, mark, length: 0, skips_gaps })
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
        let file = File::open(&next.path)?;
        let is_closed = members.iter().skip_while(|it| *it != next).skip(1).any(|it| !it.is_empty);
        match scan(&file, LogPosition::default(), is_closed, most)? {
            Some((lines, mark)) if !lines.is_empty() && members == family(&self.live)? => {
                (self.file, self.name, self.length) = (file, next.path.clone(), 0);
                Ok(self.reach(mark, lines))
            }
            _ => Ok(Lines::new()),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotated_name_has_a_number_after_a_dot_or_a_date() {
        let rotated = "app.log.1 app.2.log app.log.3.gz app-2030-01-31.log app_2030_01_31.log \
                       app.log-20300131 app.log-2030013123.gz app-2030-01-31T12-00-00.000.log.gz";
        let others = "app.log app-2.log app_2.log app.log-2 app-8080.log app-12345678.log \
                      app-20301301.log app-2-2030-01-31.log app-2.log.1 app-errors.log appé.log";
        for (names, expected) in [(rotated, true), (others, false)] {
            for name in names.split(' ') {
                assert_eq!(is_rotated(name, Path::new("logs/app.log")), expected, "{name}");
            }
        }
    }
}
