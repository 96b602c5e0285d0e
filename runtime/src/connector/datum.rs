//! A value from a file or a message that has types of its own, and how it is read into the user's.
//!
//! A number is read into any type that holds it. A null is read only into an `Option`.

use std::borrow::Cow;

use serde::de::value::{Error, MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error as _, IntoDeserializer, Unexpected, Visitor};

use crate::base::data::without_zero_fraction;
use crate::base::time::civil_time;

pub(super) const MILLISECOND: i128 = 1_000_000;
#[cfg(any(feature = "avro", feature = "parquet"))]
pub(super) const DAY: i128 = 86_400_000 * MILLISECOND;

#[derive(Clone, Debug)]
#[cfg_attr(
    not(all(feature = "avro", feature = "parquet")),
    allow(dead_code, reason = "each format has only some of them")
)]
pub(super) enum Datum<'a> {
    Null,
    Bool(bool),
    Integer(i128),
    Single(f32),
    Double(f64),
    /// An exact number, such as `-12.50`.
    Decimal(String),
    Text(Cow<'a, str>),
    /// Text that may stand for a number or a flag, as in the name of a folder.
    Untyped(&'a str),
    Bytes(Cow<'a, [u8]>),
    /// Nanoseconds since 1970 or since midnight, and what an integer gets of it.
    Time(Clock, i128, i64),
    List(Vec<Self>),
    Map(Vec<(Self, Self)>),
    /// A value of a union, with the name of its type, and those of all types there.
    Branch(&'a str, Vec<&'a str>, Box<Self>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(not(any(feature = "avro", feature = "parquet")), allow(dead_code))]
pub(super) enum Clock {
    Utc,
    Local,
    Date,
    OfDay,
}

/// `digits` with a point before the last `scale` of them.
#[cfg(any(feature = "avro", feature = "parquet"))]
pub(super) fn decimal<'a>(digits: impl std::fmt::Display, scale: usize) -> Datum<'a> {
    let digits = digits.to_string();
    let (sign, digits) = digits.split_at(usize::from(digits.starts_with('-')));
    let digits = format!("{digits:0>width$}", width = scale + 1);
    let (whole, fraction) = digits.split_at(digits.len() - scale);
    Datum::Decimal(format!("{sign}{whole}{}{fraction}", if scale > 0 { "." } else { "" }))
}

/// The digits of the number in `text`, as a decimal of this precision and scale holds them.
#[cfg(any(feature = "avro", feature = "parquet"))]
pub(super) fn unscaled(text: &str, precision: usize, scale: usize) -> Result<i128, String> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let is_number = text.contains(|it: char| it.is_ascii_digit()) && !fraction.contains(['-', '+']);
    let fraction = fraction.trim_end_matches('0');
    let digits = format!("{whole}{fraction:0<scale$}").parse::<i128>().ok();
    let fits = |digits: &i128| digits.unsigned_abs().to_string().len() <= precision;
    digits.filter(|it| is_number && fraction.len() <= scale && fits(it)).ok_or_else(|| {
        let text = crate::base::error::excerpt(text, 60);
        format!("{text:?} is no number of at most {precision} digits, with {scale} after the point")
    })
}

impl<'a> From<&'a serde_json::Value> for Datum<'a> {
    fn from(value: &'a serde_json::Value) -> Self {
        use serde_json::Value;
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(*flag),
            Value::Number(it) => {
                it.as_i128().map_or(Self::Double(it.as_f64().unwrap_or(f64::NAN)), Self::Integer)
            }
            Value::String(text) => Self::text(text),
            Value::Array(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Object(all) => {
                Self::Map(all.iter().map(|(name, it)| (Self::Untyped(name), it.into())).collect())
            }
        }
    }
}

impl<'a> Datum<'a> {
    pub(super) fn text(text: &'a str) -> Self {
        Self::Text(text.into())
    }

    fn unwrapped(self) -> Self {
        if let Self::Branch(.., inner) = self { *inner } else { self }
    }

    fn integer<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let datum = self.unwrapped();
        let of_float = |it: f64| (it.fract() == 0.0 && it.abs() < 1e38).then_some(it as i128);
        let whole = match &datum {
            Self::Single(number) => of_float(f64::from(*number)),
            Self::Double(number) => of_float(*number),
            Self::Decimal(text) => without_zero_fraction(text).parse().ok(),
            Self::Untyped(text) => without_zero_fraction(text).parse().ok(),
            Self::Time(_, _, number) => Some(i128::from(*number)),
            Self::Bool(flag) => Some(i128::from(*flag)),
            _ => None,
        };
        whole.map_or(datum, Self::Integer).deserialize_any(visitor)
    }

    /// `is_exact` says whether the float holds an integer without rounding.
    fn float<'de, V: Visitor<'de>>(
        self,
        is_exact: fn(i128) -> bool,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let datum = match self.unwrapped() {
            Self::Decimal(text) => {
                without_zero_fraction(&text).parse().map_or(Self::Decimal(text), Self::Integer)
            }
            other => other,
        };
        let number = match &datum {
            Self::Integer(number) if is_exact(*number) => Some(*number as f64),
            Self::Integer(number) => {
                return Err(Error::custom(format!("{number} would be rounded in a float")));
            }
            Self::Decimal(text) => text.parse().ok(),
            Self::Untyped(text) => text.parse().ok(),
            _ => None,
        };
        number.map_or(datum, Self::Double).deserialize_any(visitor)
    }
}

