//! Records as the bytes of a Parquet file.

use std::io;

pub(in crate::connector::file) use arrow_array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;

use super::Columns;
use crate::base::data::Data;

pub(in crate::connector::file) fn to_columns<T: Data>(
    columns: &Columns,
    records: &[&T],
) -> Result<RecordBatch, String> {
    serde_arrow::to_record_batch(columns, &records).map_err(|error| error.to_string())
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
