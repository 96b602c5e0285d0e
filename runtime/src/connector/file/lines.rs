//! Reading a text file line by line, from a position that also proves it is the same file.

use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::compression::Compression;
use super::folder::{Bytes, Disk, Folder, Stamp};
use super::io_failure;
use super::partitions::Partitions;
use crate::base::data::{Data, LARGEST_RECORD_BYTES};
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Batch;

const BLOCK_BYTES: u64 = 256 << 10;
/// Blank lines fill no batch, so the number of lines has a bound of its own.
pub(super) const PASSAGE_LINES: usize = 4096;
pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

/// How much of a file has been read. If it is compressed, that counts what comes out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilePosition {
    pub(super) offset: u64,
    /// How many lines lie before `offset`.
    pub(super) lines: u64,
    /// The CRC-32 of all before `offset`.
    pub(super) checksum: u32,
}

#[derive(Clone, Debug)]
enum Origin {
    File(Arc<dyn Folder>, PathBuf),
    Embedded(&'static [u8]),
}

/// A text that can be opened at a position.
#[derive(Debug)]
pub(super) struct Text {
    origin: Origin,
    pub(super) name: Arc<str>,
    checked: Checked,
}

/// Checking a position reads all before it, so that is done again only if the file changed.
pub(super) type Checked = Arc<Mutex<Option<Stamp>>>;

/// A copy may serve another job, whose position has yet to be checked.
impl Clone for Text {
    fn clone(&self) -> Self {
        Self { origin: self.origin.clone(), name: self.name.clone(), checked: Arc::default() }
    }
}

impl Text {
    pub(super) fn file(path: PathBuf) -> Self {
        Self::within(Arc::new(Disk(PathBuf::new())), path, Checked::default())
    }

    pub(super) fn within(folder: Arc<dyn Folder>, file: PathBuf, checked: Checked) -> Self {
        let name = folder.locate(&file).display().to_string().into();
        Self { name, origin: Origin::File(folder, file), checked }
    }

    pub(super) fn embedded(name: &str, bytes: &'static [u8]) -> Self {
        Self { name: name.into(), origin: Origin::Embedded(bytes), checked: Arc::default() }
    }

    /// The columns in the names of its folders, for a record with these fields.
    pub(super) fn partitions(&self, fields: &[&str]) -> Partitions {
        match &self.origin {
            Origin::File(folder, file) => Partitions::of(&folder.locate(file), file, fields),
            Origin::Embedded(_) => Partitions::default(),
        }
    }

    /// A copy for the same job.
    pub(super) fn share(&self) -> Self {
        Self { checked: self.checked.clone(), ..self.clone() }
    }

    pub(super) fn seek(&self, position: FilePosition) -> Result<Lines, Failure> {
        let failure = io_failure(Path::new(&*self.name));
        let (mut raw, length, stamp, compression): (Box<dyn Bytes>, _, _, _) = match &self.origin {
            Origin::File(folder, file) => {
                let (bytes, stamp) = folder.open(file).map_err(&failure)?;
                (bytes, stamp.0, Some(stamp), Compression::of(file))
            }
            Origin::Embedded(bytes) => {
                (Box::new(io::Cursor::new(*bytes)), bytes.len() as u64, None, None)
            }
        };
        let is_checked = stamp.is_some() && stamp == *self.checked.lock() && compression.is_none();
        let start = if is_checked { position.offset } else { 0 };
        raw.seek(SeekFrom::Start(start)).map_err(&failure)?;
        let taken = Arc::new(AtomicU64::new(start));
        let mut bytes: Box<dyn Read + Send> = Box::new(Counted(raw, taken.clone()));
        if let Some(compression) = compression {
            bytes = compression.decode(bytes);
        }
        if position.offset > start {
            let mut checksum = Checksum(crc32fast::Hasher::new());
            let read = io::copy(&mut (&mut bytes).take(position.offset), &mut checksum);
            if (read.map_err(&failure)?, checksum.0.finalize())
                != (position.offset, position.checksum)
            {
                let message = format!(
                    "the job has read {} lines of this input, but this file does not begin with \
                     them; use the same file, or a new store",
                    position.lines
                );
                return Err(Failure::fatal(message).context(&self.name));
            }
        }
        *self.checked.lock() = stamp;
        Ok(Lines {
            name: self.name.clone(),
            bytes,
            taken,
            length,
            buffer: Vec::new(),
            start: 0,
            summed: 0,
            at_end: false,
            position,
        })
    }
}

struct Counted(Box<dyn Bytes>, Arc<AtomicU64>);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&read| _ = self.1.fetch_add(read as u64, Relaxed))
    }
}

