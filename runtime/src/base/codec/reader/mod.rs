//! Reads what `rmp_serde::from_slice` would, and the numbered names of a batch.
//!
//! Every record that enters the process passes through here. That crate branches on the size of each
//! number, and takes a length on trust, so its input would need a pass of its own.

use std::fmt;

use rmp::Marker;
use serde::de::value::{BorrowedBytesDeserializer, SeqAccessDeserializer, SeqDeserializer};
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, Error, IntoDeserializer, Unexpected, Visitor,
};
use serde::{Deserialize, Deserializer};

/// Room for the deepest value that may be encoded, at two containers a level.
const DEEPEST: usize = 2 * super::walk::DEEPEST_WRAPPED;

/// Why bytes are not a value. It is one word wide, so that a result stays in registers.
#[derive(Debug)]
pub(super) struct Misread(Box<Box<str>>);

impl fmt::Display for Misread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Misread {}

impl Error for Misread {
    #[cold]
    fn custom<T: fmt::Display>(reason: T) -> Self {
        Self(Box::new(reason.to_string().into()))
    }
}

#[cold]
fn cut_short() -> Misread {
    Misread::custom("the value is cut short")
}

#[cold]
fn too_deep() -> Misread {
    Misread::custom("the value is nested too deeply")
}

type Read<T> = Result<T, Misread>;
type Name = &'static str;

/// The one value in `bytes`. With `as_text`, a type that has two forms takes the one for people.
pub(super) fn read<T: DeserializeOwned>(bytes: &[u8], as_text: bool) -> Read<T> {
    let mut reader = Reader { bytes, levels_left: DEEPEST, as_text, names: Vec::new() };
    let value = T::deserialize(&mut reader)?;
    if reader.bytes.is_empty() {
        Ok(value)
    } else {
        Err(Error::custom("stray bytes follow the value"))
    }
}

/// Reads a struct whose first fields are lists, an item at a time.
pub(super) struct Lists<'de>(Reader<'de>);

impl<'de> Lists<'de> {
    pub(super) fn of(bytes: &'de [u8]) -> Option<Self> {
        let mut reader = Reader { bytes, levels_left: DEEPEST, as_text: false, names: Vec::new() };
        matches!(reader.head(), Ok(Head::Map(_))).then_some(Self(reader))
    }

    /// Goes into the next list, and returns its length.
    pub(super) fn open(&mut self) -> Option<usize> {
        let (Ok(Head::Text(_)), Ok(Head::List(length))) = (self.0.head(), self.0.head()) else {
            return None;
        };
        Some(length)
    }

    pub(super) fn item<T: DeserializeOwned>(&mut self) -> Option<T> {
        T::deserialize(&mut self.0).ok()
    }
}

struct Reader<'de> {
    bytes: &'de [u8],
    levels_left: usize,
    as_text: bool,
    /// By their numbers.
    names: Vec<&'de str>,
}

