//! A serialiser that writes nothing: it hashes a value on the way through.
//!
//! The hash places keys in groups, so **changing it changes the stored format**.

use std::fmt;

use serde::ser::{self, Serialize};

/// The deepest nesting of a record or of state.
pub(super) const DEEPEST: usize = 64;
/// The same, with room for the runtime's own wrapping.
pub(super) const DEEPEST_WRAPPED: usize = DEEPEST + 16;

/// A hash that is the same in every process, and ignores the order of maps and hash sets.
#[inline]
pub(crate) fn digest<T: Serialize + ?Sized>(value: &T) -> u64 {
    let mut walk = Walk::<true>::new();
    let _ = value.serialize(&mut walk);
    finish(walk.hash)
}

/// A hash that ignores the order of lists too, as a heap or a foreign set is written as one.
pub(super) fn digest_in_any_order<T: Serialize + ?Sized>(value: &T) -> u64 {
    let mut walk = Walk::<true> { any_order: true, ..Walk::new() };
    let _ = value.serialize(&mut walk);
    finish(walk.hash)
}

/// Whether `value` holds no NaN and no infinity.
pub(crate) fn is_finite<T: Serialize + ?Sized>(value: &T) -> bool {
    let mut walk = Walk::<false>::new();
    let _ = value.serialize(&mut walk);
    walk.is_finite
}

/// A hash of `bytes` that ignores their order.
pub(super) fn sum_of(bytes: &[u8]) -> u64 {
    let mixed = |&byte: &u8| finish((u64::from(byte) + 1).wrapping_mul(MULTIPLIER));
    bytes.iter().map(mixed).fold(0, u64::wrapping_add)
}

const SEED: u64 = 0x243f_6a88_85a3_08d3;
const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

#[inline]
fn finish(hash: u64) -> u64 {
    (hash ^ hash >> 32).wrapping_mul(MULTIPLIER)
}

#[derive(Debug)]
pub(super) enum Stop {
    TooDeep,
    /// One word wide, so that a result stays in registers.
    Refused(Box<Box<str>>),
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooDeep => write!(f, "a value is nested more than {DEEPEST} levels deep"),
            Self::Refused(reason) => write!(f, "a value cannot be encoded: {reason}"),
        }
    }
}

impl std::error::Error for Stop {}

impl ser::Error for Stop {
    fn custom<T: fmt::Display>(reason: T) -> Self {
        Self::Refused(Box::new(reason.to_string().into()))
    }
}

type Walked = Result<(), Stop>;

struct Walk<const HASH: bool> {
    hash: u64,
    levels_left: usize,
    any_order: bool,
    /// Whether the next bytes are those of an [`Encoded`](super::Encoded).
    is_in_encoded: bool,
    is_finite: bool,
}

impl<const HASH: bool> Walk<HASH> {
    #[inline]
    fn new() -> Self {
        Self {
            hash: SEED,
            levels_left: DEEPEST_WRAPPED,
            any_order: false,
            is_in_encoded: false,
            is_finite: true,
        }
    }

    #[inline]
    fn word(&mut self, word: u64) -> Walked {
        if HASH {
            self.hash = (self.hash.rotate_left(23) ^ word).wrapping_mul(MULTIPLIER);
        }
        Ok(())
    }

    #[inline]
    fn text(&mut self, text: &[u8]) -> Walked {
        if HASH {
            let (words, rest) = text.as_chunks();
            for &word in words {
                self.word(u64::from_le_bytes(word))?;
            }
            if !rest.is_empty() {
                self.word(rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)))?;
            }
        }
        self.word(text.len() as u64)
    }

    #[inline]
    fn enter(&mut self, variant: &str) -> Result<Level<'_, HASH>, Stop> {
        self.levels_left = self.levels_left.checked_sub(1).ok_or(Stop::TooDeep)?;
        if !variant.is_empty() {
            self.text(variant.as_bytes())?;
        }
        Ok(Level { outer: self.hash, walk: self, items: 0, sum: 0 })
    }

    #[inline]
    fn wrap<T: Serialize + ?Sized>(&mut self, variant: &str, value: &T) -> Walked {
        let mut level = self.enter(variant)?;
        level.item(value)?;
        level.leave()
    }
}

/// The inside of a list, a map or a struct.
struct Level<'a, const HASH: bool> {
    walk: &'a mut Walk<HASH>,
    outer: u64,
    items: u64,
    sum: u64,
}

impl<const HASH: bool> Level<'_, HASH> {
    #[inline]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        self.items += 1;
        value.serialize(&mut *self.walk)
    }

    /// Ends an entry whose place among the others has no meaning.
    #[inline]
    fn set_aside(&mut self) {
        self.sum = self.sum.wrapping_add(finish(self.walk.hash));
        self.walk.hash = self.outer;
    }

    #[inline]
    fn leave(self) -> Walked {
        self.walk.levels_left += 1;
        Ok(())
    }

    #[inline]
    fn leave_counted(self) -> Walked {
        self.walk.word(self.sum.wrapping_add(self.items))?;
        self.leave()
    }
}

macro_rules! scalars {
    ($($method:ident($value:ident: $type:ty) => $word:expr,)*) => {$(
        #[inline]
        fn $method(self, $value: $type) -> Walked {
            self.word($word)
        }
    )*};
}