struct Checksum(crc32fast::Hasher);

impl io::Write for Checksum {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An open text. Its calls block.
pub(super) struct Lines {
    name: Arc<str>,
    bytes: Box<dyn Read + Send>,
    /// How many bytes of the file have been taken, and how many it has.
    taken: Arc<AtomicU64>,
    length: u64,
    buffer: Vec<u8>,
    /// Where in the buffer `position` is.
    start: usize,
    /// How far in the buffer the position's checksum has come. Line by line it would be slow.
    summed: usize,
    at_end: bool,
    position: FilePosition,
}

/// What is next in a text.
pub(super) enum Line<'a> {
    /// A line without its ending, and the number that it has, from 1.
    Text(u64, &'a [u8]),
    /// The line of this number is over the limit, and has been passed over.
    TooLong(u64),
    End,
}

/// Lines that have been taken out of a text, and are not blank.
pub(super) struct Passage {
    name: Arc<str>,
    text: Vec<u8>,
    /// The number of each and, unless it is too long, where it is in `text`.
    lines: Vec<(u64, Option<Range<usize>>)>,
}

impl Passage {
    /// Each line with its number, or `None` in place of one that is too long.
    pub(super) fn lines(&self) -> impl Iterator<Item = (u64, Option<&[u8]>)> {
        self.lines.iter().map(|(number, at)| (*number, at.clone().map(|at| &self.text[at])))
    }

    pub(super) fn place(&self, line: u64) -> String {
        place(&self.name, line)
    }
}

/// "file:line", as people and editors expect it.
fn place(name: &str, line: u64) -> String {
    format!("{name}:{line}")
}

pub(super) fn too_long() -> String {
    format!("the line is longer than the limit of {} MiB", LARGEST_RECORD_BYTES >> 20)
}

impl Lines {
    pub(super) fn place(&self, line: u64) -> String {
        place(&self.name, line)
    }

    /// Where it stands.
    pub(super) fn position(&mut self) -> FilePosition {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.position.checksum);
        checksum.update(&self.buffer[self.summed..self.start]);
        (self.position.checksum, self.summed) = (checksum.finalize(), self.start);
        self.position
    }

    /// Takes about as many lines as `batch` has room for, and tells it the progress, and the end if
    /// that came. `find_end` is as for [`Self::next`].
    pub(super) fn take<T: Data>(
        &mut self,
        find_end: impl Fn(&[u8]) -> Option<usize>,
        batch: &mut Batch<T>,
    ) -> Result<Passage, Failure> {
        let ((most_lines, most_bytes), mut bytes) = (batch.room(), 0);
        let (mut text, mut lines) = (Vec::new(), Vec::new());
        for _ in 0..PASSAGE_LINES {
            match self.next(&find_end)? {
                Line::End => {
                    batch.end();
                    break;
                }
                Line::TooLong(number) => lines.push((number, None)),
                Line::Text(_, line) if line.trim_ascii().is_empty() => continue,
                Line::Text(number, line) => {
                    lines.push((number, Some(text.len()..text.len() + line.len())));
                    text.extend_from_slice(line);
                    // A record's weight is known only once it is parsed.
                    bytes += line.len().max(size_of::<T>());
                }
            }
            if lines.len() >= most_lines || bytes >= most_bytes {
                break;
            }
        }
        let decoded = self.position.offset + (self.buffer.len() - self.start) as u64;
        let used = self.position.offset as f64 / decoded.max(1) as f64;
        batch.report_progress((self.taken.load(Relaxed) as f64 * used) as u64, self.length);
        Ok(Passage { name: self.name.clone(), text, lines })
    }

