//! Fitting a record to a schema. Nothing that the record holds is dropped on the way, and only a float is rounded.

use apache_avro::Decimal;
use apache_avro::Schema;
use apache_avro::schema::{RecordField, RecordSchema};
use apache_avro::types::Value;
use rmpv::Value as Plain;
use serde::Serialize;

use super::schemas::{Names, kind_name, primitive, time_unit};
use crate::base::error::excerpt;
use crate::base::time::parse_nanos;
use crate::connector::datum::{Clock, MILLISECOND, unscaled};
use crate::connector::format::Misfit;

/// By way of MessagePack, which keeps names, bytes and NaN. A time is text there.
fn plain(value: &impl Serialize) -> Result<Plain, Misfit> {
    let mut bytes = Vec::new();
    value.serialize(
        &mut rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable(),
    )?;
    Ok(rmpv::decode::read_value(&mut &bytes[..])?)
}

pub(super) fn of_record(record: &impl Serialize, schema: &Schema) -> Result<Value, Misfit> {
    Ok(Fitter { names: &Names::of(schema)?, is_default: false }.fit(&plain(record)?, schema)?)
}

/// The value of a field's default.
pub(super) fn of_default<'a>(
    default: &serde_json::Value,
    schema: &'a Schema,
    names: &Names<'a>,
) -> Result<Value, String> {
    let default = plain(default).map_err(|error| error.to_string())?;
    Fitter { names, is_default: true }.fit(&default, schema)
}

struct Fitter<'a, 'n> {
    names: &'n Names<'a>,
    /// In a default, each character of a text stands for a byte.
    is_default: bool,
}

impl<'a> Fitter<'a, '_> {
    fn fit(&self, value: &Plain, schema: &'a Schema) -> Result<Value, String> {
        let schema = self.names.follow(schema)?;
        let misfit = || format!("{} is not {}", excerpt(&value.to_string(), 60), kind_name(schema));
        let fitted = match (schema, value) {
            (Schema::Union(union), _) => return self.fit_union(value, union.variants()),
            (Schema::Record(record), Plain::Map(fields)) => return self.fit_record(fields, record),
            (Schema::Null, Plain::Nil) => Some(Value::Null),
            (Schema::Boolean, _) => value.as_bool().map(Value::Boolean),
            (Schema::Float, _) => {
                float(value, |it| f64::from(it as f32)).map(|it| Value::Float(it as f32))
            }
            (Schema::Double, _) => float(value, |it| it).map(Value::Double),
            (Schema::String, _) => value.as_str().map(Value::from),
            (Schema::Bytes, _) => self.bytes(value).map(Value::Bytes),
            (Schema::Fixed(fixed), _) => value
                .as_str()
                .and_then(|it| it.parse::<apache_avro::Uuid>().ok())
                .filter(|_| fixed.size == 16 && !self.is_default)
                .map(|id| id.as_bytes().to_vec())
                .or_else(|| self.bytes(value))
                .filter(|it| it.len() == fixed.size)
                .map(|it| Value::Fixed(fixed.size, it)),
            (Schema::Enum(kind), _) => {
                let place = kind.symbols.iter().position(|it| Some(&**it) == value.as_str());
                place.map(|place| Value::Enum(place as u32, kind.symbols[place].clone()))
            }
            (Schema::Array(kind), Plain::Array(items)) => Some(Value::Array(
                items.iter().map(|it| self.fit(it, &kind.items)).collect::<Result<_, _>>()?,
            )),
            (Schema::Map(kind), Plain::Map(entries)) => {
                let entry = |(key, it): &(Plain, _)| {
                    Ok((key.as_str().ok_or_else(misfit)?.to_owned(), self.fit(it, &kind.types)?))
                };
                Some(Value::Map(entries.iter().map(entry).collect::<Result<_, String>>()?))
            }
            (Schema::Decimal(_), _) if self.is_default => {
                self.bytes(value).and_then(|it| Decimal::new(it).ok()).map(Value::Decimal)
            }
            (Schema::Decimal(kind), _) => {
                let digits = unscaled(
                    &number_text(value).ok_or_else(misfit)?,
                    kind.precision.get(),
                    kind.scale,
                )?;
                // Two's complement, without the leading bytes that only repeat the sign.
                let spare_bits =
                    if digits < 0 { digits.leading_ones() } else { digits.leading_zeros() };
                Decimal::new(&digits.to_be_bytes()[(spare_bits as usize - 1) / 8..])
                    .ok()
                    .map(Value::Decimal)
            }
            (Schema::BigDecimal, _) => {
                number_text(value).and_then(|it| it.parse().ok()).map(Value::BigDecimal)
            }
            (Schema::Uuid(_), _) => value.as_str().and_then(|it| it.parse().ok()).map(Value::Uuid),
            _ => fit_integer(value, schema)?,
        };
        fitted.ok_or_else(misfit)
    }

    fn bytes(&self, value: &Plain) -> Option<Vec<u8>> {
        match value {
            Plain::Array(items) => items.iter().map(|it| it.as_u64()?.try_into().ok()).collect(),
            Plain::String(text) if self.is_default => {
                text.as_str()?.chars().map(|it| it.try_into().ok()).collect()
            }
            other => other.as_slice().map(Vec::from),
        }
    }

    fn fit_record(
        &self,
        values: &[(Plain, Plain)],
        record: &'a RecordSchema,
    ) -> Result<Value, String> {
        let is_for = |field: &RecordField, name: &Plain| {
            [&field.name].into_iter().chain(&field.aliases).any(|it| Some(&**it) == name.as_str())
        };
        if let Some((name, _)) =
            values.iter().find(|(name, _)| !record.fields.iter().any(|it| is_for(it, name)))
        {
            return Err(format!(
                "the schema of `{}` has no field {name}, so its value would be lost; add the field, or \
                 give the record's the schema's name with `#[serde(rename)]`",
                record.name
            ));
        }
        let field = |field: &'a RecordField| {
            let fitted = match (values.iter().find(|(name, _)| is_for(field, name)), &field.default)
            {
                (Some((_, value)), _) => self.fit(value, &field.schema),
                (None, Some(default)) => of_default(default, &field.schema, self.names),
                (None, None) => {
                    self.fit(&Plain::Nil, &field.schema).or(Err("the record lacks it".to_owned()))
                }
            };
            Ok((field.name.clone(), fitted.map_err(|cause| format!("`{}`: {cause}", field.name))?))
        };
        record.fields.iter().map(field).collect::<Result<_, String>>().map(Value::Record)
    }

    /// The variant of an enum goes to the type of its name. Any other value goes to the first that takes it,
    /// and by preference to one of its own kind.
    fn fit_union(&self, value: &Plain, variants: &'a [Schema]) -> Result<Value, String> {
        let all = variants.iter().map(|it| self.names.follow(it)).collect::<Result<Vec<_>, _>>()?;
        let wrap = |place: usize, value| {
            Ok(Value::Union(place as u32, Box::new(self.fit(value, all[place])?)))
        };
        let variant = match value.as_map().map(|it| &it[..]) {
            Some([(name, inner)]) => name.as_str().zip(Some(inner)),
            _ => None,
        };
        let named = |name: &str| all.iter().position(|it| kind_name(it).eq_ignore_ascii_case(name));
        let by_name = variant.and_then(|(name, inner)| Some(wrap(named(name)?, inner)));
        if let Some(fitted @ Ok(_)) = by_name {
            return fitted;
        }
        let own_kinds: &[&str] = match value {
            Plain::Nil => &["null"],
            Plain::Integer(_) => &["int", "long"],
            Plain::F32(_) => &["float"],
            Plain::F64(_) => &["double"],
            Plain::String(_) => &["string", "enum"],
            _ => &[],
        };
        let mut places: Vec<_> = (0..all.len()).collect();
        places.sort_by_key(|&it| {
            (!own_kinds.contains(&primitive(all[it])), matches!(all[it], Schema::Null))
        });
        let mut attempts = places.iter().map(|&place| wrap(place, value));
        let first = attempts.next().unwrap_or(Err("the union has no type".to_owned()));
        if first.is_ok() {
            return first;
        }
        attempts.find(Result::is_ok).or(by_name).unwrap_or_else(|| {
            // A variant with a name of its own, if only one type takes what it holds.
            let held = variant
                .into_iter()
                .flat_map(|(_, inner)| places.iter().map(move |&it| (it, inner)));
            let mut fitting: Vec<_> =
                held.map(|(place, inner)| wrap(place, inner)).filter(Result::is_ok).collect();
            fitting.pop().filter(|_| fitting.is_empty()).unwrap_or(first)
        })
    }
}

