//! What goes into a file, in each format.

use std::io;

use super::csv::{CsvRows, CsvStyle};
use crate::base::data::Data;
use crate::connector::file::FileFormat;
#[cfg(feature = "parquet")]
use crate::connector::file::parquet::{
    Columns, ParquetWriter, RecordBatch, columns_of, to_columns,
};
use crate::connector::json;

/// Those of all formats, with any features.
pub(super) const EXTENSIONS: [&str; 3] = ["jsonl", "csv", "parquet"];

#[derive(Debug)]
pub(super) enum Encoding {
    JsonLines,
    Csv(CsvStyle),
    #[cfg(feature = "parquet")]
    Parquet(Columns),
}

/// What a file takes whole.
pub(super) enum Piece {
    Lines(Vec<u8>),
    Csv(CsvRows),
    #[cfg(feature = "parquet")]
    Rows(RecordBatch),
}

/// A file that is being made.
#[derive(Debug, Default)]
pub(super) struct Body {
    /// What is ready to be written.
    pub(super) bytes: Vec<u8>,
    header: Vec<String>,
    #[cfg(feature = "parquet")]
    parquet: ParquetWriter,
}

impl Encoding {
    #[cfg_attr(not(feature = "parquet"), expect(clippy::extra_unused_type_parameters))]
    pub(super) fn new<T: Data>(format: FileFormat, style: &CsvStyle) -> Result<Self, String> {
        Ok(match format {
            FileFormat::JsonLines => Self::JsonLines,
            FileFormat::Csv => Self::Csv(style.clone()),
            #[cfg(feature = "parquet")]
            FileFormat::Parquet => Self::Parquet(columns_of::<T>()?),
        })
    }

    pub(super) fn extension(&self) -> &'static str {
        match self {
            Self::JsonLines => EXTENSIONS[0],
            Self::Csv(_) => EXTENSIONS[1],
            #[cfg(feature = "parquet")]
            Self::Parquet(_) => EXTENSIONS[2],
        }
    }

    /// The pieces for `records`, or why one of them has none. If a file `rolls` by size, it may end
    /// after any line.
    pub(super) fn pieces<T: Data>(
        &self,
        records: &[&T],
        rolls: bool,
    ) -> Result<Vec<Piece>, String> {
        let most = if rolls { 1 } else { 256 };
        match self {
            Self::JsonLines => records.chunks(most).map(lines).collect(),
            Self::Csv(style) => {
                Ok(style.rows(records, most)?.into_iter().map(Piece::Csv).collect())
            }
            #[cfg(feature = "parquet")]
            Self::Parquet(columns) => {
                records.chunks(256).map(|it| to_columns(columns, it).map(Piece::Rows)).collect()
            }
        }
    }
}

fn lines<T: Data>(records: &[&T]) -> Result<Piece, String> {
    let mut text = Vec::with_capacity(128 * records.len());
    for record in records {
        json::encode_into(&mut text, *record)?;
        text.push(b'\n');
    }
    Ok(Piece::Lines(text))
}

impl Body {
    /// The file to go on in, if this one cannot take `piece`: a row may have a field that its
    /// header lacks.
    pub(super) fn successor_for(&self, piece: &Piece) -> Option<Self> {
        let Piece::Csv(rows) = piece else { return None };
        let names = || rows.names.iter();
        if names().eq(&self.header) || names().all(|name| self.header.contains(name)) {
            return None;
        }
        let new = names().filter(|name| !self.header.contains(name));
        Some(Self { header: self.header.iter().chain(new).cloned().collect(), ..Self::default() })
    }

    pub(super) fn add(
        &mut self,
        piece: &Piece,
        encoding: &Encoding,
        is_first: bool,
    ) -> io::Result<()> {
        match (piece, encoding) {
            (Piece::Lines(text), _) => self.bytes.extend_from_slice(text),
            (Piece::Csv(rows), Encoding::Csv(style)) => {
                style.write(rows, &self.header, is_first, &mut self.bytes)?;
            }
            (Piece::Csv(_), _) => return Err(io::ErrorKind::InvalidInput.into()),
            #[cfg(feature = "parquet")]
            (Piece::Rows(rows), _) => self.parquet.add(rows)?,
        }
        Ok(())
    }

    /// How many bytes it holds.
    pub(super) fn len(&self) -> usize {
        #[cfg(feature = "parquet")]
        return self.bytes.len() + self.parquet.bytes();
        #[cfg(not(feature = "parquet"))]
        self.bytes.len()
    }

    /// The rest of the file.
    pub(super) fn finish(self) -> io::Result<Vec<u8>> {
        #[cfg(feature = "parquet")]
        return Ok([self.bytes, self.parquet.finish()?].concat());
        #[cfg(not(feature = "parquet"))]
        Ok(self.bytes)
    }
}
