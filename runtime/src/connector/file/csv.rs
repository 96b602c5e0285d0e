//! Records from the rows of a CSV file, as people and spreadsheets save them.

use std::borrow::Cow;
use std::io::Cursor;

use csv::{ByteRecord, DeserializeErrorKind, StringRecord};

use super::aside::Syntax;
use super::header::{Repeat, plain, repeats, respell};
use super::lines::{FilePosition, Line, Passage, Text, line_break, too_long};
use super::partitions::Partitions;
use crate::base::data::{Data, without_zero_fraction};
use crate::base::error::excerpt;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Batch;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header must be among so many lines at the top.
const HEADER_LINES: u64 = 50;

/// What the program says of its CSV files.
#[derive(Clone, Debug, Default)]
pub(super) struct CsvOptions {
    pub(super) has_escapes: bool,
    pub(super) nulls: Vec<String>,
}

#[derive(Clone, Copy, Debug)]
struct Dialect {
    delimiter: u8,
    /// Whether a backslash within quotes escapes the next byte.
    has_escapes: bool,
}

/// Splits one row at a time.
#[derive(Debug)]
struct Splitter {
    dialect: Dialect,
    reader: csv::Reader<Cursor<Vec<u8>>>,
    fields: ByteRecord,
    /// The fields as text, trimmed.
    values: StringRecord,
}

impl Splitter {
    fn new(dialect: Dialect) -> Self {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(dialect.delimiter).escape(dialect.has_escapes.then_some(b'\\'));
        let reader = builder.has_headers(false).flexible(true).from_reader(Cursor::default());
        Self { dialect, reader, fields: ByteRecord::new(), values: StringRecord::new() }
    }

    fn split(&mut self, row: &[u8]) -> Result<&StringRecord, String> {
        let mut is_malformed = false;
        let end = self.dialect.row_end(row, |after| {
            let next = after.iter().find(|&&byte| byte != b' ');
            is_malformed |= next.is_some_and(|&byte| byte != self.dialect.delimiter);
        });
        if (is_malformed || end.is_err()) && memchr::memmem::find(row, b"\\\"").is_some() {
            return Err("its quotes do not pair up; if a backslash escapes them, as in Spark's files, use `FileSource::backslash_escapes`".to_owned());
        } else if end.is_err() {
            return Err("a quote is not closed".to_owned());
        }
        let reader = &mut self.reader;
        row.clone_into(reader.get_mut().get_mut());
        let rewound = reader.seek_raw(std::io::SeekFrom::Start(0), csv::Position::new());
        rewound
            .and_then(|()| reader.read_byte_record(&mut self.fields))
            .map_err(|it| it.to_string())?;
        self.values.clear();
        for field in &self.fields {
            let value =
                str::from_utf8(field).or(Err("the row is not UTF-8; save the file as UTF-8"))?;
            let is_quoted = || {
                let quoted = format!("\"{}\"", value.replace('"', "\"\""));
                memchr::memmem::find(row, quoted.as_bytes()).is_some()
            };
            let trimmed = value.trim();
            self.values.push_field(if trimmed.len() < value.len() && is_quoted() {
                value
            } else {
                trimmed
            });
        }
        Ok(&self.values)
    }
}

#[derive(Debug)]
struct Unclosed;

impl Dialect {
    /// The first line break outside quotes, if there is one. A quote opens only at a field's start.
    /// `on_close` gets what follows each quoted field.
    fn row_end(
        self,
        bytes: &[u8],
        mut on_close: impl FnMut(&[u8]),
    ) -> Result<Option<usize>, Unclosed> {
        let escape = if self.has_escapes { b'\\' } else { b'"' };
        let mut at = 0;
        while let Some(next) = memchr::memchr3(b'"', b'\n', b'\r', &bytes[at..]) {
            at += next;
            if bytes[at] != b'"' {
                return Ok(Some(at));
            }
            let mut is_open = at == 0 || bytes[at - 1] == self.delimiter;
            at += 1;
            while is_open {
                at += bytes
                    .get(at..)
                    .and_then(|rest| memchr::memchr2(b'"', escape, rest))
                    .ok_or(Unclosed)?
                    + 1;
                // Two quotes stand for one.
                is_open = bytes[at - 1] != b'"' || bytes.get(at) == Some(&b'"');
                if is_open {
                    at += 1;
                } else {
                    on_close(&bytes[at..]);
                }
            }
        }
        Ok(None)
    }
}

/// What the header of a file says of its rows.
pub(super) struct Layout {
    dialect: Dialect,
    /// The header, spelled as the fields of the record type are.
    columns: StringRecord,
    /// The header as it stands in the file.
    header: StringRecord,
    nulls: Vec<String>,
    partitions: Partitions,
    /// The columns, and after them those of the partitions.
    all_columns: StringRecord,
}