/// A value, or the head of one that holds others.
enum Head<'de> {
    Nil,
    Bool(bool),
    Unsigned(u64),
    Signed(i64),
    F32(f32),
    F64(f64),
    Text(&'de str),
    /// What claims to be text, and is not UTF-8.
    Garbled(&'de [u8]),
    Bytes(&'de [u8]),
    List(usize),
    Map(usize),
    Extension(i8, &'de [u8]),
}

impl Head<'_> {
    #[cold]
    fn unexpected(self, expected: &dyn de::Expected) -> Misread {
        let found = match self {
            Self::Nil => Unexpected::Unit,
            Self::Bool(value) => Unexpected::Bool(value),
            Self::Unsigned(number) => Unexpected::Unsigned(number),
            Self::Signed(number) => Unexpected::Signed(number),
            Self::F32(number) => Unexpected::Float(number.into()),
            Self::F64(number) => Unexpected::Float(number),
            Self::Text(text) => Unexpected::Str(text),
            Self::Garbled(bytes) | Self::Bytes(bytes) | Self::Extension(_, bytes) => {
                Unexpected::Bytes(bytes)
            }
            Self::List(_) => Unexpected::Seq,
            Self::Map(_) => Unexpected::Map,
        };
        Error::invalid_type(found, expected)
    }
}

impl<'de> Reader<'de> {
    #[inline]
    fn take(&mut self, length: usize) -> Read<&'de [u8]> {
        self.bytes.split_off(..length).ok_or_else(cut_short)
    }

    #[inline]
    fn number(&mut self, width: usize) -> Read<u64> {
        Ok(self.take(width)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// A count of bytes or of values, either of which must be backed by bytes.
    #[inline]
    fn length(&mut self, width: usize) -> Read<usize> {
        Some(self.number(width)? as usize)
            .filter(|&it| it <= self.bytes.len())
            .ok_or_else(cut_short)
    }

    /// Passes over `marker`, if that is next.
    #[inline]
    fn skip(&mut self, marker: Marker) -> bool {
        self.bytes.first() == Some(&marker.to_u8()) && self.bytes.split_off_first().is_some()
    }

    /// The next value, if it is a whole number from zero up. Its size takes no branch.
    #[inline(always)]
    fn unsigned(&mut self) -> Option<u64> {
        let [marker, body @ ..] = *self.bytes.first_chunk::<9>()?;
        let class = marker.wrapping_sub(Marker::U8.to_u8());
        let width = u32::from(class < 4) << (class & 3);
        if (width == 0) & (marker >= 0x80) {
            return None;
        }
        self.bytes = &self.bytes[1 + width as usize..];
        let long = u64::from_be_bytes(body).wrapping_shr(64 - 8 * width);
        Some(std::hint::select_unpredictable(width == 0, marker.into(), long))
    }

    /// The name whose number is next.
    #[inline]
    fn name(&mut self) -> Read<&'de str> {
        let number = self.number(1)? as usize;
        self.names.get(number).copied().map_or_else(|| self.new_name(number), Ok)
    }

    #[cold]
    fn new_name(&mut self, number: usize) -> Read<&'de str> {
        // The marker of a short text cannot say more.
        const _: () = assert!(super::names::LONGEST_BYTES == 31);
        let name = match Marker::from_u8(self.number(1)? as u8) {
            Marker::FixStr(length) if number == self.names.len() => {
                str::from_utf8(self.take(length.into())?).ok()
            }
            _ => None,
        };
        self.names.extend(name);
        name.ok_or_else(|| Error::custom("the value holds a number that stands for no name"))
    }

    fn head(&mut self) -> Read<Head<'de>> {
        let text = |bytes| str::from_utf8(bytes).map_or(Head::Garbled(bytes), Head::Text);
        let byte = self.number(1)? as u8;
        // Within a family, each marker doubles the width of the one before.
        let width = |first: Marker| 1usize << (byte - first.to_u8());
        Ok(match Marker::from_u8(byte) {
            Marker::Null => Head::Nil,
            Marker::True => Head::Bool(true),
            Marker::False => Head::Bool(false),
            Marker::FixPos(number) => Head::Unsigned(number.into()),
            Marker::FixNeg(number) => Head::Signed(number.into()),
            Marker::U8 | Marker::U16 | Marker::U32 | Marker::U64 => {
                Head::Unsigned(self.number(width(Marker::U8))?)
            }
            Marker::I8 | Marker::I16 | Marker::I32 | Marker::I64 => {
                let unused = 64 - 8 * width(Marker::I8);
                Head::Signed(((self.number(width(Marker::I8))? << unused) as i64) >> unused)
            }
            Marker::F32 => Head::F32(f32::from_bits(self.number(4)? as u32)),
            Marker::F64 => Head::F64(f64::from_bits(self.number(8)?)),
            Marker::FixStr(length) => text(self.take(length.into())?),
            Marker::Str8 | Marker::Str16 | Marker::Str32 => {
                text(self.length(width(Marker::Str8)).and_then(|length| self.take(length))?)
            }
            Marker::Bin8 | Marker::Bin16 | Marker::Bin32 => {
                Head::Bytes(self.length(width(Marker::Bin8)).and_then(|length| self.take(length))?)
            }
            Marker::FixArray(length) => Head::List(length.into()),
            Marker::Array16 | Marker::Array32 => {
                Head::List(self.length(2 * width(Marker::Array16))?)
            }
            Marker::FixMap(length) => Head::Map(length.into()),
            Marker::Map16 | Marker::Map32 => Head::Map(self.length(2 * width(Marker::Map16))?),
            Marker::Ext8 | Marker::Ext16 | Marker::Ext32 => {
                let length = self.length(width(Marker::Ext8))?;
                Head::Extension(self.number(1)? as i8, self.take(length)?)
            }
            Marker::Reserved => Head::Text(self.name()?),
            _ => Head::Extension(self.number(1)? as i8, self.take(width(Marker::FixExt1))?),
        })
    }

    #[inline(always)]
    fn nested<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<T> {
        self.levels_left = self.levels_left.checked_sub(1).ok_or_else(too_deep)?;
        let value = read(self);
        self.levels_left += 1;
        value
    }

    /// Goes into a list or a map of `length` items.
    #[inline]
    fn enter(&mut self, length: usize, names: &'static [Name]) -> Read<Items<'_, 'de>> {
        self.levels_left = self.levels_left.checked_sub(1).ok_or_else(too_deep)?;
        Ok(Items { reader: self, length, left: length, names })
    }

    #[inline]
    fn list<V: Visitor<'de>>(&mut self, length: usize, visitor: V) -> Read<V::Value> {
        let mut items = self.enter(length, &[])?;
        let value = visitor.visit_seq(&mut items);
        if value.is_ok() {
            items.leave()?;
        }
        value
    }

    #[inline]
    fn map<V: Visitor<'de>>(
        &mut self,
        length: usize,
        names: &'static [Name],
        visitor: V,
    ) -> Read<V::Value> {
        let mut items = self.enter(length, names)?;
        let value = visitor.visit_map(&mut items);
        if value.is_ok() {
            items.leave()?;
        }
        value
    }

    /// Every struct, list and tuple has a visitor of its own. So each is offered only what it can take,
    /// which spares most of the code that [`Self::any`] would be for it.
    fn fields<V: Visitor<'de>>(&mut self, names: &'static [Name], visitor: V) -> Read<V::Value> {
        match self.head()? {
            Head::Map(length) => self.map(length, names, visitor),
            Head::List(length) => self.list(length, visitor),
            other => Err(other.unexpected(&visitor)),
        }
    }

    fn any<V: Visitor<'de>>(&mut self, visitor: V) -> Read<V::Value> {
        match self.head()? {
            Head::Nil => visitor.visit_unit(),
            Head::Bool(value) => visitor.visit_bool(value),
            Head::Unsigned(number @ ..=0xff) => visitor.visit_u8(number as u8),
            Head::Unsigned(number @ ..=0xffff) => visitor.visit_u16(number as u16),
            Head::Unsigned(number @ ..=0xffff_ffff) => visitor.visit_u32(number as u32),
            Head::Unsigned(number) => visitor.visit_u64(number),
            Head::Signed(number @ -0x80..0x80) => visitor.visit_i8(number as i8),
            Head::Signed(number @ -0x8000..0x8000) => visitor.visit_i16(number as i16),
            Head::Signed(number @ -0x8000_0000..0x8000_0000) => visitor.visit_i32(number as i32),
            Head::Signed(number) => visitor.visit_i64(number),
            Head::F32(number) => visitor.visit_f32(number),
            Head::F64(number) => visitor.visit_f64(number),
            Head::Text(text) => visitor.visit_borrowed_str(text),

            Head::Bytes(bytes) | Head::Garbled(bytes) => visitor.visit_borrowed_bytes(bytes),
            Head::List(length) => self.list(length, visitor),
            Head::Map(length) => self.map(length, &[], visitor),
            Head::Extension(tag, bytes) => visitor.visit_newtype_struct(
                SeqAccessDeserializer::new(Extension(Some(tag), Some(bytes))),
            ),
        }
    }

    fn wide_number(&mut self) -> Read<i128> {
        match self.head()? {
            Head::Unsigned(number) => Some(number.into()),
            Head::Signed(number) => Some(number.into()),
            Head::Bytes(bytes) => bytes.try_into().ok().map(i128::from_be_bytes),
            _ => None,
        }
        .ok_or_else(|| Error::custom("it is not a number of 128 bits"))
    }
}

