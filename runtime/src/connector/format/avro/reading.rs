//! Resolving a value to the reader's schema, as the Avro specification lays down.

use apache_avro::Schema;
use apache_avro::schema::{Aliases, RecordField};
use apache_avro::types::Value;

use super::schemas::{Names, kind_name, primitive, time_unit};
use crate::connector::datum::{Clock, Datum, decimal};

/// The named types of the writer's schema and of the reader's.
pub(super) struct Resolver<'a> {
    pub(super) written: Names<'a>,
    pub(super) read: Names<'a>,
}

fn has_name(reader: &Schema, writer: &Schema) -> bool {
    let aliases: &Aliases = match reader {
        Schema::Record(it) => &it.aliases,
        Schema::Enum(it) => &it.aliases,
        Schema::Fixed(it) => &it.aliases,
        _ => &None,
    };
    let name = kind_name(writer);
    kind_name(reader) == name || aliases.iter().flatten().any(|alias| alias.name() == name)
}

fn promotes(writer: &Schema, reader: &Schema) -> bool {
    matches!(
        (primitive(writer), primitive(reader)),
        ("int", "long" | "float" | "double")
            | ("long", "float" | "double")
            | ("float", "double")
            | ("string", "bytes")
            | ("bytes", "string")
    )
}

impl<'a> Resolver<'a> {
    pub(super) fn resolve(
        &self,
        value: Value,
        writer: &'a Schema,
        reader: &'a Schema,
    ) -> Result<Datum<'a>, String> {
        let (writer, reader) = (self.written.follow(writer)?, self.read.follow(reader)?);
        let is_alike = |it: &Schema| primitive(it) == primitive(writer) && has_name(it, writer);
        let misfit = || {
            format!("it was written as {}, which is not {}", kind_name(writer), kind_name(reader))
        };
        Ok(match (value, writer, reader) {
            (Value::Union(place, value), Schema::Union(union), _) => {
                let writer = self
                    .written
                    .follow(union.variants().get(place as usize).ok_or_else(misfit)?)?;
                // In a union, only their names tell records apart.
                if matches!((writer, reader), (Schema::Record(_), Schema::Record(_)))
                    && !has_name(reader, writer)
                {
                    return Err(format!(
                        "it is a {}, and not a {}",
                        kind_name(writer),
                        kind_name(reader)
                    ));
                }
                self.resolve(*value, writer, reader)?
            }
            (value, _, Schema::Union(union)) => {
                let all = union.variants().iter().map(|it| self.read.follow(it)).collect::<Result<
                    Vec<_>,
                    _,
                >>(
                )?;
                let place = all.iter().position(|it| is_alike(it));
                let place = place
                    .or_else(|| all.iter().position(|it| promotes(writer, it)))
                    .ok_or_else(misfit)?;
                branch(&all, place, self.resolve(value, writer, all[place])?)
            }
            _ if primitive(writer) != primitive(reader) && !promotes(writer, reader) => {
                return Err(misfit());
            }
            (Value::Record(mut values), Schema::Record(theirs), Schema::Record(ours)) => {
                let mut field = |field: &'a RecordField| {
                    let mut names = [&field.name].into_iter().chain(&field.aliases);
                    let place =
                        names.find_map(|name| theirs.fields.iter().position(|it| it.name == *name));
                    match (place, &field.default) {
                        (Some(place), _) => {
                            let value = std::mem::replace(&mut values[place].1, Value::Null);
                            self.resolve(value, &theirs.fields[place].schema, &field.schema)
                        }
                        (None, Some(default)) => {
                            let value =
                                super::writing::of_default(default, &field.schema, &self.read)?;
                            let own = Self { written: self.read.clone(), read: self.read.clone() };
                            own.resolve(value, &field.schema, &field.schema)
                        }
                        (None, None) => {
                            Err("the message lacks it, and it has no default".to_owned())
                        }
                    }
                };
                let named = ours.fields.iter().map(|it| {
                    Ok((
                        Datum::text(&it.name),
                        field(it).map_err(|cause| format!("`{}`: {cause}", it.name))?,
                    ))
                });
                Datum::Map(named.collect::<Result<_, String>>()?)
            }
            (Value::Array(items), Schema::Array(theirs), Schema::Array(ours)) => {
                let items =
                    items.into_iter().map(|it| self.resolve(it, &theirs.items, &ours.items));
                Datum::List(items.collect::<Result<_, _>>()?)
            }
            (Value::Map(entries), Schema::Map(theirs), Schema::Map(ours)) => {
                let entry = |(key, it): (String, _)| {
                    Ok((Datum::Text(key.into()), self.resolve(it, &theirs.types, &ours.types)?))
                };
                Datum::Map(entries.into_iter().map(entry).collect::<Result<_, String>>()?)
            }
            (Value::Enum(_, symbol), _, Schema::Enum(ours)) => {
                let known = ours.symbols.iter().find(|it| **it == symbol).or(ours.default.as_ref());
                Datum::text(
                    known.ok_or_else(|| {
                        format!("`{symbol}` is no symbol of {}", kind_name(reader))
                    })?,
                )
            }
            (value, ..) => leaf(value, writer, reader)?,
        })
    }
}

