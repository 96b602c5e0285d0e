//! A source of rows from a CSV file, as people and spreadsheets save them.

use std::io::Cursor;
use std::marker::PhantomData;
use std::path::PathBuf;

use csv::{ByteRecord, StringRecord};
use serde::de::{self, DeserializeOwned, Visitor};

use super::lines::{FilePosition, Line, Lines, Text, line_break, too_long};
use crate::base::data::{Data, Part};
use crate::base::error::excerpt;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::{Batch, Source};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header must be among so many lines at the top.
const HEADER_LINES: u64 = 50;

/// Reads a CSV file to its end, one `T` a row, matching columns to fields by name.
///
/// The header is the first line that names the fields of `T`, so a title may stand above it. Its
/// case and spacing do not matter, and it decides the delimiter: comma, semicolon, tab or bar. A
/// byte order mark, any line endings, blank rows and a missing final newline are fine, and values
/// are trimmed. A row that is not a `T`, has another number of fields than the header, or is over
/// 16 MiB, is a poison record.
///
/// ```
/// # use standfast::{Config, CsvSource, Job, block_on};
/// #[derive(Clone, serde::Serialize, serde::Deserialize)]
/// struct Sale {
///     unit_price: u32,
/// }
///
/// # let job = Job::new("example");
/// let sales = job.source("sales", CsvSource::embedded("sales.csv", "Item;Unit Price\ntea;3\n"));
/// let prices = sales.map(|sale: Sale| sale.unit_price).output("prices");
/// # let _running = block_on(job.start(Config::new()))?;
/// assert_eq!(block_on(prices.into_vec())?, [3]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct CsvSource<T> {
    text: Text,
    record: PhantomData<fn() -> T>,
}

impl<T: Data> CsvSource<T> {
    /// A source of the file at `path`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self { text: Text::file(path.into()), record: PhantomData }
    }

    /// A source of text that is part of the program. `name` stands for it in messages.
    pub fn embedded(name: &str, text: &'static str) -> Self {
        Self { text: Text::embedded(name, text.as_bytes()), record: PhantomData }
    }
}

/// Splits one row at a time.
#[derive(Debug)]
struct Splitter {
    delimiter: u8,
    reader: csv::Reader<Cursor<Vec<u8>>>,
    fields: ByteRecord,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true);
        Self {
            delimiter,
            reader: builder.from_reader(Cursor::default()),
            fields: ByteRecord::new(),
        }
    }

    fn split(&mut self, row: &[u8]) -> Result<StringRecord, String> {
        if row_end(row, self.delimiter) == Err(Unclosed) {
            return Err("a quote is not closed".to_owned());
        }
        row.clone_into(self.reader.get_mut().get_mut());
        let rewound = self.reader.seek_raw(std::io::SeekFrom::Start(0), csv::Position::new());
        rewound
            .and_then(|()| self.reader.read_byte_record(&mut self.fields))
            .map_err(|it| it.to_string())?;
        let fields = self.fields.iter().map(|field| str::from_utf8(field).map(str::trim));
        let fields = fields.collect::<Result<StringRecord, _>>();
        fields.map_err(|_| "the row is not UTF-8; save the file as UTF-8".to_owned())
    }
}

#[derive(Debug, PartialEq)]
struct Unclosed;

/// The first line break outside quotes, if there is one. A quote opens only at a field's start.
fn row_end(bytes: &[u8], delimiter: u8) -> Result<Option<usize>, Unclosed> {
    let mut at = 0;
    loop {
        let Some(next) = memchr::memchr3(b'"', b'\n', b'\r', &bytes[at..]) else { return Ok(None) };
        at += next;
        if bytes[at] != b'"' {
            return Ok(Some(at));
        }
        let mut opens = at == 0 || bytes[at - 1] == delimiter;
        at += 1;
        while opens {
            at += memchr::memchr(b'"', &bytes[at..]).ok_or(Unclosed)? + 1;
            // Two quotes stand for one.
            opens = bytes.get(at) == Some(&b'"');
            at += usize::from(opens);
        }
    }
}

/// An open CSV file.
#[derive(Debug)]
pub struct CsvReader {
    lines: Lines,
    splitter: Splitter,
    /// The header, spelled as the fields of the record type are.
    columns: StringRecord,
}