macro_rules! containers {
    ($($method:ident($($name:tt: $type:ty),*) => $variant:expr,)*) => {$(
        #[inline]
        fn $method(self, $($name: $type),*) -> Result<Level<'a, HASH>, Stop> {
            self.enter($variant)
        }
    )*};
}

type Name = &'static str;

impl<'a, const HASH: bool> ser::Serializer for &'a mut Walk<HASH> {
    type Ok = ();
    type Error = Stop;
    type SerializeSeq = Level<'a, HASH>;
    type SerializeTuple = Level<'a, HASH>;
    type SerializeTupleStruct = Level<'a, HASH>;
    type SerializeTupleVariant = Level<'a, HASH>;
    type SerializeMap = Level<'a, HASH>;
    type SerializeStruct = Level<'a, HASH>;
    type SerializeStructVariant = Level<'a, HASH>;

    scalars! {
        serialize_bool(value: bool) => value.into(),
        serialize_char(value: char) => value.into(),
        serialize_i8(value: i8) => value as u64,
        serialize_i16(value: i16) => value as u64,
        serialize_i32(value: i32) => value as u64,
        serialize_i64(value: i64) => value as u64,
        serialize_i128(value: i128) => value as u64 ^ finish((value >> 64) as u64),
        serialize_u8(value: u8) => value.into(),
        serialize_u16(value: u16) => value.into(),
        serialize_u32(value: u32) => value.into(),
        serialize_u64(value: u64) => value,
        serialize_u128(value: u128) => value as u64 ^ finish((value >> 64) as u64),
    }

    #[inline]
    fn serialize_f32(self, value: f32) -> Walked {
        self.is_finite &= value.is_finite();
        self.word(value.to_bits().into())
    }

    #[inline]
    fn serialize_f64(self, value: f64) -> Walked {
        self.is_finite &= value.is_finite();
        self.word(value.to_bits())
    }

    containers! {
        serialize_seq(_: Option<usize>) => "",
        serialize_tuple(_: usize) => "",
        serialize_tuple_struct(_: Name, _: usize) => "",
        serialize_tuple_variant(_: Name, _: u32, variant: Name, _: usize) => variant,
        serialize_map(_: Option<usize>) => "",
        serialize_struct(_: Name, _: usize) => "",
        serialize_struct_variant(_: Name, _: u32, variant: Name, _: usize) => variant,
    }

    #[inline]
    fn serialize_str(self, value: &str) -> Walked {
        self.serialize_bytes(value.as_bytes())
    }

    #[inline]
    fn serialize_bytes(self, value: &[u8]) -> Walked {
        if HASH && std::mem::take(&mut self.is_in_encoded) {
            return self.word(sum_of(value));
        }
        self.text(value)
    }

    #[inline]
    fn serialize_none(self) -> Walked {
        self.word(0)
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Walked {
        self.wrap("Some", value)
    }

    #[inline]
    fn serialize_unit(self) -> Walked {
        Ok(())
    }

    #[inline]
    fn serialize_unit_struct(self, _: Name) -> Walked {
        Ok(())
    }

    #[inline]
    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Walked {
        self.text(variant.as_bytes())
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Walked {
        if HASH && name == "$local" {
            return Ok(());
        }
        self.is_in_encoded = HASH && name == "$unordered";
        self.wrap("", value)
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: Name, _: u32, variant: Name, value: &T) -> Walked
    where
        T: Serialize + ?Sized,
    {
        self.wrap(variant, value)
    }

    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, items: I) -> Walked {
        // serde presents a hash set as a list. Only its type tells it apart.
        let outer_type = std::any::type_name::<I>().split('<').next();
        let unordered =
            HASH && (self.any_order || outer_type.is_some_and(|name| name.ends_with("HashSet")));
        let mut level = self.enter("")?;
        for item in items {
            level.item(&item)?;
            if unordered {
                level.set_aside();
            }
        }
        level.leave_counted()
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! levels {
    ($($trait:ident::$method:ident($($name:ty)?),)*) => {$(
        impl<const HASH: bool> ser::$trait for Level<'_, HASH> {
            type Ok = ();
            type Error = Stop;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $(_: $name,)? value: &T) -> Walked {
                self.item(value)
            }

            #[inline]
            fn end(self) -> Walked {
                self.leave()
            }
        }
    )*};
}

levels! {
    SerializeTuple::serialize_element(),
    SerializeTupleStruct::serialize_field(),
    SerializeTupleVariant::serialize_field(),
    SerializeStruct::serialize_field(Name),
    SerializeStructVariant::serialize_field(Name),
}

impl<const HASH: bool> ser::SerializeSeq for Level<'_, HASH> {
    type Ok = ();
    type Error = Stop;

    #[inline]
    fn serialize_element<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        self.item(value)?;
        if HASH && self.walk.any_order {
            self.set_aside();
        }
        Ok(())
    }

    #[inline]
    fn end(self) -> Walked {
        self.leave_counted()
    }
}

impl<const HASH: bool> ser::SerializeMap for Level<'_, HASH> {
    type Ok = ();
    type Error = Stop;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Walked {
        self.item(key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Walked {
        self.item(value).map(|()| self.set_aside())
    }

    fn end(self) -> Walked {
        self.leave_counted()
    }
}