macro_rules! methods {
    ($reader:ident, $visitor:ident; $($method:ident($($name:tt: $type:ty),*) => $body:expr,)*) => {$(
        #[inline]
        fn $method<V: Visitor<'de>>(self, $($name: $type,)* $visitor: V) -> Read<V::Value> {
            let $reader = self;
            $body
        }
    )*};
}

impl<'de> Deserializer<'de> for &mut Reader<'de> {
    type Error = Misread;

    methods! { it, visitor;
        deserialize_any() => it.any(visitor),
        deserialize_i64() => it.deserialize_u64(visitor),
        deserialize_u64() => match it.unsigned() {
            Some(number) => visitor.visit_u64(number),
            None => it.any(visitor),
        },
        deserialize_i128() => visitor.visit_i128(it.wide_number()?),
        deserialize_u128() => visitor.visit_u128(it.wide_number()? as u128),
        deserialize_seq() => match it.head()? {
            Head::List(length) => it.list(length, visitor),
            Head::Bytes(bytes) => visitor.visit_seq(SeqDeserializer::new(bytes.iter().copied())),
            other => Err(other.unexpected(&visitor)),
        },
        deserialize_identifier() => match if it.skip(Marker::Reserved) { Head::Text(it.name()?) } else { it.head()? } {
            Head::Text(text) => visitor.visit_borrowed_str(text),
            Head::Bytes(bytes) | Head::Garbled(bytes) => visitor.visit_borrowed_bytes(bytes),
            Head::Unsigned(index) => visitor.visit_u64(index),
            other => Err(other.unexpected(&visitor)),
        },
        deserialize_tuple(length: usize) => match length < 16 && it.skip(Marker::FixArray(length as u8)) {
            true => it.list(length, visitor),
            false => it.deserialize_seq(visitor),
        },
        deserialize_tuple_struct(_: Name, length: usize) => it.deserialize_tuple(length, visitor),
        deserialize_struct(_: Name, fields: &'static [Name]) => it.fields(fields, visitor),
        deserialize_option() => match it.skip(Marker::Null) {
            true => visitor.visit_none(),
            false => it.nested(|it| visitor.visit_some(it)),
        },
        deserialize_unit_struct(_: Name) => match it.skip(Marker::FixArray(0)) {
            true => visitor.visit_unit(),
            false => it.any(visitor),
        },
        deserialize_newtype_struct(name: Name) => match name == rmp_serde::MSGPACK_EXT_STRUCT_NAME {
            true => it.any(visitor),
            false => it.nested(|it| visitor.visit_newtype_struct(it)),
        },
        deserialize_enum(_: Name, _: &'static [Name]) => match it.skip(Marker::FixMap(1)) {
            true => it.nested(|reader| visitor.visit_enum(Variant { reader, has_value: true })),
            false => visitor.visit_enum(Variant { reader: it, has_value: false }),
        },
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 u8 u16 u32 f32 f64 char str string bytes byte_buf unit map ignored_any
    }

    fn is_human_readable(&self) -> bool {
        self.as_text
    }
}