/// A union of null and one type is an `Option` of that. Any other may be an enum.
fn branch<'a>(all: &[&'a Schema], place: usize, value: Datum<'a>) -> Datum<'a> {
    match all.iter().filter(|it| !matches!(it, Schema::Null)).count() {
        ..=1 => value,
        _ => Datum::Branch(
            kind_name(all[place]),
            all.iter().map(|it| kind_name(it)).collect(),
            Box::new(value),
        ),
    }
}

fn leaf<'a>(value: Value, writer: &Schema, reader: &Schema) -> Result<Datum<'a>, String> {
    let number = |number: i64| match (time_unit(writer).or(time_unit(reader)), time_unit(reader)) {
        (Some((written, _)), Some((read, _)))
            if (written == Clock::OfDay) != (read == Clock::OfDay) =>
        {
            Err("a time of day and a point in time are not one another".to_owned())
        }
        // An integer gets it in the reader's unit.
        (Some((clock, unit)), own) => {
            let nanos = i128::from(number) * unit;
            let number = nanos.div_euclid(own.map_or(unit, |(_, unit)| unit)).try_into();
            Ok(Datum::Time(
                clock,
                nanos,
                number.map_err(|_| "the time is too far off for its unit")?,
            ))
        }
        (None, _) => Ok(match reader {
            Schema::Float => Datum::Single(number as f32),
            Schema::Double => Datum::Double(number as f64),
            _ => Datum::Integer(number.into()),
        }),
    };
    Ok(match value {
        Value::Null => Datum::Null,
        Value::Boolean(flag) => Datum::Bool(flag),
        Value::Int(it) | Value::Date(it) | Value::TimeMillis(it) => number(it.into())?,
        Value::Long(it)
        | Value::TimeMicros(it)
        | Value::TimestampMillis(it)
        | Value::TimestampMicros(it)
        | Value::TimestampNanos(it)
        | Value::LocalTimestampMillis(it)
        | Value::LocalTimestampMicros(it)
        | Value::LocalTimestampNanos(it) => number(it)?,
        Value::Float(it) => Datum::Single(it),
        Value::Double(it) => Datum::Double(it),
        Value::Bytes(_) | Value::Fixed(..) | Value::String(_)
            if matches!(reader, Schema::Decimal(_)) =>
        {
            return Err("it was not written as a decimal".to_owned());
        }
        Value::String(text) if primitive(reader) == "bytes" => {
            Datum::Bytes(text.into_bytes().into())
        }
        Value::String(text) => Datum::Text(text.into()),
        Value::Bytes(bytes) | Value::Fixed(_, bytes) => Datum::Bytes(bytes.into()),
        Value::Decimal(digits) => {
            let Schema::Decimal(kind) = writer else { return Err("it is no decimal".to_owned()) };
            decimal(
                apache_avro::BigDecimal::new(digits.into(), 0).into_bigint_and_scale().0,
                kind.scale,
            )
        }
        Value::BigDecimal(number) => Datum::Decimal(number.to_string()),
        Value::Uuid(id) => Datum::Text(id.to_string().into()),
        Value::Duration(span) => {
            let parts = [
                ("months", span.months().into()),
                ("days", span.days().into()),
                ("millis", span.millis().into()),
            ];
            Datum::Map(
                parts
                    .map(|(name, it): (_, u32)| (Datum::text(name), Datum::Integer(it.into())))
                    .into(),
            )
        }
        Value::Enum(..) | Value::Union(..) | Value::Array(_) | Value::Map(_) | Value::Record(_) => {
            return Err(format!("it is not {}", kind_name(reader)));
        }
    })
}