    /// The next line. `find_end` gives the offset of the line break that ends it, in the bytes
    /// that it is shown, which run from the line's start.
    pub(super) fn next(
        &mut self,
        find_end: impl Fn(&[u8]) -> Option<usize>,
    ) -> Result<Line<'_>, Failure> {
        if self.position.offset == 0 {
            self.skip_byte_order_mark()?;
        }
        let number = self.position.lines + 1;
        loop {
            let rest = &self.buffer[self.start..];
            // A carriage return at the end of the buffer may be half of a line break.
            let end = find_end(rest).filter(|&end| end + 1 < rest.len() || self.at_end);
            // If nothing ends it, such as after a stray quote, only its first line is taken.
            let last = || self.at_end.then(|| line_break(rest).unwrap_or(rest.len()));
            match end.or_else(last) {
                Some(_) if rest.is_empty() => return Ok(Line::End),
                Some(end) if end <= LARGEST_RECORD_BYTES => {
                    let start = self.start;
                    self.pass_line(end);
                    // Files that were joined have a mark each.
                    let line = &self.buffer[start..start + end];
                    return Ok(Line::Text(number, line.strip_prefix(BOM).unwrap_or(line)));
                }
                _ if rest.len() > LARGEST_RECORD_BYTES => {
                    self.pass_long_line()?;
                    return Ok(Line::TooLong(number));
                }
                _ => self.fill()?,
            }
        }
    }

    fn skip_byte_order_mark(&mut self) -> Result<(), Failure> {
        if self.buffer.is_empty() {
            self.fill()?;
        }
        let head = &self.buffer[..self.buffer.len().min(4)];
        if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") || head.contains(&0) {
            let message = "this is not UTF-8 text (UTF-16, perhaps); save it as UTF-8, or if it is compressed end its name in .gz or .zst";
            return Err(Failure::fatal(message).context(self.place(1)));
        }
        if head.starts_with(BOM) {
            self.pass(BOM.len());
        }
        Ok(())
    }

    /// Passes over `length` bytes of text and the line break after them.
    fn pass_line(&mut self, length: usize) {
        let rest = &self.buffer[self.start..];
        let ending = if rest[length..].starts_with(b"\r\n") { 2 } else { 1 };
        let breaks = memchr::memchr2_iter(b'\n', b'\r', &rest[..length]);
        let inner_breaks = breaks.filter(|&at| !rest[at..].starts_with(b"\r\n")).count();
        self.position.lines += 1 + inner_breaks as u64;
        self.pass((length + ending).min(rest.len()));
    }

    fn pass_long_line(&mut self) -> Result<(), Failure> {
        loop {
            let rest = &self.buffer[self.start..];
            let end = line_break(rest).unwrap_or(rest.len());
            // A break in the last byte stays in the buffer, as it may be half of one.
            if end + 1 < rest.len() || self.at_end {
                self.pass_line(end);
                return Ok(());
            }
            self.pass(end);
            self.fill()?;
        }
    }

    fn pass(&mut self, length: usize) {
        self.position.offset += length as u64;
        self.start += length;
    }

    fn fill(&mut self) -> Result<(), Failure> {
        self.position();
        self.buffer.drain(..self.start);
        (self.start, self.summed) = (0, 0);
        // Growing by doubling keeps the search for a long line's end linear.
        let wanted = BLOCK_BYTES.max(self.buffer.len() as u64);
        let read = (&mut self.bytes).take(wanted).read_to_end(&mut self.buffer);
        self.at_end = (read.map_err(io_failure(Path::new(&*self.name)))? as u64) < wanted;
        Ok(())
    }
}

/// The first line break of any kind.
pub(super) fn line_break(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}
