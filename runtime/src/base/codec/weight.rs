//! A serialiser that only adds up sizes. Every record and every changed row passes through it.
//!
//! The depth goes down and the sum comes back by value, so both stay in registers, and a part of
//! fixed size folds to a constant even where its code is not inlined.

use std::fmt;

use prefetch_index::prefetch_index;
use serde::ser::{self, Serialize};

use super::walk::{DEEPEST, DEEPEST_WRAPPED, Stop};
use crate::base::error::{Error, ErrorKind};

/// How many items ahead of the one in hand to [`prefetch`].
pub(crate) const AHEAD: usize = 8;

/// What a text, a list or a map weighs beside its contents.
const LENGTH_BYTES: usize = 8;

/// Roughly the bytes that `value` holds, or why it cannot be stored.
pub(crate) fn measure<T: Serialize + ?Sized>(value: &T) -> Result<usize, Error> {
    value.serialize(Scale::<false>(DEEPEST)).map_err(|it| Error::new(ErrorKind::Encoding, it))
}

/// Roughly the bytes that `value` holds. A fault in it is left for encoding to report.
#[inline]
pub(crate) fn weigh<T: Serialize + ?Sized>(value: &T) -> usize {
    value.serialize(Scale::<false>(DEEPEST_WRAPPED)).unwrap_or_else(|stopped| stopped.0.1)
}

/// Roughly the bytes that `value` holds outside itself. A type with nothing to drop has none.
#[inline]
pub(crate) fn heap_bytes<T: Serialize>(value: &T) -> usize {
    if std::mem::needs_drop::<T>() { weigh(value) } else { 0 }
}

/// Starts to load the texts that `value` points to, for a copy or a drop that is soon to come.
#[inline]
pub(crate) fn prefetch<T: Serialize>(value: Option<&T>) {
    if let Some(value) = value.filter(|_| std::mem::needs_drop::<T>()) {
        let _ = value.serialize(Scale::<true>(DEEPEST_WRAPPED));
    }
}

/// Why a value was not weighed to its end, and the bytes up to there.
#[derive(Debug)]
struct Stopped(Box<(Stop, usize)>);

impl Stopped {
    #[cold]
    fn new(why: Stop) -> Self {
        Self(Box::new((why, 0)))
    }

    #[cold]
    fn after(mut self, bytes: usize) -> Self {
        self.0.1 += bytes;
        self
    }
}

impl fmt::Display for Stopped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.fmt(f)
    }
}

impl std::error::Error for Stopped {}

impl ser::Error for Stopped {
    fn custom<T: fmt::Display>(reason: T) -> Self {
        Self::new(Stop::custom(reason))
    }
}

type Weighed<T = usize> = Result<T, Stopped>;
type Name = &'static str;

/// It has room for so many more levels.
#[derive(Clone, Copy)]
struct Scale<const PREFETCH: bool>(usize);

impl<const PREFETCH: bool> Scale<PREFETCH> {
    /// Goes into something that weighs `bytes` when it is empty.
    #[inline(always)]
    fn enter(self, bytes: usize) -> Weighed<Level<PREFETCH>> {
        match self.0.checked_sub(1) {
            Some(left) => Ok(Level { inner: Self(left), bytes }),
            None => Err(Stopped::new(Stop::TooDeep)),
        }
    }

    #[inline(always)]
    fn wrap<T: Serialize + ?Sized>(self, bytes: usize, value: &T) -> Weighed {
        let mut level = self.enter(bytes)?;
        level.add(value).map(|()| level.bytes)
    }
}

/// The inside of a list, a map or a struct.
struct Level<const PREFETCH: bool> {
    inner: Scale<PREFETCH>,
    bytes: usize,
}

impl<const PREFETCH: bool> Level<PREFETCH> {
    #[inline(always)]
    fn add<T: Serialize + ?Sized>(&mut self, value: &T) -> Weighed<()> {
        self.bytes += value.serialize(self.inner).map_err(|it| it.after(self.bytes))?;
        Ok(())
    }
}

macro_rules! leaves {
    ($($method:ident($($type:ty),*) => $bytes:expr,)*) => {$(
        #[inline(always)]
        fn $method(self, $(_: $type),*) -> Weighed {
            Ok($bytes)
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($type:ty),*) => $bytes:expr,)*) => {$(
        #[inline(always)]
        fn $method(self, $(_: $type),*) -> Weighed<Level<PREFETCH>> {
            self.enter($bytes)
        }
    )*};
}

