//! A file's footer, with what some writers get wrong put right as other readers do.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Schema, TimeUnit};
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::parquet_to_arrow_schema;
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
    // The Arrow schema that a writer may add is left out, so that each kind of column has one form.
    let footer = FileMetaData::new(own.version(), rows, None, None, own.schema_descr_ptr(), None);
    let metadata = Arc::new(ParquetMetaData::new(footer, groups));
    let mut plain = ArrowReaderMetadata::try_new(metadata.clone(), ArrowReaderOptions::new())?;

    let times = unmarked_times(own);
    if times.iter().any(Option::is_some) {
        let mut times = times.into_iter();
        let fields = plain.schema().fields().iter().map(|it| retype(it, &mut times));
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

/// For each leaf, the type of time that it holds, where its own type would give another.
fn unmarked_times(file: &FileMetaData) -> Vec<Option<DataType>> {
    // Spark's old times would wrap as nanoseconds, outside the years 1677 to 2262.
    let columns = file.schema_descr().columns().iter();
    let mut times = Vec::from_iter(columns.map(|it| {
        (it.physical_type() == Type::INT96)
            .then_some(DataType::Timestamp(TimeUnit::Microsecond, None))
    }));
    // Parquet has no type for seconds, so only the writer's Arrow schema can tell of those.
    if let Ok(hinted) = parquet_to_arrow_schema(file.schema_descr(), file.key_value_metadata()) {
        hinted.fields().filter_leaves(|index, leaf| {
            if let (DataType::Timestamp(TimeUnit::Second, _), Some(time @ None)) =
                (leaf.data_type(), times.get_mut(index))
            {
                *time = Some(leaf.data_type().clone());
            }
            true
        });
    }
    times
}

/// `field`, with the next of `types` for each of its leaves.
fn retype(field: &FieldRef, types: &mut dyn Iterator<Item = Option<DataType>>) -> FieldRef {
    let kind = match field.data_type() {
        DataType::List(item) => DataType::List(retype(item, types)),
        DataType::Map(entry, is_sorted) => DataType::Map(retype(entry, types), *is_sorted),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|it| retype(it, types)).collect())
        }
        leaf => types.next().flatten().unwrap_or_else(|| leaf.clone()),
    };
    Arc::new((**field).clone().with_data_type(kind))
}
