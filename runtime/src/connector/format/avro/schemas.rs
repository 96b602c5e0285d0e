//! What reading and writing both ask of a schema.

use std::collections::BTreeMap;
use std::sync::Arc;

use apache_avro::Schema;
use apache_avro::schema::{DecimalSchema, InnerDecimalSchema, ResolvedSchema, UuidSchema};

use crate::connector::datum::{Clock, DAY, MILLISECOND};

/// The types that a schema defines, by their full names.
#[derive(Clone)]
pub(super) struct Names<'a>(Arc<BTreeMap<String, &'a Schema>>);

impl<'a> Names<'a> {
    pub(super) fn of(schema: &'a Schema) -> Result<Self, apache_avro::Error> {
        let resolved = ResolvedSchema::new(schema)?;
        let names = resolved.get_names().iter().map(|(name, it)| (name.fullname(None), *it));
        Ok(Self(Arc::new(names.collect())))
    }

    /// `schema`, or what it refers to.
    pub(super) fn follow(&self, schema: &'a Schema) -> Result<&'a Schema, String> {
        let Schema::Ref { name } = schema else { return Ok(schema) };
        self.0
            .get(&name.fullname(None))
            .copied()
            .ok_or_else(|| format!("the type `{name}` is not defined"))
    }
}

/// The type that a value of `schema` is encoded as, whatever its logical type.
pub(super) fn primitive(schema: &Schema) -> &'static str {
    match schema {
        Schema::Null => "null",
        Schema::Boolean => "boolean",
        Schema::Int | Schema::Date | Schema::TimeMillis => "int",
        Schema::Float => "float",
        Schema::Double => "double",
        Schema::String | Schema::Uuid(UuidSchema::String) => "string",
        Schema::Fixed(_)
        | Schema::Duration(_)
        | Schema::Uuid(UuidSchema::Fixed(_))
        | Schema::Decimal(DecimalSchema { inner: InnerDecimalSchema::Fixed(_), .. }) => "fixed",
        Schema::Bytes | Schema::Decimal(_) | Schema::BigDecimal | Schema::Uuid(_) => "bytes",
        Schema::Array(_) => "array",
        Schema::Map(_) => "map",
        Schema::Union(_) => "union",
        Schema::Record(_) | Schema::Ref { .. } => "record",
        Schema::Enum(_) => "enum",
        _ => "long",
    }
}

/// Its name without a namespace, or else that of its primitive.
pub(super) fn kind_name(schema: &Schema) -> &str {
    schema.name().map_or(primitive(schema), |name| name.name())
}

/// For a time: what it counts from, and the nanoseconds of its unit.
pub(super) fn time_unit(schema: &Schema) -> Option<(Clock, i128)> {
    Some(match schema {
        Schema::Date => (Clock::Date, DAY),
        Schema::TimeMillis => (Clock::OfDay, MILLISECOND),
        Schema::TimeMicros => (Clock::OfDay, 1000),
        Schema::TimestampMillis => (Clock::Utc, MILLISECOND),
        Schema::TimestampMicros => (Clock::Utc, 1000),
        Schema::TimestampNanos => (Clock::Utc, 1),
        Schema::LocalTimestampMillis => (Clock::Local, MILLISECOND),
        Schema::LocalTimestampMicros => (Clock::Local, 1000),
        Schema::LocalTimestampNanos => (Clock::Local, 1),
        _ => return None,
    })
}
