//! Writes the bytes that `rmp_serde::to_vec_named` would, but within a batch each name only once.
//!
//! Every record that leaves the process passes through here. That crate writes through `io::Write`,
//! branches on the size of each number, and has no limit of depth, which would take a second pass.

use rmp::Marker;
use serde::ser::{self, Serialize};

use super::names::{BATCH, Names, Spelling};
use super::walk::{DEEPEST_WRAPPED, Stop};

type Written = Result<(), Stop>;
type Name = &'static str;

pub(super) fn write<T: Serialize + ?Sized>(bytes: &mut Vec<u8>, value: &T) -> Written {
    let mut writer =
        Writer { bytes: std::mem::take(bytes), levels_left: DEEPEST_WRAPPED, names: None };
    let written = value.serialize(&mut writer);
    *bytes = writer.bytes;
    written
}

struct Writer {
    bytes: Vec<u8>,
    levels_left: usize,
    /// From the first batch on.
    names: Option<Names>,
}

/// The markers of something with a length: one to add a short length to, how short that is, and
/// those for a length of one, two and four bytes.
#[derive(Clone, Copy)]
struct Family(u8, usize, Option<u8>, u8, u8);

const TEXT: Family = Family(0xa0, 32, Some(0xd9), 0xda, 0xdb);
const BYTES: Family = Family(0, 0, Some(0xc4), 0xc5, 0xc6);
const LIST: Family = Family(0x90, 16, None, 0xdc, 0xdd);
const MAP: Family = Family(0x80, 16, None, 0xde, 0xdf);

impl Writer {
    /// A marker, and the last `width` bytes of `number`. All nine are written, which needs no branch.
    #[inline(always)]
    fn put(&mut self, marker: u8, number: u64, width: u32) -> Written {
        let (mut all, end) = ([marker; 9], self.bytes.len() + 1 + width as usize);
        all[1..].copy_from_slice(&number.wrapping_shl(64 - 8 * width).to_be_bytes());
        self.bytes.extend_from_slice(&all);
        self.bytes.truncate(end);
        Ok(())
    }

    #[inline]
    fn unsigned(&mut self, number: u64) -> Written {
        let [wide, wider, widest] = [8, 16, 32].map(|bits| u8::from(number >> bits != 0));
        let (class, is_long) = (wide + wider + widest, number >= 0x80);
        let marker = std::hint::select_unpredictable(is_long, 0xcc + class, number as u8);
        self.put(marker, number, u32::from(is_long) << class)
    }

    #[inline]
    fn signed(&mut self, number: i64) -> Written {
        if number >= 0 { self.unsigned(number as u64) } else { self.negative(number) }
    }

    fn negative(&mut self, number: i64) -> Written {
        let class = [7, 15, 31].into_iter().filter(|bits| number >> bits != -1).count() as u8;
        match number {
            -32.. => self.put(number as u8, 0, 0),
            _ => self.put(0xd0 + class, number as u64, 1 << class),
        }
    }

    #[inline(always)]
    fn head(&mut self, family: Family, length: usize) -> Written {
        if length >= family.1 {
            return self.long_head(family, length);
        }
        self.bytes.push(family.0 | length as u8);
        Ok(())
    }

    fn long_head(&mut self, Family(_, _, one, two, four): Family, length: usize) -> Written {
        match (length as u64, one) {
            (length @ ..=0xff, Some(one)) => self.put(one, length, 1),
            (length @ ..=0xffff, _) => self.put(two, length, 2),
            (length @ ..=0xffff_ffff, _) => self.put(four, length, 4),
            _ => Err(ser::Error::custom("it has over four billion bytes or items")),
        }
    }

    #[inline(always)]
    fn text(&mut self, family: Family, text: &[u8]) -> Written {
        self.head(family, text.len()).map(|()| self.bytes.extend_from_slice(text))
    }

    /// The name of a field or a variant. As a call it also keeps the code for each type small.
    #[inline(never)]
    fn name(&mut self, name: Name) -> Written {
        let spelling = self.names.as_mut().map_or(Spelling::Plain, |names| names.spell(name));
        if let Spelling::Known(number) | Spelling::New(number) = spelling {
            self.bytes.extend_from_slice(&[Marker::Reserved.to_u8(), number]);
        }
        if let Spelling::Known(_) = spelling { Ok(()) } else { self.text(TEXT, name.as_bytes()) }
    }

    /// Goes one level down, into a variant if that has a name.
    #[inline(always)]
    fn enter(&mut self, variant: Option<Name>) -> Written {
        self.levels_left = self.levels_left.checked_sub(1).ok_or(Stop::TooDeep)?;
        let Some(variant) = variant else { return Ok(()) };
        self.head(MAP, 1)?;
        self.name(variant)
    }