/// A name without its case, spaces or punctuation.
fn plain(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn respell(header: &StringRecord, fields: &[&'static str]) -> StringRecord {
    let exact = |name: &str| header.iter().any(|column| column == name);
    let field = |column| {
        let alike = fields.iter().find(|field| !exact(field) && plain(field) == plain(column));
        alike.copied().unwrap_or(column)
    };
    header.iter().map(field).collect()
}

/// Reads up to and including the header: the line that names most of `fields`.
async fn find_header(text: &Text, fields: &[&'static str]) -> Result<CsvReader, Failure> {
    let mut lines = text.open(FilePosition::default()).await?;
    let mut splitters = DELIMITERS.map(Splitter::new);
    let mut best: Option<(usize, FilePosition, u8, StringRecord)> = None;
    while lines.position.lines < HEADER_LINES {
        let line = match lines.next(line_break).await? {
            Line::Text(_, line) if line.trim_ascii().is_empty() => continue,
            Line::Text(_, line) => line.to_vec(),
            Line::TooLong(number) => {
                return Err(Failure::fatal(too_long()).context(lines.place(number)));
            }
            Line::End => break,
        };
        for splitter in &mut splitters {
            let Ok(header) = splitter.split(&line) else { continue };
            let columns = respell(&header, fields);
            let named =
                fields.iter().filter(|&field| columns.iter().any(|it| it == *field)).count();
            // A type without named fields, such as a map, takes the first line as it splits best.
            let score = if fields.is_empty() { columns.len() } else { named };
            if score > best.as_ref().map_or(0, |best| best.0) {
                best = Some((score, lines.position, splitter.delimiter, columns));
            }
        }
        if best.as_ref().is_some_and(|best| best.0 >= fields.len()) {
            break;
        }
    }
    let Some((_, position, delimiter, columns)) = best else {
        let wanted = fields.join(", ");
        let message = format!(
            "no header in the first {HEADER_LINES} lines names any of the columns {wanted}"
        );
        return Err(Failure::fatal(message).context(lines.place(1)));
    };
    let twice =
        |field: &&&str| columns.iter().filter(|column| plain(column) == plain(field)).count() > 1;
    if let Some(field) = fields.iter().find(twice) {
        let message = format!("the header names the column `{field}` twice");
        return Err(Failure::fatal(message).context(lines.place(position.lines)));
    }
    Ok(CsvReader { lines: text.open(position).await?, splitter: Splitter::new(delimiter), columns })
}

impl CsvReader {
    /// The record in a row, or nothing if the row is blank or repeats the header.
    fn decode<T: Data>(
        &self,
        row: &StringRecord,
        fields: &[&'static str],
    ) -> Result<Option<T>, String> {
        if row.iter().all(str::is_empty) {
            return Ok(None);
        }
        let used = |record: &StringRecord| {
            record.len() - record.iter().rev().take_while(|it| it.is_empty()).count()
        };
        let (found, expected) = (row.len(), used(&self.columns));
        if found < expected || used(row) > self.columns.len() {
            return Err(format!("the row has {found} fields, but the header has {expected}"));
        }
        let padded = (found < self.columns.len())
            .then(|| row.iter().chain(std::iter::repeat("")).take(self.columns.len()).collect());
        let row = padded.as_ref().unwrap_or(row);
        match row.deserialize(Some(&self.columns)) {
            Ok(record) => Ok(Some(record)),
            Err(_) if respell(row, fields) == self.columns => Ok(None),
            Err(error) => Err(self.explain(row, &error)),
        }
    }

    fn explain(&self, row: &StringRecord, error: &csv::Error) -> String {
        let csv::ErrorKind::Deserialize { err, .. } = error.kind() else {
            return error.to_string();
        };
        let field = err.field().map(|index| index as usize);
        match field.and_then(|index| Some((self.columns.get(index)?, row.get(index)?))) {
            Some((column, value)) => {
                format!("column `{column}` is {:?}: {}", excerpt(value, 60), err.kind())
            }
            None => err.kind().to_string().replace("missing field", "the header has no column"),
        }
    }
}

impl<T: Data> Source for CsvSource<T> {
    type Record = T;
    type Position = FilePosition;
    type Reader = CsvReader;

    async fn open(&self, position: FilePosition, _: Part) -> Result<CsvReader, Failure> {
        // The saved position goes first, as it is the one that has to be checked.
        let resumed = self.text.open(position).await?;
        let reader = find_header(&self.text, field_names::<T>()).await?;
        Ok(if position.offset > 0 { CsvReader { lines: resumed, ..reader } } else { reader })
    }

    async fn read(
        &self,
        reader: &mut CsvReader,
        batch: &mut Batch<T>,
    ) -> Result<FilePosition, Failure> {
        let (delimiter, fields) = (reader.splitter.delimiter, field_names::<T>());
        // Blank rows fill no batch, so their number has a bound of its own.
        for _ in 0..4096 {
            let (number, row) = match reader.lines.next(|it| row_end(it, delimiter).ok()?).await? {
                Line::End => {
                    batch.end();
                    break;
                }
                Line::TooLong(number) => (number, Err((String::new(), too_long()))),
                Line::Text(_, row) if row.trim_ascii().is_empty() => continue,
                Line::Text(number, row) => {
                    let split = reader.splitter.split(row);
                    (
                        number,
                        split.map_err(|cause| (String::from_utf8_lossy(row).into_owned(), cause)),
                    )
                }
            };
            let joined = |row: &StringRecord| {
                row.iter().collect::<Vec<_>>().join(&char::from(delimiter).to_string())
            };
            match row
                .and_then(|row| reader.decode(&row, fields).map_err(|cause| (joined(&row), cause)))
            {
                Ok(record) => record.into_iter().for_each(|record| batch.push(record)),
                Err((text, cause)) => batch.reject(reader.lines.place(number), &text, cause),
            }
            if batch.is_full() {
                break;
            }
        }
        Ok(reader.lines.position)
    }
}

/// The names of a struct's fields, which serde tells any deserialiser that is asked for one.
fn field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    struct Spy<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for Spy<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("only the names were wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
            option unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier
            ignored_any
        }
    }

    let mut fields: &'static [&'static str] = &[];
    let _ = T::deserialize(Spy(&mut fields));
    fields
}
