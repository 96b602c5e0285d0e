//! Matching the columns of a CSV file to the fields of a type.

use csv::StringRecord;
use serde::de::{self, DeserializeOwned, Visitor};

fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase)
}

/// A name without its case, spaces or punctuation.
pub(super) fn plain(name: &str) -> String {
    letters(name).collect()
}

pub(super) fn respell(header: &StringRecord, fields: &[&'static str]) -> StringRecord {
    let exact = |name: &str| header.iter().any(|column| column == name);
    let field = |column| {
        let alike = fields.iter().find(|field| !exact(field) && plain(field) == plain(column));
        alike.copied().unwrap_or(column)
    };
    header.iter().map(field).collect()
}

/// How a row is the header again, as where files were joined.
#[derive(Debug, PartialEq)]
pub(super) enum Repeat {
    Alike,
    InAnotherOrder,
}

pub(super) fn repeats(row: &StringRecord, header: &StringRecord) -> Option<Repeat> {
    let is_alike = |a: &str, b: &str| letters(a).eq(letters(b));
    let named = |all: &StringRecord| {
        let names = all.iter().map(plain).filter(|name| !name.is_empty());
        names.collect::<Vec<_>>()
    };
    // Nearly every row is told apart by a letter or two of its first value.
    let first = row.iter().find(|value| letters(value).next().is_some())?;
    header.iter().find(|column| is_alike(first, column))?;
    let (mut ours, mut theirs) = (named(row), named(header));
    if ours == theirs {
        return row
            .iter()
            .zip(header)
            .all(|(a, b)| is_alike(a, b))
            .then_some(Repeat::Alike)
            .or(Some(Repeat::InAnotherOrder).filter(|_| ours.len() > 1));
    }
    ours.sort();
    theirs.sort();
    (ours == theirs).then_some(Repeat::InAnotherOrder)
}

/// The names of a struct's fields, which serde tells any deserialiser that is asked for one.
pub(super) fn field_names<T: DeserializeOwned>() -> &'static [&'static str] {
    struct Spy<'a>(&'a mut &'static [&'static str]);

    impl<'de> de::Deserializer<'de> for Spy<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("only the names were wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &'static str,
            fields: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            *self.0 = fields;
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
            option unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier
            ignored_any
        }
    }

    let mut fields: &'static [&'static str] = &[];
    let _ = T::deserialize(Spy(&mut fields));
    fields
}