/// The header is the line that names most of `fields`. The position is that after it.
pub(super) fn find_header(
    text: &Text,
    fields: &[&'static str],
    CsvOptions { has_escapes, nulls }: CsvOptions,
) -> Result<(Layout, FilePosition), Failure> {
    let mut lines = text.seek(FilePosition::default())?;
    let mut splitters =
        DELIMITERS.map(|delimiter| Splitter::new(Dialect { delimiter, has_escapes }));
    let partitions = text.partitions(fields);
    let mut best: Option<(usize, FilePosition, Dialect, StringRecord, StringRecord)> = None;
    while lines.position().lines < HEADER_LINES {
        let line = match lines.next(line_break)? {
            Line::Text(_, line) if line.trim_ascii().is_empty() => continue,
            Line::Text(_, line) => line.to_vec(),
            Line::TooLong(number) => {
                return Err(Failure::fatal(too_long()).context(lines.place(number)));
            }
            Line::End => break,
        };
        for splitter in &mut splitters {
            let Ok(header) = splitter.split(&line).cloned() else { continue };
            let columns = respell(&header, fields);
            let named =
                fields.iter().filter(|&field| columns.iter().any(|it| it == *field)).count();
            // A type without named fields, such as a map, takes the first line as it splits best.
            let score = if fields.is_empty() { columns.len() } else { named };
            if score > best.as_ref().map_or(0, |best| best.0) {
                best = Some((score, lines.position(), splitter.dialect, columns, header));
            }
        }
        if best.as_ref().is_some_and(|best| best.0 >= fields.len()) {
            break;
        }
    }
    let Some((_, position, dialect, columns, header)) = best else {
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
    let partitions = partitions.beside(columns.iter().collect::<Vec<_>>().into_iter());
    let all_columns = columns.iter().chain(partitions.iter().map(|(name, _)| name)).collect();
    Ok((Layout { dialect, columns, header, nulls, partitions, all_columns }, position))
}

impl Layout {
    /// The record in a row, or nothing if the row is blank.
    fn decode<T: Data>(&self, row: &StringRecord) -> Result<Option<T>, String> {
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
        let is_null = |value: &str| self.nulls.iter().any(|null| null == value);
        let mut row = Cow::Borrowed(row);
        if found < self.columns.len() || row.iter().any(is_null) || !self.partitions.is_empty() {
            let values = row.iter().map(|value| if is_null(value) { "" } else { value });
            let values = values.chain(std::iter::repeat("")).take(self.columns.len());
            let partitions = self.partitions.iter().map(|(_, value)| value.unwrap_or_default());
            row = Cow::Owned(values.chain(partitions).collect());
        }
        loop {
            match row.deserialize(Some(&self.all_columns)) {
                Ok(record) => return Ok(Some(record)),
                Err(error) => match mend(&row, &error) {
                    Some(mended) => row = Cow::Owned(mended),
                    None => return Err(self.explain(&row, &error)),
                },
            }
        }
    }

    /// As [`Self::decode`], for a row that may be the header of a file that was joined to this one.
    fn take<T: Data>(
        &self,
        row: &StringRecord,
        repeat: Option<Repeat>,
    ) -> Result<Option<T>, String> {
        let is_lone = || self.columns.iter().filter(|column| !column.is_empty()).count() == 1;
        match repeat {
            None => self.decode(row).or_else(|cause| {
                let is_header = row.iter().map(plain).eq(self.header.iter().map(plain));
                if is_header { Ok(None) } else { Err(cause) }
            }),
            Some(_) if !is_lone() => Ok(None),
            Some(_) => match self.decode(row) {
                Ok(_) if *row == self.header => {
                    Err("it may be a value, or the header again; remove it, or rename the column"
                        .to_owned())
                }
                value => Ok(value.unwrap_or(None)),
            },
        }
    }

    fn explain(&self, row: &StringRecord, error: &csv::Error) -> String {
        let csv::ErrorKind::Deserialize { err, .. } = error.kind() else {
            return error.to_string();
        };
        let field = err.field().map(|index| index as usize);
        match field.and_then(|index| Some((self.all_columns.get(index)?, row.get(index)?))) {
            Some((column, value)) => {
                format!("column `{column}` is {:?}: {}", excerpt(value, 60), err.kind())
            }
            None => err.kind().to_string().replace("missing field", "the header has no column"),
        }
    }
}

/// `row`, with the `12.0` or the `TRUE` that `error` is about spelled as Rust reads it.
fn mend(row: &StringRecord, error: &csv::Error) -> Option<StringRecord> {
    let csv::ErrorKind::Deserialize { err, .. } = error.kind() else { return None };
    let index = err.field()? as usize;
    let value = row.get(index)?;
    let mended = match err.kind() {
        DeserializeErrorKind::ParseInt(_) => without_zero_fraction(value.trim()).to_owned(),
        DeserializeErrorKind::ParseFloat(_) => value.trim().to_owned(),
        DeserializeErrorKind::ParseBool(_) => value.trim().to_lowercase(),
        _ => return None,
    };
    let values =
        row.iter().enumerate().map(|(at, value)| if at == index { &*mended } else { value });
    (mended != value).then(|| values.collect())
}

impl<T: Data> Syntax<T> for Layout {
    fn find_end(&self, bytes: &[u8]) -> Option<usize> {
        self.dialect.row_end(bytes, |_| {}).ok()?
    }

    fn parse(&self, passage: &Passage, batch: &mut Batch<T>) -> Result<(), Failure> {
        let mut splitter = Splitter::new(self.dialect);
        for (number, line) in passage.lines() {
            let row = match line.ok_or_else(too_long).and_then(|line| splitter.split(line)) {
                Ok(row) => row,
                Err(cause) => {
                    let text = String::from_utf8_lossy(line.unwrap_or_default());
                    batch.reject(passage.place(number), &text, cause);
                    continue;
                }
            };
            let repeat = repeats(row, &self.header);
            if repeat == Some(Repeat::InAnotherOrder) {
                let message = "the header comes again, with its columns in another order; read the two parts as two files";
                return Err(Failure::fatal(message).context(passage.place(number)));
            }
            match self.take(row, repeat) {
                Ok(Some(record)) => batch.push(record),
                Ok(None) => {}
                Err(cause) => {
                    let text =
                        Vec::from_iter(row).join(&char::from(self.dialect.delimiter).to_string());
                    batch.reject(passage.place(number), &text, cause);
                }
            }
        }
        Ok(())
    }
}
