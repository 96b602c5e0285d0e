//! The rows of a Parquet file, as records.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use arrow_array::RecordBatch;
use arrow_cast::{CastOptions, cast_with_options};
use arrow_schema::{ArrowError, DataType, FieldRef, Schema, TimeUnit};
use parking_lot::Mutex;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use parquet::file::reader::{ChunkReader, Length};

use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::contain;
use crate::base::failure::Failure;
use crate::connector::blocking;
use crate::connector::file::folder::{Bytes, Folder};
use crate::connector::file::header::{field_names, plain, respell};
use crate::connector::file::io_failure;
use crate::connector::file::lines::FilePosition;
use crate::dataflow::endpoint::Batch;

/// A place in a file that the reader's columns share.
#[derive(Clone)]
struct Cursor {
    file: Arc<Mutex<(Box<dyn Bytes>, u64)>>,
    length: u64,
    offset: u64,
    /// Whether a read has failed. Any other error is in the file, and will not pass.
    has_failed: Arc<AtomicBool>,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let (file, at) = &mut *self.file.lock();
        // A relative step keeps what has been read ahead.
        let step = self.offset.wrapping_sub(*at).cast_signed();
        let read = file.seek_relative(step).and_then(|()| file.read(buffer));
        self.offset +=
            *read.as_ref().inspect_err(|_| self.has_failed.store(true, Relaxed)).unwrap_or(&0)
                as u64;
        *at = self.offset;
        read
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for Cursor {
    type T = Self;

    fn get_read(&self, offset: u64) -> parquet::errors::Result<Self> {
        Ok(Self { offset, ..self.clone() })
    }

    fn get_bytes(&self, offset: u64, length: usize) -> parquet::errors::Result<bytes::Bytes> {
        if offset.saturating_add(length as u64) > self.length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; length];
        self.get_read(offset)?.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}

impl Cursor {
    /// Runs a call of the Parquet library, which may panic on a damaged file.
    fn attempt<R>(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<R, ArrowError>,
    ) -> Result<R, Failure> {
        let outcome = contain(work).map_err(|panic| panic.to_string());
        outcome.and_then(|it| it.map_err(|error| error.to_string())).map_err(|cause| {
            match self.has_failed.load(Relaxed) {
                true => Failure::transient(cause).context(name),
                false => {
                    Failure::fatal(format!("it cannot be read as Parquet: {cause}")).context(name)
                }
            }
        })
    }
}

pub(in crate::connector::file) struct ParquetReader<T> {
    name: Arc<str>,
    cursor: Cursor,
    rows: Option<ParquetRecordBatchReader>,
    decoded: VecDeque<Result<T, String>>,
    total: u64,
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
        let (bytes, (length, _)) = folder.open(file).map_err(io_failure(&path))?;
        let cursor = Cursor {
            file: Arc::new(Mutex::new((bytes, 0))),
            length,
            offset: 0,
            has_failed: Arc::default(),
        };
        let name: Arc<str> = path.display().to_string().into();
        let builder = cursor
            .attempt(&name, || Ok(ParquetRecordBatchReaderBuilder::try_new(cursor.clone())?))?;
        let total = builder.metadata().file_metadata().num_rows().unsigned_abs();
        let checksum = codec::digest(&(length, total)) as u32;
        if at.offset > 0 && at.checksum != checksum {
            let message =
                format!("the job has read {} rows of it, but it has changed since", at.offset);
            return Err(Failure::fatal(message).context(name));
        }
        let (fields, columns) = (field_names::<T>(), builder.schema().fields());
        let is_wanted = |&index: &usize| {
            fields.is_empty() || fields.iter().any(|it| plain(it) == plain(columns[index].name()))
        };
        let wanted: Vec<_> = (0..columns.len()).filter(is_wanted).collect();
        if wanted.is_empty() {
            return Err(Failure::fatal(format!(
                "it has none of the columns {}",
                fields.join(", ")
            ))
            .context(name));
        }
        let wanted = ProjectionMask::roots(builder.parquet_schema(), wanted);
        let builder =
            builder.with_projection(wanted).with_offset(at.offset as usize).with_batch_size(1024);
        let rows = Some(cursor.attempt(&name, || Ok(builder.build()?))?);
        Ok(Self {
            name,
            cursor,
            rows,
            decoded: VecDeque::new(),
            total,
            position: FilePosition { checksum, ..at },
        })
    }

    pub(in crate::connector::file) async fn read(
        &mut self,
        batch: &mut Batch<T>,
    ) -> Result<FilePosition, Failure> {
        if let Some(mut rows) = self.rows.take_if(|_| self.decoded.is_empty()) {
            let (cursor, name) = (self.cursor.clone(), self.name.clone());
            let next = move || {
                cursor
                    .attempt(&name, || Ok((rows.next().map(|it| decode(&it?)).transpose()?, rows)))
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

/// `kind`, with its times in milliseconds. They are read as plain numbers, whatever their unit.
fn in_millis(kind: &DataType) -> DataType {
    let within =
        |field: &FieldRef| Arc::new((**field).clone().with_data_type(in_millis(field.data_type())));
    match kind {
        DataType::Timestamp(_, zone) => {
            DataType::Timestamp(TimeUnit::Millisecond, zone.as_ref().map(|_| "UTC".into()))
        }
        DataType::Date32 => DataType::Date64,
        DataType::Dictionary(_, values) => in_millis(values),
        DataType::List(item) => DataType::List(within(item)),
        DataType::LargeList(item) => DataType::LargeList(within(item)),
        DataType::FixedSizeList(item, length) => DataType::FixedSizeList(within(item), *length),
        DataType::Map(item, is_sorted) => DataType::Map(within(item), *is_sorted),
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(within).collect()),
        other => other.clone(),
    }
}

fn decode<T: Data>(rows: &RecordBatch) -> Result<VecDeque<Result<T, String>>, ArrowError> {
    let (schema, strict) = (rows.schema(), CastOptions { safe: false, ..CastOptions::default() });
    let names = respell(&schema.fields().iter().map(|it| it.name()).collect(), field_names::<T>());
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for ((field, column), name) in schema.fields().iter().zip(rows.columns()).zip(&names) {
        let kind = in_millis(field.data_type());
        columns.push(cast_with_options(column, &kind, &strict)?);
        fields.push((**field).clone().with_name(name).with_data_type(kind));
    }
    let rows = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
    let rows = serde_arrow::Deserializer::from_record_batch(&rows)
        .map_err(|it| ArrowError::SchemaError(it.to_string()))?;
    let record = |row| {
        let record = T::deserialize(row).map_err(|error: serde_arrow::Error| error.to_string())?;
        codec::measure(&record).map(|_| record).map_err(|error| error.to_string())
    };
    Ok(rows.iter().map(record).collect())
}
