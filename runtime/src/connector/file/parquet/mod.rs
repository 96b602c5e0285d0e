//! Parquet files, by way of Arrow's columns.

mod cells;
mod cursor;
mod footer;
mod reading;
mod schema;
mod writing;

pub(super) use self::reading::ParquetReader;
pub(super) use self::schema::{Columns, columns_of};
pub(super) use self::writing::{ParquetWriter, RecordBatch, to_columns};