    #[inline]
    fn wrap<T: Serialize + ?Sized>(&mut self, variant: Option<Name>, value: &T) -> Written {
        self.enter(variant)?;
        value.serialize(&mut *self).map(|()| self.levels_left += 1)
    }

    #[inline(always)]
    fn open(
        &mut self,
        variant: Option<Name>,
        family: Family,
        length: Option<usize>,
    ) -> Result<Level<'_>, Stop> {
        self.enter(variant)?;
        let headless = length.is_none().then_some((family, self.bytes.len()));
        length.map_or(Ok(()), |length| self.head(family, length))?;
        Ok(Level { writer: self, items: 0, headless })
    }

    /// Puts the head before items that were written from `start` on, now that they are counted.
    #[cold]
    fn insert_head(&mut self, (family, start): (Family, usize), items: usize) -> Written {
        let end = self.bytes.len();
        self.head(family, items)?;
        let head = self.bytes.len() - end;
        self.bytes[start..].rotate_right(head);
        Ok(())
    }

    /// Turns the pair of a tag and bytes that was written from `start` on into an extension.
    #[cold]
    fn make_extension(&mut self, start: usize) -> Written {
        let pair =
            rmp_serde::from_slice::<(i8, serde_bytes::ByteBuf)>(&self.bytes.split_off(start));
        let (tag, bytes) = pair.map_err(<Stop as ser::Error>::custom)?;
        let extension = rmpv::Value::Ext(tag, bytes.into_vec());
        rmpv::encode::write_value(&mut self.bytes, &extension).map_err(ser::Error::custom)
    }
}

/// The inside of a list, a map or a struct.
struct Level<'a> {
    writer: &'a mut Writer,
    items: usize,
    /// If its length was not known: where its head belongs.
    headless: Option<(Family, usize)>,
}

impl Level<'_> {
    #[inline(always)]
    fn item<T: Serialize + ?Sized>(&mut self, name: Option<Name>, value: &T) -> Written {
        self.items += 1;
        name.map_or(Ok(()), |name| self.writer.name(name))?;
        value.serialize(&mut *self.writer)
    }

    #[inline(always)]
    fn leave(self) -> Written {
        self.writer.levels_left += 1;
        self.headless.map_or(Ok(()), |place| self.writer.insert_head(place, self.items))
    }
}

macro_rules! methods {
    ($writer:ident -> $result:ty; $($method:ident($($name:tt: $type:ty),*) => $body:expr,)*) => {$(
        #[inline]
        fn $method(self, $($name: $type),*) -> $result {
            let $writer = self;
            $body
        }
    )*};
}

impl<'a> ser::Serializer for &'a mut Writer {
    type Ok = ();
    type Error = Stop;
    type SerializeSeq = Level<'a>;
    type SerializeTuple = Level<'a>;
    type SerializeTupleStruct = Level<'a>;
    type SerializeTupleVariant = Level<'a>;
    type SerializeMap = Level<'a>;
    type SerializeStruct = Level<'a>;
    type SerializeStructVariant = Level<'a>;

    methods! { it -> Written;
        serialize_bool(value: bool) => it.put(0xc2 + u8::from(value), 0, 0),
        serialize_i8(value: i8) => it.signed(value.into()),
        serialize_i16(value: i16) => it.signed(value.into()),
        serialize_i32(value: i32) => it.signed(value.into()),
        serialize_i64(value: i64) => it.signed(value),
        serialize_i128(value: i128) => it.text(BYTES, &value.to_be_bytes()),
        serialize_u8(value: u8) => it.unsigned(value.into()),
        serialize_u16(value: u16) => it.unsigned(value.into()),
        serialize_u32(value: u32) => it.unsigned(value.into()),
        serialize_u64(value: u64) => it.unsigned(value),
        serialize_u128(value: u128) => it.text(BYTES, &value.to_be_bytes()),
        serialize_f32(value: f32) => it.put(0xca, value.to_bits().into(), 4),
        serialize_f64(value: f64) => it.put(0xcb, value.to_bits(), 8),
        serialize_char(value: char) => it.serialize_str(value.encode_utf8(&mut [0; 4])),
        serialize_str(value: &str) => it.text(TEXT, value.as_bytes()),
        serialize_bytes(value: &[u8]) => it.text(BYTES, value),
        serialize_none() => it.serialize_unit(),
        serialize_unit() => it.put(0xc0, 0, 0),
        serialize_unit_struct(_: Name) => it.head(LIST, 0),
        serialize_unit_variant(_: Name, _: u32, variant: Name) => it.name(variant),
    }

