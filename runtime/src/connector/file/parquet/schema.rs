//! The columns that a type is written as.

use std::sync::Arc;

use arrow_schema::{DataType, FieldRef, Fields, TimeUnit};
use serde::de::value::{Error, MapDeserializer};
use serde::de::{self, Expected, IntoDeserializer, Visitor};
use serde_arrow::schema::{SchemaLike, TracingOptions};

use crate::base::data::Data;
use crate::base::time::TIME_EXPECTED;

pub(in crate::connector::file) type Columns = Fields;

pub(in crate::connector::file) fn columns_of<T: Data>() -> Result<Columns, String> {
    let options = TracingOptions::new()
        .enums_without_data_as_strings(true)
        .map_as_struct(false)
        .strings_as_large_utf8(false)
        .sequence_as_large_list(false);
    let fields = Vec::<FieldRef>::from_type::<T>(options);
    let fields = fields
        .map_err(|error| format!("its records must be structs that Parquet can hold: {error}"))?;
    if let Some(field) = fields.iter().find(|field| has_union(field.data_type())) {
        return Err(format!(
            "Parquet cannot hold the field `{}`: it has an enum with data",
            field.name()
        ));
    }
    let as_time = DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into()));
    let column = |field: FieldRef| match is_timestamp::<T>(field.name()) {
        true => Arc::new((*field).clone().with_data_type(as_time.clone())),
        false => field,
    };
    Ok(fields.into_iter().map(column).collect())
}

fn has_union(kind: &DataType) -> bool {
    match kind {
        DataType::Union(..) => true,
        DataType::List(item) | DataType::Map(item, _) => has_union(item.data_type()),
        DataType::Struct(fields) => fields.iter().any(|field| has_union(field.data_type())),
        _ => false,
    }
}

/// To Arrow, a [`Timestamp`](crate::Timestamp) looks like any number. It shows itself by what it
/// says that it expects.
fn is_timestamp<T: Data>(field: &str) -> bool {
    struct Spy;

    impl<'de> de::Deserializer<'de> for Spy {
        type Error = Error;

        fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            Err(de::Error::custom(&visitor as &dyn Expected))
        }

        fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.visit_some(self)
        }

        fn deserialize_newtype_struct<V: Visitor<'de>>(
            self,
            _: &str,
            visitor: V,
        ) -> Result<V::Value, Error> {
            visitor.visit_newtype_struct(self)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
            unit unit_struct seq tuple tuple_struct map struct enum identifier ignored_any
        }
    }

    impl IntoDeserializer<'_, Error> for Spy {
        type Deserializer = Self;

        fn into_deserializer(self) -> Self {
            self
        }
    }

    let outcome = T::deserialize(MapDeserializer::new(std::iter::once((field, Spy))));
    outcome.is_err_and(|error| error.to_string() == TIME_EXPECTED)
}