/// The inside of a list, a map or a struct.
struct Items<'a, 'de> {
    reader: &'a mut Reader<'de>,
    length: usize,
    left: usize,
    /// The fields that are likely to come next. Matching one spares a check of its UTF-8.
    names: &'static [Name],
}

impl Items<'_, '_> {
    /// Fails unless all items were read.
    #[inline]
    fn leave(self) -> Read<()> {
        self.reader.levels_left += 1;
        if self.left == 0 {
            Ok(())
        } else {
            Err(Error::invalid_length(self.length, &"fewer items"))
        }
    }
}

impl<'de> de::SeqAccess<'de> for Items<'_, 'de> {
    type Error = Misread;

    #[inline(always)]
    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

impl<'de> de::MapAccess<'de> for Items<'_, 'de> {
    type Error = Misread;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        if let Some(name) = self.names.split_off_first().filter(|name| name.len() < 32)
            && let Some(rest) =
                self.reader.bytes.strip_prefix(&[Marker::FixStr(name.len() as u8).to_u8()])
            && let Some(rest) = rest.strip_prefix(name.as_bytes())
            && let Some(left) = self.left.checked_sub(1)
        {
            self.left = left;
            return seed.deserialize(Field { reader: self.reader, name, rest }).map(Some);
        }
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<S::Value> {
        seed.deserialize(&mut *self.reader)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.left)
    }
}