impl<const PREFETCH: bool> ser::Serializer for Scale<PREFETCH> {
    type Ok = usize;
    type Error = Stopped;
    type SerializeSeq = Level<PREFETCH>;
    type SerializeTuple = Level<PREFETCH>;
    type SerializeTupleStruct = Level<PREFETCH>;
    type SerializeTupleVariant = Level<PREFETCH>;
    type SerializeMap = Level<PREFETCH>;
    type SerializeStruct = Level<PREFETCH>;
    type SerializeStructVariant = Level<PREFETCH>;

    leaves! {
        serialize_bool(bool) => 1,
        serialize_char(char) => 4,
        serialize_i8(i8) => 1,
        serialize_i16(i16) => 2,
        serialize_i32(i32) => 4,
        serialize_i64(i64) => 8,
        serialize_i128(i128) => 16,
        serialize_u8(u8) => 1,
        serialize_u16(u16) => 2,
        serialize_u32(u32) => 4,
        serialize_u64(u64) => 8,
        serialize_u128(u128) => 16,
        serialize_f32(f32) => 4,
        serialize_f64(f64) => 8,
        serialize_none() => 1,
        serialize_unit() => 0,
        serialize_unit_struct(Name) => 0,
        serialize_unit_variant(Name, u32, Name) => 1,
    }

    containers! {
        serialize_seq(Option<usize>) => LENGTH_BYTES,
        serialize_tuple(usize) => 0,
        serialize_tuple_struct(Name, usize) => 0,
        serialize_tuple_variant(Name, u32, Name, usize) => 1,
        serialize_map(Option<usize>) => LENGTH_BYTES,
        serialize_struct(Name, usize) => 0,
        serialize_struct_variant(Name, u32, Name, usize) => 1,
    }

    #[inline(always)]
    fn serialize_str(self, value: &str) -> Weighed {
        self.serialize_bytes(value.as_bytes())
    }

    #[inline(always)]
    fn serialize_bytes(self, value: &[u8]) -> Weighed {
        if PREFETCH {
            // An allocator's own notes lie just before.
            for at in [0usize.wrapping_sub(8), value.len() / 2, value.len()] {
                prefetch_index(value, at);
            }
        }
        Ok(LENGTH_BYTES + value.len())
    }

    fn collect_str<T: fmt::Display + ?Sized>(self, value: &T) -> Weighed {
        if PREFETCH { Ok(0) } else { self.serialize_str(&value.to_string()) }
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Weighed {
        self.wrap(1, value)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Weighed {
        self.wrap(0, value)
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: Name, _: u32, _: Name, value: &T) -> Weighed
    where
        T: Serialize + ?Sized,
    {
        self.wrap(1, value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! levels {
    ($($trait:ident: $($method:ident($($name:ty)?))+,)*) => {$(
        impl<const PREFETCH: bool> ser::$trait for Level<PREFETCH> {
            type Ok = usize;
            type Error = Stopped;

            $(
                #[inline]
                fn $method<T>(&mut self, $(_: $name,)? value: &T) -> Weighed<()>
                where
                    T: Serialize + ?Sized,
                {
                    self.add(value)
                }
            )+

            #[inline(always)]
            fn end(self) -> Weighed {
                Ok(self.bytes)
            }
        }
    )*};
}

levels! {
    SerializeSeq: serialize_element(),
    SerializeTuple: serialize_element(),
    SerializeTupleStruct: serialize_field(),
    SerializeTupleVariant: serialize_field(),
    SerializeMap: serialize_key() serialize_value(),
    SerializeStruct: serialize_field(Name),
    SerializeStructVariant: serialize_field(Name),
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn a_record_weighs_what_it_holds() {
        assert_eq!(weigh(&(1u8, vec![0u16; 1_000_000])), 1 + 8 + 2_000_000);
        assert_eq!(weigh(&Some("x".repeat(1_000_000))), 1 + 8 + 1_000_000);
        assert_eq!(weigh(&BTreeMap::from([(1u32, Ok::<_, ()>(2.0))])), 8 + 4 + 1 + 8);
    }

    #[test]
    fn one_that_is_nested_too_deeply_is_refused_and_weighs_what_came_before() {
        let nest = |inner, _| serde_json::Value::Array(vec![inner]);
        let deep = (0..200).fold(serde_json::Value::Null, nest);
        let record = ("x".repeat(1_000_000), deep);
        assert!(measure(&record).unwrap_err().to_string().contains("nested more than 64"));
        assert!((1_000_000..1_001_000).contains(&weigh(&record)));
    }
}