    methods! { it -> Result<Level<'a>, Stop>;
        serialize_seq(length: Option<usize>) => it.open(None, LIST, length),
        serialize_tuple(length: usize) => it.open(None, LIST, Some(length)),
        serialize_tuple_struct(_: Name, length: usize) => it.open(None, LIST, Some(length)),
        serialize_tuple_variant(_: Name, _: u32, variant: Name, length: usize) => it.open(Some(variant), LIST, Some(length)),
        serialize_map(length: Option<usize>) => it.open(None, MAP, length),
        serialize_struct(_: Name, length: usize) => it.open(None, MAP, Some(length)),
        serialize_struct_variant(_: Name, _: u32, variant: Name, length: usize) => it.open(Some(variant), MAP, Some(length)),
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Written {
        self.wrap(None, value)
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Written {
        if name == BATCH {
            self.names.get_or_insert_default();
        }
        let start = self.bytes.len();
        self.wrap(None, value)?;
        if name == rmp_serde::MSGPACK_EXT_STRUCT_NAME { self.make_extension(start) } else { Ok(()) }
    }

    #[inline]
    fn serialize_newtype_variant<T>(self, _: Name, _: u32, variant: Name, value: &T) -> Written
    where
        T: Serialize + ?Sized,
    {
        self.wrap(Some(variant), value)
    }

    fn is_human_readable(&self) -> bool {
        false
    }
}

macro_rules! levels {
    ($($trait:ident::$method:ident($($name:ident)?) => $key:expr,)*) => {$(
        impl ser::$trait for Level<'_> {
            type Ok = ();
            type Error = Stop;

            #[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($name: Name,)? value: &T) -> Written {
                self.item($key, value)
            }

            #[inline]
            fn end(self) -> Written {
                self.leave()
            }
        }
    )*};
}

levels! {
    SerializeSeq::serialize_element() => None,
    SerializeTuple::serialize_element() => None,
    SerializeTupleStruct::serialize_field() => None,
    SerializeTupleVariant::serialize_field() => None,
    SerializeStruct::serialize_field(name) => Some(name),
    SerializeStructVariant::serialize_field(name) => Some(name),
}

impl ser::SerializeMap for Level<'_> {
    type Ok = ();
    type Error = Stop;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Written {
        self.item(None, key)
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Written {
        value.serialize(&mut *self.writer)
    }

    fn end(self) -> Written {
        self.leave()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::{Serialize, Serializer};
    use serde_bytes::ByteBuf;

    #[track_caller]
    fn assert_alike(value: impl Serialize) {
        let mut ours = vec![7];
        super::write(&mut ours, &value).unwrap();
        assert!(ours[1..] == rmp_serde::to_vec_named(&value).unwrap() && ours[0] == 7);
    }

    /// A list that does not say how long it is.
    struct Unsized(usize);

    impl Serialize for Unsized {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq((0..self.0).filter(|_| true))
        }
    }

    #[derive(Serialize)]
    struct Unit;

    #[derive(Serialize)]
    struct One(Option<()>);

    #[derive(Serialize)]
    struct Two(bool, char);

    #[derive(Serialize)]
    enum Variant {
        Unit,
        One(One),
        Two(Unit, Two),
        Named { ratio: f32, share: f64 },
    }

    #[derive(Serialize)]
    struct Flattened {
        #[serde(skip_serializing_if = "Option::is_none")]
        left_out: Option<u8>,
        #[serde(flatten)]
        rest: BTreeMap<String, usize>,
    }

    #[test]
    fn numbers_on_both_sides_of_every_power_of_two_are_written_as_rmp_serde_does() {
        let near = (0..=64).flat_map(|bits| (-2..=2).map(move |step| (1i128 << bits) + step));
        for number in near.flat_map(|number| [number, -number]) {
            assert_alike((
                number as u8,
                number as u16,
                number as u32,
                number as u64,
                number as u128,
            ));
            assert_alike((number as i8, number as i16, number as i32, number as i64, number));
        }
    }

    #[test]
    fn so_is_every_shape_at_every_edge_of_length() {
        let (one, two) = (Variant::One(One(Some(()))), Variant::Two(Unit, Two(true, 'é')));
        assert_alike([Variant::Unit, one, two, Variant::Named { ratio: -0.5, share: f64::NAN }]);
        assert_alike((One(None), Two(false, 'a'), std::net::Ipv4Addr::LOCALHOST, [0u8; 17]));
        for length in [0, 1, 2, 3, 4, 8, 15, 16, 17, 31, 32, 255, 256, 65_535, 65_536] {
            let rest: BTreeMap<_, _> = (0..length).map(|it| (it.to_string(), it)).collect();
            assert_alike((
                "x".repeat(length),
                ByteBuf::from(vec![1; length]),
                vec![1u8; length],
                &rest,
            ));
            assert_alike((Unsized(length), Flattened { left_out: None, rest }, [Unsized(2)]));
            assert_alike([-1, 5].map(|tag| rmpv::Value::Ext(tag, vec![9; length])));
        }
    }
}