/// A reader that is known to have `name` next, and then `rest`.
struct Field<'a, 'de> {
    reader: &'a mut Reader<'de>,
    name: Name,
    rest: &'de [u8],
}

impl<'de> Deserializer<'de> for Field<'_, 'de> {
    type Error = Misread;

    methods! { it, visitor;
        deserialize_any() => {
            it.reader.bytes = it.rest;
            visitor.visit_borrowed_str(it.name)
        },
        deserialize_option() => it.reader.deserialize_option(visitor),
        deserialize_newtype_struct(name: Name) => it.reader.deserialize_newtype_struct(name, visitor),
        deserialize_enum(name: Name, variants: &'static [Name]) => it.reader.deserialize_enum(name, variants, visitor),
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf
        unit unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }

    fn is_human_readable(&self) -> bool {
        self.reader.as_text
    }
}

/// A name alone, or a map from the name to a value.
struct Variant<'a, 'de> {
    reader: &'a mut Reader<'de>,
    has_value: bool,
}

impl<'a, 'de> Variant<'a, 'de> {
    fn value(self) -> Read<&'a mut Reader<'de>> {
        let lacking = || Error::invalid_type(Unexpected::UnitVariant, &"a variant with a value");
        self.has_value.then_some(self.reader).ok_or_else(lacking)
    }
}

impl<'de> de::EnumAccess<'de> for Variant<'_, 'de> {
    type Error = Misread;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Read<(S::Value, Self)> {
        Ok((seed.deserialize(&mut *self.reader)?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_, 'de> {
    type Error = Misread;

    fn unit_variant(self) -> Read<()> {
        if self.has_value { <()>::deserialize(self.reader) } else { Ok(()) }
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Read<S::Value> {
        seed.deserialize(self.value()?)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Read<V::Value> {
        self.value()?.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [Name],
        visitor: V,
    ) -> Read<V::Value> {
        self.value()?.fields(fields, visitor)
    }
}

/// To serde, an extension is the pair of its tag and its bytes.
struct Extension<'de>(Option<i8>, Option<&'de [u8]>);

impl<'de> de::SeqAccess<'de> for Extension<'de> {
    type Error = Misread;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Read<Option<S::Value>> {
        match self.0.take() {
            Some(tag) => seed.deserialize(tag.into_deserializer()).map(Some),
            None => self
                .1
                .take()
                .map(|it| seed.deserialize(BorrowedBytesDeserializer::new(it)))
                .transpose(),
        }
    }
}

#[cfg(test)]
mod tests;
