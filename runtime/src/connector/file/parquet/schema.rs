//! The columns that a type is written as.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, TimeUnit};
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::base::data::Data;
use crate::base::time::traced;

pub(in crate::connector::file) type Columns = Fields;

pub(in crate::connector::file) fn columns_of<T: Data>() -> Result<Columns, String> {
    let options = TracingOptions::new()
        .enums_without_data_as_strings(true)
        .map_as_struct(false)
        .strings_as_large_utf8(false)
        .sequence_as_large_list(false);
    let fields = traced::during(|| Vec::<FieldRef>::from_type::<T>(options))?;
    let fields = fields
        .map_err(|error| format!("its records must be structs that Parquet can hold: {error}"))?;
    fields.iter().map(column).collect()
}

fn column(field: &FieldRef) -> Result<FieldRef, String> {
    let kind = match field.data_type() {
        DataType::Union(..) => {
            return Err(format!(
                "Parquet cannot hold the field `{}`: it is an enum with data",
                field.name()
            ));
        }
        DataType::Struct(fields) if fields.find(traced::FIELD).is_some() => {
            DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into()))
        }
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(column).collect::<Result<_, _>>()?)
        }
        DataType::List(item) => DataType::List(column(item)?),
        DataType::Map(item, is_sorted) => DataType::Map(column(item)?, *is_sorted),
        other => other.clone(),
    };
    Ok(Arc::new((**field).clone().with_data_type(kind)))
}
