//! A source of one JSON value a line.

use std::marker::PhantomData;
use std::path::PathBuf;

use super::aside::Aside;
use super::lines::{FilePosition, Line, Lines, Text, line_break, too_long};
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::connector::json;
use crate::dataflow::endpoint::{Batch, Source};

/// Reads a JSON Lines file to its end.
///
/// A byte order mark, any line endings, blank lines and a missing final newline are all fine. A
/// line that is not a `T`, is over 16 MiB, or is nested over 64 deep, is a poison record.
#[derive(Clone, Debug)]
pub struct JsonLinesSource<T> {
    text: Text,
    record: PhantomData<fn() -> T>,
}

impl<T: Data> JsonLinesSource<T> {
    /// A source of the file at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self::of(Text::file(path.into()))
    }

    /// A source of text that is part of the program. `name` stands for it in messages.
    pub fn embedded(name: &str, text: &'static str) -> Self {
        Self::of(Text::embedded(name, text.as_bytes()))
    }

    pub(super) fn of(text: Text) -> Self {
        Self { text, record: PhantomData }
    }
}

impl<T: Data> Source for JsonLinesSource<T> {
    type Record = T;
    type Position = FilePosition;
    type Reader = Aside<Lines>;

    async fn open(&self, position: FilePosition, _: Part) -> Result<Aside<Lines>, Failure> {
        self.text.open(move |text| text.seek(position)).await
    }

    async fn read(
        &self,
        lines: &mut Aside<Lines>,
        batch: &mut Batch<T>,
    ) -> Result<FilePosition, Failure> {
        lines.read(batch, read).await
    }
}

fn read<T: Data>(lines: &mut Lines, batch: &mut Batch<T>) -> Result<FilePosition, Failure> {
    // Blank lines fill no batch, so their number has a bound of its own.
    for _ in 0..4096 {
        let (number, text, cause) = match lines.next(line_break)? {
            Line::End => {
                batch.end();
                break;
            }
            Line::TooLong(number) => (number, String::new(), too_long()),
            Line::Text(_, line) if line.trim_ascii().is_empty() => continue,
            Line::Text(number, line) => match json::decode(line) {
                Ok(record) => {
                    batch.push(record);
                    if batch.is_full() { break } else { continue }
                }
                Err(cause) => (number, String::from_utf8_lossy(line).into_owned(), cause),
            },
        };
        batch.reject(lines.place(number), &text, cause);
        break;
    }
    Ok(lines.reached(batch))
}
