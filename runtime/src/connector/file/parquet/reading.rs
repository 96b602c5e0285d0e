//! The rows of a Parquet file, as records.

use std::collections::VecDeque;
use std::path::Path;
use std::sync::Arc;

use arrow_array::RecordBatch;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::reader::ChunkReader;

use super::cursor::Cursor;
use super::{cells, footer};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::failure::Failure;
use crate::connector::blocking;
use crate::connector::datum::Datum;
use crate::connector::fields::field_names;
use crate::connector::file::finished::{Content, TAIL_BYTES};
use crate::connector::file::folder::Folder;
use crate::connector::file::header::{plain, respell};
use crate::connector::file::io_failure;
use crate::connector::file::lines::FilePosition;
use crate::connector::file::partitions::Partitions;
use crate::dataflow::endpoint::Batch;

pub(in crate::connector::file) struct ParquetReader<T> {
    name: Arc<str>,
    cursor: Cursor,
    partitions: Partitions,
    rows: Option<ParquetRecordBatchReader>,
    decoded: VecDeque<Result<T, String>>,
    total: u64,
    pub(in crate::connector::file) content: Content,
    /// Its offset counts rows, and its checksum is of the file's length and its number of rows.
    position: FilePosition,
}

impl<T: Data> ParquetReader<T> {
    pub(in crate::connector::file) fn open(
        folder: &dyn Folder,
        file: &Path,
        at: FilePosition,
    ) -> Result<Self, Failure> {
        let path = folder.locate(file);
        let (bytes, (length, _)) = folder.open_unbuffered(file).map_err(io_failure(&path))?;
        let (cursor, name) =
            (Cursor::new(bytes, length), Arc::<str>::from(path.display().to_string()));
        let (footer, claimed_rows) = cursor.attempt(&name, || Ok(footer::read(&cursor)?))?;
        let tail = cursor.attempt(&name, || {
            Ok(cursor
                .get_bytes(length.saturating_sub(TAIL_BYTES), length.min(TAIL_BYTES) as usize)?)
        })?;
        let checksum = codec::digest(&(length, claimed_rows)) as u32;
        if at.offset > 0 && at.checksum != checksum {
            let message =
                format!("the job has read {} rows of it, but it has changed since", at.offset);
            return Err(Failure::fatal(message).context(name));
        }
        let (fields, columns) = (field_names::<T>(), footer.schema().fields());
        let partitions = Partitions::of(&path, file, fields);
        let is_wanted = |&index: &usize| {
            fields.is_empty() || fields.iter().any(|it| plain(it) == plain(columns[index].name()))
        };
        let wanted: Vec<_> = (0..columns.len()).filter(is_wanted).collect();
        if wanted.is_empty() && partitions.is_empty() {
            let message = format!("it has none of the columns {}", fields.join(", "));
            return Err(Failure::fatal(message).context(name));
        }
        let total = footer.metadata().file_metadata().num_rows().unsigned_abs();
        let rows = cursor.attempt(&name, || {
            cursor.plan(footer.metadata(), wanted.len());
            let wanted = ProjectionMask::roots(footer.parquet_schema(), wanted);
            let builder =
                ParquetRecordBatchReaderBuilder::new_with_metadata(cursor.clone(), footer.clone());
            Ok(builder
                .with_projection(wanted)
                .with_offset(at.offset as usize)
                .with_batch_size(1024)
                .build()?)
        })?;
        let position = FilePosition { checksum, ..at };
        Ok(Self {
            name,
            cursor,
            partitions,
            rows: Some(rows),
            decoded: VecDeque::new(),
            content: (length, crc32fast::hash(&tail)),
            total,
            position,
        })
    }

    pub(in crate::connector::file) async fn read(
        &mut self,
        batch: &mut Batch<T>,
    ) -> Result<FilePosition, Failure> {
        if let Some(mut rows) = self.rows.take_if(|_| self.decoded.is_empty()) {
            let (cursor, name, partitions) =
                (self.cursor.clone(), self.name.clone(), self.partitions.clone());
            let next = move || {
                cursor.attempt(&name, || {
                    Ok((rows.next().transpose()?.map(|it| decode(&it, &partitions)), rows))
                })
            };
            if let (Some(decoded), rows) = blocking(next).await? {
                (self.decoded, self.rows) = (decoded, Some(rows));
            }
        }
        while let Some(row) = self.decoded.pop_front() {
            self.position.offset += 1;
            match row {
                Ok(record) => batch.push(record),
                Err(cause) => batch.reject(
                    format_args!("{}, row {}", self.name, self.position.offset),
                    "",
                    cause,
                ),
            }
            if batch.is_full() {
                break;
            }
        }
        batch.ended = self.rows.is_none();
        batch.report_progress(self.position.offset, self.total);
        Ok(self.position)
    }
}

fn decode<T: Data>(rows: &RecordBatch, partitions: &Partitions) -> VecDeque<Result<T, String>> {
    let header = rows.schema_ref().fields().iter().map(|it| it.name()).collect();
    let names = respell(&header, field_names::<T>());
    let names = Vec::from_iter(&names);
    let partitions = partitions.beside(names.iter().copied());
    let record = |row| {
        let columns = names.iter().copied().zip(rows.columns().iter().map(|it| &**it));
        let mut fields = cells::fields(columns, row)?;
        fields.extend(partitions.fields());
        let record = T::deserialize(Datum::Map(fields)).map_err(|error| error.to_string())?;
        codec::measure(&record).map(|_| record).map_err(|error| error.to_string())
    };
    (0..rows.num_rows()).map(record).collect()
}
