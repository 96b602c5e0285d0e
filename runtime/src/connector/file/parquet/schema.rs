//! The columns that a type is written as. They are found from what its `Deserialize` asks for.

use std::any::type_name;
use std::cell::Cell;
use std::sync::Arc;

use arrow_schema::{DataType, Field, Fields, TimeUnit};
use serde::de::value::{Error, MapDeserializer, SeqDeserializer};
use serde::de::{
    DeserializeSeed, Deserializer, EnumAccess, Error as _, IntoDeserializer, VariantAccess, Visitor,
};

use crate::base::data::Data;
use crate::base::error::contain;
use crate::base::time::EitherForm;

pub(in crate::connector::file) type Columns = Fields;

/// A type says nothing of a decimal's digits, so every one gets those that Spark gives it.
const DECIMAL: DataType = DataType::Decimal128(38, 18);

/// A type that is nested further holds itself.
const DEEPEST: usize = 20;

pub(in crate::connector::file) fn columns_of<T: Data>() -> Result<Columns, String> {
    let (mut variant, variants) = (0, Cell::new(1));
    // Each pass looks at one more variant of every enum.
    loop {
        let mut root = column("");
        let tracer = Tracer { column: &mut root, depth: 0, variant, variants: &variants };
        let traced =
            contain(|| T::deserialize(tracer).map(drop)).map_err(|panic| panic.to_string())?;
        traced.map_err(|error| {
            format!("its records must be structs that Parquet can hold: {error}")
        })?;
        variant += 1;
        match root.data_type() {
            DataType::Struct(_) if variant < variants.get() => {}
            DataType::Struct(columns) => return Ok(columns.clone()),
            _ => {
                return Err("its records must be structs, whose fields name the columns".to_owned());
            }
        }
    }
}

fn column(name: &str) -> Field {
    Field::new(name, DataType::Null, false)
}

/// Gives a sample of whatever it is asked for, and notes in `column` what that was.
struct Tracer<'a> {
    column: &'a mut Field,
    depth: usize,
    /// Which variant to give of each enum, and the most that any has.
    variant: usize,
    variants: &'a Cell<usize>,
}

impl Tracer<'_> {
    fn refuse<T>(&self, why: &str) -> Result<T, Error> {
        Err(Error::custom(format!("the field `{}` {why}", self.column.name())))
    }

    fn within<'b>(
        &'b self,
        columns: &'b mut [Field],
    ) -> Result<impl Iterator<Item = Tracer<'b>>, Error> {
        if self.depth >= DEEPEST {
            return self.refuse("is nested too deeply");
        }
        let Self { variant, variants, .. } = *self;
        Ok(columns.iter_mut().map(move |column| Tracer {
            column,
            depth: self.depth + 1,
            variant,
            variants,
        }))
    }

    /// Notes the column's type, once `sample` has been made.
    fn is<T>(self, kind: DataType, sample: Result<T, Error>) -> Result<T, Error> {
        self.column.set_data_type(kind);
        sample
    }
}

/// The decimals of `rust_decimal` and `bigdecimal` ask for text or for anything, as other types do.
fn reads_decimals<V>() -> bool {
    type_name::<V>().ends_with("DecimalVisitor")
}

macro_rules! primitives {
    ($($method:ident $visit:ident $sample:expr, $kind:ident;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            self.is(DataType::$kind, visitor.$visit($sample))
        }
    )*};
}

impl<'de> Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    primitives! {
        deserialize_bool visit_bool false, Boolean;
        deserialize_i8 visit_i8 1, Int8;
        deserialize_i16 visit_i16 1, Int16;
        deserialize_i32 visit_i32 1, Int32;
        deserialize_i64 visit_i64 1, Int64;
        deserialize_u8 visit_u8 1, UInt8;
        deserialize_u16 visit_u16 1, UInt16;
        deserialize_u32 visit_u32 1, UInt32;
        deserialize_u64 visit_u64 1, UInt64;
        deserialize_f32 visit_f32 1.0, Float32;
        deserialize_f64 visit_f64 1.0, Float64;
        deserialize_char visit_char 'a', UInt32;
        deserialize_bytes visit_bytes &[], Binary;
        deserialize_byte_buf visit_bytes &[], Binary;
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if type_name::<V>() == type_name::<EitherForm>() {
            self.is(
                DataType::Timestamp(TimeUnit::Millisecond, Some("UTC".into())),
                visitor.visit_i64(0),
            )
        } else if reads_decimals::<V>() {
            self.deserialize_str(visitor)
        } else {
            self.refuse("has a type that no column has")
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match reads_decimals::<V>() {
            true => self.is(DECIMAL, visitor.visit_str("1")),
            false => self.is(DataType::Utf8, visitor.visit_str("")),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.column.set_nullable(true);
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut item = [column("element")];
        let sample = visitor.visit_seq(SeqDeserializer::new(self.within(&mut item)?));
        let [item] = item;
        self.is(DataType::List(item.into()), sample)
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut columns: Vec<_> = (0..length).map(|place| column(&place.to_string())).collect();
        let sample = visitor.visit_seq(SeqDeserializer::new(self.within(&mut columns)?));
        self.is(DataType::Struct(columns.into()), sample)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut pair = [column("key"), column("value")];
        let entry = {
            let mut tracers = self.within(&mut pair)?;
            tracers.next().zip(tracers.next())
        };
        let sample = visitor.visit_map(MapDeserializer::new(entry.into_iter()));
        let entries = Field::new("entries", DataType::Struct(pair.to_vec().into()), false);
        self.is(DataType::Map(Arc::new(entries), false), sample)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut columns: Vec<_> = names.iter().map(|name| column(name)).collect();
        let fields = names.iter().copied().zip(self.within(&mut columns)?);
        let sample = visitor.visit_map(MapDeserializer::new(fields));
        self.is(DataType::Struct(columns.into()), sample)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.variants.set(self.variants.get().max(variants.len()));
        let name = variants.get(self.variant).or(variants.first()).copied().unwrap_or_default();
        let sample = visitor.visit_enum(Variant(name, &self));
        self.is(DataType::Dictionary(DataType::UInt32.into(), DataType::Utf8.into()), sample)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.column.set_nullable(true);
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_unit(visitor)
    }

    serde::forward_to_deserialize_any! { i128 u128 identifier ignored_any }
}

impl<'de> IntoDeserializer<'de, Error> for Tracer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

/// One variant of an enum, which is written as its name.
struct Variant<'a>(&'static str, &'a Tracer<'a>);

const HAS_DATA: &str = "is an enum with data";

impl<'de> EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(self.0.into_deserializer())?, self))
    }
}

impl<'de> VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, _: S) -> Result<S::Value, Error> {
        self.1.refuse(HAS_DATA)
    }

    fn tuple_variant<V: Visitor<'de>>(self, _: usize, _: V) -> Result<V::Value, Error> {
        self.1.refuse(HAS_DATA)
    }

    fn struct_variant<V: Visitor<'de>>(self, _: &[&str], _: V) -> Result<V::Value, Error> {
        self.1.refuse(HAS_DATA)
    }
}
