//! A source of one JSON value a line.

use std::marker::PhantomData;
use std::path::PathBuf;

use super::aside::{Aside, Syntax};
use super::header::field_names;
use super::lines::{FilePosition, Passage, Text, line_break, too_long};
use super::partitions::Partitions;
use crate::base::data::{Data, Part};
use crate::base::failure::Failure;
use crate::connector::datum::Datum;
use crate::connector::json;
use crate::dataflow::endpoint::{Batch, Guarantee, Source};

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
    type Reader = Aside<T>;

    async fn open(&self, position: FilePosition, _: Part) -> Result<Aside<T>, Failure> {
        Aside::open(&self.text, move |text| {
            Ok((text.seek(position)?, JsonLines(text.partitions(field_names::<T>()))))
        })
        .await
    }

    async fn read(
        &self,
        reader: &mut Aside<T>,
        batch: &mut Batch<T>,
    ) -> Result<FilePosition, Failure> {
        reader.read(batch).await
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

struct JsonLines(Partitions);

impl JsonLines {
    fn decode<T: Data>(&self, line: &[u8]) -> Result<T, String> {
        if self.0.is_empty() {
            return json::decode(line);
        }
        let value: serde_json::Value = json::decode(line)?;
        let (Some(own), Datum::Map(mut fields)) = (value.as_object(), Datum::from(&value)) else {
            return json::decode(line);
        };
        let missing = self.0.beside(own.keys().map(String::as_str));
        if missing.is_empty() {
            return json::decode(line);
        }
        fields.extend(missing.fields());
        T::deserialize(Datum::Map(fields)).map_err(|error| error.to_string())
    }
}

impl<T: Data> Syntax<T> for JsonLines {
    fn find_end(&self, bytes: &[u8]) -> Option<usize> {
        line_break(bytes)
    }

    fn parse(&self, passage: &Passage, batch: &mut Batch<T>) -> Result<(), Failure> {
        for (number, line) in passage.lines() {
            match line.ok_or_else(too_long).and_then(|line| self.decode(line)) {
                Ok(record) => batch.push(record),
                Err(cause) => {
                    let text = String::from_utf8_lossy(line.unwrap_or_default());
                    batch.reject(passage.place(number), &text, cause);
                }
            }
        }
        Ok(())
    }
}
