//! The names and kinds that a type's `Deserialize` asks for, found without any value of it.
//!
//! Each probe leads the type down one path, notes what it asks for at the end, and gives up. Names
//! of types are left out, as they are never stored. What serde buffers before it reads, as for
//! `untagged` and `flatten`, shows only as `any` or `map`.

use std::any::type_name;
use std::collections::BTreeMap;

use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, Visitor};

/// These end a type that holds itself through no struct or enum.
const DEEPEST: usize = 48;
const MOST_PLACES: usize = 10_000;

type Name = &'static str;
type Names = &'static [Name];

/// A line for each place in `T`, such as `.tasks[].epoch: u64`.
pub(crate) fn outline<T: DeserializeOwned>() -> Vec<String> {
    let (mut lines, mut seen) = (Vec::new(), BTreeMap::new());
    let mut places = vec![(Vec::new(), String::new())];
    while let Some((path, place)) = places.pop().filter(|_| lines.len() < MOST_PLACES) {
        let mut asked = Asked { kind: "unknown", ..Asked::default() };
        let _ = T::deserialize(Probe { path: &path, asked: &mut asked });
        let first = asked.identity.map(|it| seen.entry(it).or_insert_with(|| place.clone()));
        if let Some(first) = first.filter(|first| **first != place) {
            lines.push(format!("{place}: as at `{first}`"));
            continue;
        }
        lines.push(format!("{place}: {}", asked.kind));
        let parts = asked.parts.iter().enumerate().rev().filter(|_| path.len() < DEEPEST);
        places.extend(
            parts.map(|(index, part)| ([&path[..], &[index]].concat(), place.clone() + part)),
        );
    }
    lines
}

/// What a type asked for at the end of a path.
#[derive(Default)]
struct Asked {
    kind: Name,
    parts: Vec<String>,
    /// Tells a struct or an enum from every other.
    identity: Option<(Name, Names)>,
}

struct Probe<'a> {
    /// The part to go into, at each level.
    path: &'a [usize],
    asked: &'a mut Asked,
}

impl<'a> Probe<'a> {
    /// Goes one level down, or at the end of the path notes what is asked for.
    fn enter(self, asked: impl FnOnce() -> Asked) -> Result<Inside<'a>, Error> {
        let Some((&part, path)) = self.path.split_first() else {
            *self.asked = asked();
            return Err(Error::custom("the probe has arrived"));
        };
        Ok(Inside { part, names: &[], probe: Some(Self { path, asked: self.asked }) })
    }

    fn container(self, kind: Name, parts: Names) -> Result<Inside<'a>, Error> {
        self.enter(|| Asked {
            kind,
            parts: parts.iter().map(|&it| it.into()).collect(),
            identity: None,
        })
    }

    fn named<V>(self, kind: Name, mark: Name, names: Names) -> Result<Inside<'a>, Error> {
        let parts = || names.iter().map(|name| format!("{mark}{name}")).collect();
        let asked = || Asked { kind, parts: parts(), identity: Some((type_name::<V>(), names)) };
        Ok(Inside { names, ..self.enter(asked)? })
    }
}

macro_rules! leaves {
    ($($method:ident $kind:literal,)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.container($kind, &[]).and(Err(Error::custom("it has no parts")))
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Probe<'_> {
    type Error = Error;

    leaves! {
        deserialize_any "any", deserialize_ignored_any "any", deserialize_unit "unit",
        deserialize_bool "bool", deserialize_char "char", deserialize_f32 "f32", deserialize_f64 "f64",
        deserialize_i8 "i8", deserialize_i16 "i16", deserialize_i32 "i32", deserialize_i64 "i64",
        deserialize_u8 "u8", deserialize_u16 "u16", deserialize_u32 "u32", deserialize_u64 "u64",
        deserialize_i128 "i128", deserialize_u128 "u128", deserialize_identifier "text",
        deserialize_str "text", deserialize_string "text",
        deserialize_bytes "bytes", deserialize_byte_buf "bytes",
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self.container("option", &["?"])?.probe()?)
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, it: V) -> Result<V::Value, Error> {
        self.deserialize_unit(it)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        it: V,
    ) -> Result<V::Value, Error> {
        it.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.container("list", &["[]"])?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, it: V) -> Result<V::Value, Error> {
        let parts = || (0..count).map(|index| format!(".{index}")).collect();
        it.visit_seq(self.enter(|| Asked { kind: "tuple", parts: parts(), identity: None })?)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: Name,
        count: usize,
        it: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(count, it)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self.container("map", &["{key}", "{value}"])?)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        fields: Names,
        it: V,
    ) -> Result<V::Value, Error> {
        it.visit_map(self.named::<V>("struct", ".", fields)?)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: Name,
        variants: Names,
        it: V,
    ) -> Result<V::Value, Error> {
        it.visit_enum(self.named::<V>("enum", "::", variants)?)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

/// The inside of a container, of which one part is probed. Those before it get a filler.
struct Inside<'a> {
    part: usize,
    names: Names,
    probe: Option<Probe<'a>>,
}

impl<'a> Inside<'a> {
    fn probe(&mut self) -> Result<Probe<'a>, Error> {
        self.probe.take().ok_or_else(|| Error::custom("the probe is spent"))
    }

    fn name<'de, S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        let name = self.names.get(std::mem::take(&mut self.part));
        seed.deserialize(BorrowedStrDeserializer::new(name.copied().unwrap_or_default()))
    }

    fn next<'de, S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        if self.part == 0 {
            return seed.deserialize(self.probe()?);
        }
        self.part -= 1;
        seed.deserialize(Filler(DEEPEST))
    }
}

