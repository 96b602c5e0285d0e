//! Records as the bytes of a Parquet file.

use std::io;

use arrow_array::Array;
pub(in crate::connector::file) use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use arrow_schema::{DataType, FieldRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::Columns;
use crate::base::data::Data;
use crate::connector::datum::unscaled;

pub(in crate::connector::file) fn to_columns<T: Data>(
    columns: &Columns,
    records: &[&T],
) -> Result<RecordBatch, String> {
    let batch = |columns: &Columns| {
        serde_arrow::to_record_batch(columns, &records).map_err(|it| it.to_string())
    };
    // That crate cuts digits off a decimal, so they are first checked as text.
    let as_text: Columns = columns.iter().map(with_decimals_as_text).collect();
    if as_text != *columns {
        let texts = batch(&as_text)?;
        columns
            .iter()
            .zip(texts.columns())
            .try_for_each(|(field, texts)| check_decimals(field, texts))?;
    }
    batch(columns)
}

fn with_decimals_as_text(field: &FieldRef) -> FieldRef {
    let kind = match field.data_type() {
        DataType::Decimal128(..) => DataType::Utf8,
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(with_decimals_as_text).collect())
        }
        DataType::List(item) => DataType::List(with_decimals_as_text(item)),
        DataType::Map(entry, is_sorted) => DataType::Map(with_decimals_as_text(entry), *is_sorted),
        other => other.clone(),
    };
    (**field).clone().with_data_type(kind).into()
}

fn check_decimals(field: &FieldRef, texts: &dyn Array) -> Result<(), String> {
    match field.data_type() {
        &DataType::Decimal128(precision, scale) => {
            // A value under a missing struct is empty.
            let mut numbers = texts.as_string::<i32>().iter().flatten().filter(|it| !it.is_empty());
            let checked =
                numbers.try_for_each(|it| unscaled(it, precision.into(), scale as usize).map(drop));
            checked.map_err(|cause| format!("`{}`: {cause}", field.name()))
        }
        DataType::Struct(fields) => fields
            .iter()
            .zip(texts.as_struct().columns())
            .try_for_each(|(field, it)| check_decimals(field, it)),
        DataType::List(item) => check_decimals(item, texts.as_list::<i32>().values()),
        DataType::Map(entry, _) => check_decimals(entry, texts.as_map().entries()),
        _ => Ok(()),
    }
}

/// A file that is made in memory.
#[derive(Debug, Default)]
pub(in crate::connector::file) struct ParquetWriter(Option<ArrowWriter<Vec<u8>>>);

impl ParquetWriter {
    pub(in crate::connector::file) fn add(&mut self, rows: &RecordBatch) -> io::Result<()> {
        let writer = match &mut self.0 {
            Some(writer) => writer,
            none => {
                let properties = WriterProperties::builder().set_compression(Compression::SNAPPY);
                none.insert(
                    ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties.build()))
                        .map_err(invalid)?,
                )
            }
        };
        writer.write(rows).map_err(invalid)
    }

    /// About how long the file would be.
    pub(in crate::connector::file) fn bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |writer| writer.bytes_written() + writer.in_progress_size())
    }

    pub(in crate::connector::file) fn finish(self) -> io::Result<Vec<u8>> {
        self.0.map_or(Ok(Vec::new()), |writer| writer.into_inner().map_err(invalid))
    }
}

fn invalid(error: parquet::errors::ParquetError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}
