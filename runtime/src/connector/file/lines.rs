//! Reading a text file line by line, from a position that also proves it is the same file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::handle::FileHandle;
use super::{blocking, io_failure};
use crate::base::data::LARGEST_RECORD_BYTES;
use crate::base::failure::Failure;

const BLOCK_BYTES: u64 = 256 << 10;
pub(super) const BOM: &[u8] = b"\xef\xbb\xbf";

/// How much of a file has been read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FilePosition {
    pub(super) offset: u64,
    /// How many lines lie before `offset`.
    pub(super) lines: u64,
    /// The CRC-32 of all before `offset`.
    checksum: u32,
}

#[derive(Clone, Debug)]
enum Origin {
    Path(PathBuf),
    Embedded(&'static [u8]),
}

/// A text that can be opened at a position.
#[derive(Debug)]
pub(super) struct Text {
    origin: Origin,
    pub(super) name: Arc<str>,
    /// Checking a position reads all before it, so that is done again only if the file changed.
    checked: Arc<Mutex<Option<Stamp>>>,
}

/// A file's length, and when it was last written.
type Stamp = (u64, SystemTime);

/// A copy may serve another job, whose position has yet to be checked.
impl Clone for Text {
    fn clone(&self) -> Self {
        Self { origin: self.origin.clone(), name: self.name.clone(), checked: Arc::default() }
    }
}

trait Bytes: Read + Seek + Send {}

impl<T: Read + Seek + Send> Bytes for T {}

impl Text {
    pub(super) fn file(path: PathBuf) -> Self {
        Self {
            name: path.display().to_string().into(),
            origin: Origin::Path(path),
            checked: Arc::default(),
        }
    }

    pub(super) fn embedded(name: &str, bytes: &'static [u8]) -> Self {
        Self { name: name.into(), origin: Origin::Embedded(bytes), checked: Arc::default() }
    }

    pub(super) async fn open(&self, position: FilePosition) -> Result<Lines, Failure> {
        let text = Self { checked: self.checked.clone(), ..self.clone() };
        let bytes = blocking(move || text.seek(position)).await?;
        let name = self.name.clone();
        Ok(Lines {
            name,
            bytes: Some(bytes),
            buffer: Vec::new(),
            start: 0,
            at_end: false,
            position,
        })
    }

    fn seek(&self, position: FilePosition) -> Result<Box<dyn Bytes>, Failure> {
        let failure = io_failure(Path::new(&*self.name));
        let (mut bytes, stamp): (Box<dyn Bytes>, _) = match &self.origin {
            Origin::Path(path) => {
                let file = File::open(path).map_err(&failure)?;
                let stamp = file.metadata().and_then(|it| Ok((it.len(), it.modified()?)));
                (Box::new(FileHandle::new(file, path).map_err(&failure)?), stamp.ok())
            }
            Origin::Embedded(bytes) => (Box::new(io::Cursor::new(*bytes)), None),
        };
        if position.offset > 0 && (stamp.is_none() || stamp != *self.checked.lock()) {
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
        bytes.seek(SeekFrom::Start(position.offset)).map_err(&failure)?;
        Ok(bytes)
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

/// An open text.
pub struct Lines {
    name: Arc<str>,
    bytes: Option<Box<dyn Bytes>>,
    buffer: Vec<u8>,
    /// Where in the buffer `position` is.
    start: usize,
    at_end: bool,
    pub(super) position: FilePosition,
}

/// What is next in a text.
pub(super) enum Line<'a> {
    /// A line without its ending, and the number that it has, from 1.
    Text(u64, &'a [u8]),
    /// The line of this number is over the limit, and has been passed over.
    TooLong(u64),
    End,
}

pub(super) fn too_long() -> String {
    format!("the line is longer than the limit of {} MiB", LARGEST_RECORD_BYTES >> 20)
}

impl Lines {
    /// "file:line", as people and editors expect it.
    pub(super) fn place(&self, line: u64) -> String {
        format!("{}:{line}", self.name)
    }

    /// The next line. `find_end` gives the offset of the line break that ends it, in the bytes
    /// that it is shown, which run from the line's start.
    pub(super) async fn next(
        &mut self,
        find_end: impl Fn(&[u8]) -> Option<usize>,
    ) -> Result<Line<'_>, Failure> {
        if self.position.offset == 0 {
            self.skip_byte_order_mark().await?;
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
                    self.pass_long_line().await?;
                    return Ok(Line::TooLong(number));
                }
                _ => self.fill().await?,
            }
        }
    }

    async fn skip_byte_order_mark(&mut self) -> Result<(), Failure> {
        if self.buffer.is_empty() {
            self.fill().await?;
        }
        let head = &self.buffer[..self.buffer.len().min(4)];
        if head.starts_with(b"\xff\xfe") || head.starts_with(b"\xfe\xff") || head.contains(&0) {
            let message = "this is not UTF-8 text (UTF-16, perhaps); save it as UTF-8";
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

    async fn pass_long_line(&mut self) -> Result<(), Failure> {
        loop {
            let rest = &self.buffer[self.start..];
            let end = line_break(rest).unwrap_or(rest.len());
            // A break in the last byte stays in the buffer, as it may be half of one.
            if end + 1 < rest.len() || self.at_end {
                self.pass_line(end);
                return Ok(());
            }
            self.pass(end);
            self.fill().await?;
        }
    }

    fn pass(&mut self, length: usize) {
        let mut checksum = crc32fast::Hasher::new_with_initial(self.position.checksum);
        checksum.update(&self.buffer[self.start..self.start + length]);
        self.position.checksum = checksum.finalize();
        self.position.offset += length as u64;
        self.start += length;
    }

    async fn fill(&mut self) -> Result<(), Failure> {
        let Some(mut bytes) = self.bytes.take() else {
            return Err(Failure::transient("an earlier read failed").context(&self.name));
        };
        let (mut buffer, name) = (std::mem::take(&mut self.buffer), self.name.clone());
        buffer.drain(..std::mem::take(&mut self.start));
        // Growing by doubling keeps the search for a long line's end linear.
        let wanted = BLOCK_BYTES.max(buffer.len() as u64);
        let filled = blocking(move || {
            let read = (&mut bytes).take(wanted).read_to_end(&mut buffer);
            Ok((read.map_err(io_failure(Path::new(&*name)))?, bytes, buffer))
        });
        let (read, bytes, buffer) = filled.await?;
        (self.at_end, self.bytes, self.buffer) = ((read as u64) < wanted, Some(bytes), buffer);
        Ok(())
    }
}

impl std::fmt::Debug for Lines {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Lines").field("name", &self.name).field("position", &self.position).finish()
    }
}

/// The first line break of any kind.
pub(super) fn line_break(bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(b'\n', b'\r', bytes)
}