impl<'de> de::SeqAccess<'de> for Inside<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.next(seed).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Inside<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        match (&self.probe, self.names) {
            (None, _) => Ok(None),
            (_, []) => self.next(seed).map(Some),
            _ => self.name(seed).map(Some),
        }
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.next(seed)
    }
}

impl<'de, 'a> de::EnumAccess<'de> for Inside<'a> {
    type Error = Error;
    type Variant = Variant<Probe<'a>>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        mut self,
        seed: S,
    ) -> Result<(S::Value, Self::Variant), Error> {
        Ok((self.name(seed)?, Variant(self.probe()?)))
    }
}

/// What a variant holds, read as if it stood alone.
struct Variant<D>(D);

impl<'de, D: de::Deserializer<'de>> de::VariantAccess<'de> for Variant<D> {
    type Error = D::Error;

    fn unit_variant(self) -> Result<(), D::Error> {
        de::Deserialize::deserialize(self.0)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, D::Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, it: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_tuple(count, it)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, it: V) -> Result<V::Value, D::Error> {
        self.0.deserialize_struct("", fields, it)
    }
}

/// Gives the least value of whatever is asked for, down to so many levels.
#[derive(Clone, Copy)]
struct Filler(usize);

impl Filler {
    fn deeper(self) -> Result<Self, Error> {
        self.0.checked_sub(1).map(Self).ok_or_else(|| Error::custom("the type has no end"))
    }
}

macro_rules! fillers {
    ($($($method:ident)* => $visit:ident($($value:expr)?),)*) => {$(
        fillers!(@each $visit ($($value)?) $($method)*);
    )*};
    (@each $visit:ident $arguments:tt $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            visitor.$visit $arguments
        }
    )*};
}

impl<'de> de::Deserializer<'de> for Filler {
    type Error = Error;

    fillers! {
        deserialize_any deserialize_ignored_any deserialize_unit => visit_unit(),
        deserialize_bool => visit_bool(false),
        deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128 => visit_u8(1),
        deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128 => visit_u8(1),
        deserialize_f32 deserialize_f64 => visit_f32(0.0),
        deserialize_char deserialize_str deserialize_string => visit_str("0"),
        // As many as a UUID has.
        deserialize_bytes deserialize_byte_buf => visit_bytes(&[0; 16]),
        deserialize_identifier => visit_u64(0),
        deserialize_option => visit_none(),
        deserialize_seq => visit_seq(de::value::SeqDeserializer::new(std::iter::empty::<u8>())),
        deserialize_map => visit_map(de::value::MapDeserializer::new(std::iter::empty::<(u8, u8)>())),
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: Name, it: V) -> Result<V::Value, Error> {
        it.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: Name,
        it: V,
    ) -> Result<V::Value, Error> {
        it.visit_newtype_struct(self.deeper()?)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, count: usize, it: V) -> Result<V::Value, Error> {
        it.visit_seq(de::value::SeqDeserializer::new(std::iter::repeat_n(self.deeper()?, count)))
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: Name,
        count: usize,
        it: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(count, it)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: Name,
        fields: Names,
        it: V,
    ) -> Result<V::Value, Error> {
        self.deserialize_tuple(fields.len(), it)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: Name,
        _: Names,
        it: V,
    ) -> Result<V::Value, Error> {
        it.visit_enum(self.deeper()?)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

impl de::IntoDeserializer<'_> for Filler {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::EnumAccess<'de> for Filler {
    type Error = Error;
    type Variant = Variant<Self>;

    fn variant_seed<S: DeserializeSeed<'de>>(
        self,
        seed: S,
    ) -> Result<(S::Value, Variant<Self>), Error> {
        Ok((seed.deserialize(self)?, Variant(self)))
    }
}

/// Fails unless `T` has exactly the names in `tests/samples/names/{name}.txt`. A type that changes
/// takes a new version of its file or frame, and a new list.
#[cfg(test)]
#[track_caller]
pub(crate) fn assert_pinned<T: DeserializeOwned>(name: &str) {
    let path = format!("{}/tests/samples/names/{name}.txt", env!("CARGO_MANIFEST_DIR"));
    let found = outline::<T>().join("\n") + "\n";
    assert!(!found.contains(": unknown"), "a part of `{name}` is out of reach:\n{found}");
    let Ok(pinned) = std::fs::read_to_string(&path) else {
        std::fs::write(&path, found).unwrap();
        panic!("{path} was missing, and has been written; commit it");
    };
    let differs = found.lines().zip(pinned.lines()).find(|(found, pinned)| found != pinned);
    assert!(found == pinned, "`{name}` is not as {path} pins it: {differs:?}");
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[test]
    #[expect(dead_code, reason = "only the types are looked at")]
    fn it_reaches_every_field_and_variant_of_a_type_that_holds_itself() {
        #[derive(Deserialize)]
        enum Tree {
            Leaf,
            #[serde(rename = "fork")]
            Node {
                children: BTreeMap<(u8, String), Tree>,
                weight: Option<f32>,
            },
        }
        let expected = [
            ": enum",
            "::Leaf: unit",
            "::fork: struct",
            "::fork.children: map",
            "::fork.children{key}: tuple",
            "::fork.children{key}.0: u8",
            "::fork.children{key}.1: text",
            "::fork.children{value}: as at ``",
            "::fork.weight: option",
            "::fork.weight?: f32",
        ];
        assert_eq!(outline::<Tree>(), expected);
    }
}