/// `value` after `narrow`, unless that overflows, or changes an integer.
fn float(value: &Plain, narrow: fn(f64) -> f64) -> Option<f64> {
    let (wide, whole) =
        (value.as_f64()?, value.as_i64().map(i128::from).or(value.as_u64().map(i128::from)));
    Some(narrow(wide)).filter(|it| {
        it.is_finite() == wide.is_finite() && whole.is_none_or(|whole| *it as i128 == whole)
    })
}

fn number_text(value: &Plain) -> Option<String> {
    value.as_str().map(String::from).or_else(|| value.is_number().then(|| value.to_string()))
}

/// An integer is taken as it is, in the schema's unit. A time is converted, and in a plain `long` is milliseconds.
fn fit_integer(value: &Plain, schema: &Schema) -> Result<Option<Value>, String> {
    let unit =
        time_unit(schema).or(matches!(schema, Schema::Long).then_some((Clock::Utc, MILLISECOND)));
    let nanos = |(text, (clock, unit)): (&str, _)| match clock {
        Clock::OfDay => Some((parse_nanos(&format!("1970-01-01T{text}"))?, unit)),
        _ => Some((parse_nanos(text)?, unit)),
    };
    let number = match value.as_str().zip(unit).and_then(nanos) {
        Some((nanos, unit)) if nanos % unit != 0 => {
            return Err(format!("{value} is finer than its field's unit"));
        }
        Some((nanos, unit)) => (nanos / unit).try_into().ok(),
        None => value.as_i64(),
    };
    let small = number.and_then(|it| i32::try_from(it).ok());
    Ok(match schema {
        Schema::Int => small.map(Value::Int),
        Schema::Date => small.map(Value::Date),
        Schema::TimeMillis => small.map(Value::TimeMillis),
        Schema::Long => number.map(Value::Long),
        Schema::TimeMicros => number.map(Value::TimeMicros),
        Schema::TimestampMillis => number.map(Value::TimestampMillis),
        Schema::TimestampMicros => number.map(Value::TimestampMicros),
        Schema::TimestampNanos => number.map(Value::TimestampNanos),
        Schema::LocalTimestampMillis => number.map(Value::LocalTimestampMillis),
        Schema::LocalTimestampMicros => number.map(Value::LocalTimestampMicros),
        Schema::LocalTimestampNanos => number.map(Value::LocalTimestampNanos),
        _ => None,
    })
}