fn spell(clock: Clock, nanos: i128) -> Result<String, Error> {
    let time = civil_time(nanos)
        .ok_or_else(|| Error::custom("the time is not within the years -9999 to 9999"))?;
    Ok(match clock {
        Clock::Utc => format!("{time}Z"),
        Clock::Local => time.to_string(),
        Clock::Date => time.date().to_string(),
        Clock::OfDay => time.time().to_string(),
    })
}

macro_rules! integers {
    ($($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.integer(visitor)
        }
    )*};
}

impl<'de> Deserializer<'de> for Datum<'_> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Null => visitor.visit_unit().map_err(|error: Error| {
                Error::custom(format!("it is null, which only an `Option` can be ({error})"))
            }),
            Self::Bool(flag) => visitor.visit_bool(flag),
            Self::Integer(number) => match (u64::try_from(number), i64::try_from(number)) {
                (Ok(number), _) => visitor.visit_u64(number),
                (_, Ok(number)) => visitor.visit_i64(number),
                _ => visitor.visit_i128(number),
            },
            Self::Single(number) => visitor.visit_f32(number),
            Self::Double(number) => visitor.visit_f64(number),
            Self::Decimal(text) => visitor.visit_string(text),
            Self::Text(text) => visitor.visit_str(&text),
            Self::Untyped(text) => visitor.visit_str(text),
            Self::Bytes(bytes) => visitor.visit_bytes(&bytes),
            Self::Time(Clock::OfDay, _, number) => visitor.visit_i64(number),
            // This is how a `Timestamp` is read.
            Self::Time(_, nanos, _) => {
                Self::Integer(nanos.div_euclid(MILLISECOND)).deserialize_any(visitor)
            }
            Self::List(items) => SeqDeserializer::new(items.into_iter()).deserialize_any(visitor),
            Self::Map(entries) => {
                let named = entries.into_iter().map(|(key, value)| {
                    let name = match &key {
                        Self::Text(name) => Some(name.clone()),
                        Self::Untyped(name) => Some(Cow::Borrowed(*name)),
                        _ => None,
                    };
                    (key, Field(name, value))
                });
                MapDeserializer::new(named).deserialize_any(visitor)
            }
            Self::Branch(.., inner) => inner.deserialize_any(visitor),
        }
    }

    integers! {
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.unwrapped() {
            Self::Double(it) if it.is_finite() && (it as f32).is_infinite() => {
                Err(Error::invalid_value(Unexpected::Float(it), &visitor))
            }
            other => other.float(|it| it as f32 as i128 == it, visitor),
        }
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.float(|it| it as f64 as i128 == it, visitor)
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let datum = self.unwrapped();
        let flag = match datum {
            Self::Untyped(text) => text.to_lowercase().parse().ok(),
            Self::Integer(number @ 0..=1) => Some(number == 1),
            _ => None,
        };
        flag.map_or(datum, Self::Bool).deserialize_any(visitor)
    }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let datum = self.unwrapped();
        match if let Self::Integer(code) = datum {
            code.try_into().ok().and_then(char::from_u32)
        } else {
            None
        } {
            Some(character) => visitor.visit_char(character),
            None => datum.deserialize_any(visitor),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.unwrapped() {
            Self::Time(clock, nanos, _) => visitor.visit_string(spell(clock, nanos)?),
            Self::Integer(number) => visitor.visit_string(number.to_string()),
            Self::Single(number) => visitor.visit_string(number.to_string()),
            Self::Double(number) => visitor.visit_string(number.to_string()),
            other => other.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self {
            Self::Null => visitor.visit_none(),
            Self::Branch(.., inner) if matches!(*inner, Self::Null) => visitor.visit_none(),
            Self::Branch(kind, mut all, inner) => {
                all.retain(|it| *it != "null");
                visitor.visit_some(Self::Branch(kind, all, inner))
            }
            other => visitor.visit_some(other),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.unwrapped() {
            Self::Bytes(bytes) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            // A tuple is written as a struct whose fields are numbered.
            Self::Map(fields) if matches!(fields.first(), Some((Self::Text(name), _)) if name == "0") => {
                Self::List(fields.into_iter().map(|(_, value)| value).collect())
                    .deserialize_any(visitor)
            }
            Self::Map(entries) => {
                let pairs = entries.into_iter().map(|(key, value)| Self::List(vec![key, value]));
                Self::List(pairs.collect()).deserialize_any(visitor)
            }
            other => other.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        match self.unwrapped() {
            Self::Map(fields) => Self::List(fields.into_iter().map(|(_, value)| value).collect()),
            other => other,
        }
        .deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let (variant, value) = match self {
            Self::Branch(kind, all, value) => {
                let named = |kind: &str| variants.iter().find(|it| it.eq_ignore_ascii_case(kind));
                let is_symbol = matches!(&*value, Self::Text(text) if variants.contains(&&**text));
                // Variants that all have names of their own stand for the union's types in order.
                let is_in_order = all.len() == variants.len()
                    && all.iter().all(|it| *it == "null" || named(it).is_none());
                let placed = all.iter().position(|it| *it == kind).filter(|_| is_in_order);
                match named(kind).or(placed.filter(|_| !is_symbol).map(|place| &variants[place])) {
                    Some(variant) => (Self::text(variant), *value),
                    None if is_symbol => return value.deserialize_enum(name, variants, visitor),
                    None => return Err(Error::unknown_variant(kind, variants)),
                }
            }
            Self::Map(mut entries) if entries.len() == 1 => entries.remove(0),
            symbol @ (Self::Text(_) | Self::Untyped(_)) => (symbol, Self::Null),
            other => return other.deserialize_any(visitor),
        };
        visitor.visit_enum(MapAccessDeserializer::new(MapDeserializer::new(
            [(variant, value)].into_iter(),
        )))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! { bytes byte_buf unit unit_struct map struct identifier }
}

impl<'de> IntoDeserializer<'de, Error> for Datum<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// A value whose errors say which field it is in.
struct Field<'a>(Option<Cow<'a, str>>, Datum<'a>);

macro_rules! in_field {
    ($($method:ident($($argument:ident: $type:ty),*))*) => {$(
        fn $method<V: Visitor<'de>>(self, $($argument: $type,)* visitor: V) -> Result<V::Value, Error> {
            self.1.$method($($argument,)* visitor).map_err(|error| match &self.0 {
                Some(name) => Error::custom(format!("`{name}`: {error}")),
                None => error,
            })
        }
    )*};
}

impl<'de> Deserializer<'de> for Field<'_> {
    type Error = Error;

    in_field! {
        deserialize_any() deserialize_bool() deserialize_char() deserialize_str() deserialize_string()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_f32() deserialize_f64() deserialize_bytes() deserialize_byte_buf()
        deserialize_option() deserialize_unit() deserialize_seq() deserialize_map()
        deserialize_identifier() deserialize_ignored_any() deserialize_tuple(length: usize)
        deserialize_unit_struct(name: &'static str) deserialize_newtype_struct(name: &'static str)
        deserialize_tuple_struct(name: &'static str, length: usize)
        deserialize_struct(name: &'static str, fields: &'static [&'static str])
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

impl<'de> IntoDeserializer<'de, Error> for Field<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
