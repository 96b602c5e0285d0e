//! A file's footer, with what some writers get wrong put right as other readers do.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::Type;
use parquet::errors::Result;
use parquet::file::metadata::{
    FileMetaData, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData,
};

use super::cursor::Cursor;

/// The footer, and the number of rows that it claimed.
pub(super) fn read(file: &Cursor) -> Result<(ArrowReaderMetadata, u64)> {
    let found = ParquetMetaDataReader::new().parse_and_finish(file)?;
    let groups = found.row_groups().iter().cloned().map(without_false_dictionaries);
    let groups = groups.collect::<Result<Vec<_>>>()?;
    let own = found.file_metadata();
    let rows = groups.iter().map(RowGroupMetaData::num_rows).sum();
    // The Arrow schema that a writer may add says only how it had the values in memory.
    let footer = FileMetaData::new(own.version(), rows, None, None, own.schema_descr_ptr(), None);
    let metadata = Arc::new(ParquetMetaData::new(footer, groups));
    let mut plain = ArrowReaderMetadata::try_new(metadata.clone(), ArrowReaderOptions::new())?;

    let columns = own.schema_descr().columns();
    let mut are_old_times = columns.iter().map(|column| column.physical_type() == Type::INT96);
    if are_old_times.clone().any(|is_old| is_old) {
        let fields =
            plain.schema().fields().iter().map(|it| in_microseconds(it, &mut are_old_times));
        let schema = Arc::new(Schema::new(fields.collect::<Vec<_>>()));
        plain =
            ArrowReaderMetadata::try_new(metadata, ArrowReaderOptions::new().with_schema(schema))?;
    }
    Ok((plain, own.num_rows().unsigned_abs()))
}

/// A dictionary offset of 0 means that the writer did not note one.
fn without_false_dictionaries(group: RowGroupMetaData) -> Result<RowGroupMetaData> {
    let mend = |column: &parquet::file::metadata::ColumnChunkMetaData| {
        let offset = column.dictionary_page_offset().filter(|&offset| offset > 0);
        column.clone().into_builder().set_dictionary_page_offset(offset).build()
    };
    let columns = group.columns().iter().map(mend).collect::<Result<_>>()?;
    group.into_builder().set_column_metadata(columns).build()
}

/// `field`, with Spark's old times in microseconds. As nanoseconds they would wrap outside the years
/// 1677 to 2262. `are_old_times` has a flag for each of its leaves, in order.
fn in_microseconds(field: &FieldRef, are_old_times: &mut dyn Iterator<Item = bool>) -> FieldRef {
    let kind = match field.data_type() {
        DataType::List(item) => DataType::List(in_microseconds(item, are_old_times)),
        DataType::Map(entry, is_sorted) => {
            DataType::Map(in_microseconds(entry, are_old_times), *is_sorted)
        }
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|it| in_microseconds(it, are_old_times)).collect())
        }
        _ if are_old_times.next() == Some(true) => DataType::Timestamp(TimeUnit::Microsecond, None),
        leaf => leaf.clone(),
    };
    Arc::new((**field).clone().with_data_type(kind))
}
