//! The reader against rmp-serde's.

use std::collections::BTreeMap;

use rmpv::Value;
use serde::Serialize;
use serde_bytes::ByteBuf;

use super::*;

/// Returns whether `bytes` are a `T`. Values are compared as written, as NaN equals nothing.
#[track_caller]
fn assert_alike<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> bool {
    let mut rest = bytes;
    let theirs = rmp_serde::from_read::<_, T>(&mut rest).ok().filter(|_| rest.is_empty());
    let [ours, theirs] = [read::<T>(bytes, false).ok(), theirs]
        .map(|value| value.map(|it| rmp_serde::to_vec_named(&it).unwrap()));
    assert!(ours == theirs, "{}: {bytes:x?}", std::any::type_name::<T>());
    ours.is_some()
}

#[derive(Serialize, Deserialize)]
struct Unit;

#[derive(Serialize, Deserialize)]
struct One(Option<i64>);

#[derive(Serialize, Deserialize)]
enum Kind {
    Unit,
    One(One),
    Two(Unit, (bool, char)),
    Named { ratio: f32, share: f64 },
}

#[derive(Serialize, Deserialize)]
struct Record {
    id: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    name: String,
    kinds: Vec<Kind>,
    wide: (i128, u128),
    rest: BTreeMap<i16, ByteBuf>,
}

#[test]
fn numbers_on_both_sides_of_every_power_of_two_are_read_as_rmp_serde_does() {
    let near = (0..=64).flat_map(|bits| (-2..=2).map(move |step| (1i128 << bits) + step));
    for number in near.flat_map(|number| [number, -number]) {
        // Near the end of the input, a number is read in another way.
        for padding in ["", "padding!"] {
            let signed = rmp_serde::to_vec(&(number as i64, padding)).unwrap();
            let unsigned = rmp_serde::to_vec(&(number as u64, padding)).unwrap();
            assert!(assert_alike::<(i64, String)>(&signed));
            assert!(assert_alike::<(u64, String)>(&unsigned));
            for bytes in [&signed, &unsigned] {
                assert_alike::<(u64, String)>(bytes);
                assert_alike::<(i64, String)>(bytes);
                assert_alike::<(i8, String)>(bytes);
                assert_alike::<(u32, String)>(bytes);
                assert_alike::<(f64, String)>(bytes);
                assert_alike::<(i128, String)>(bytes);
            }
        }
    }
}

#[test]
fn so_is_every_shape_at_every_edge_of_length() {
    for length in [0, 1, 2, 3, 4, 8, 15, 16, 17, 31, 32, 255, 256, 65_535, 65_536] {
        let values = [
            Value::from("x".repeat(length)),
            Value::Binary(vec![1; length]),
            Value::Array(vec![1.into(); length]),
            Value::Map((0..length).map(|it| (it.into(), Value::Nil)).collect()),
            Value::Ext(-1, vec![9; length]),
        ];
        for bytes in values.map(|value| rmp_serde::to_vec(&value).unwrap()) {
            assert!(assert_alike::<Value>(&bytes));
            assert_alike::<String>(&bytes);
            assert_alike::<ByteBuf>(&bytes);
            assert_alike::<Vec<u8>>(&bytes);
            assert_alike::<Unit>(&bytes);
        }
    }
}

#[test]
fn so_is_a_record_with_any_byte_changed_and_a_part_of_one_is_refused() {
    let (two, named) = (Kind::Two(Unit, (true, 'é')), Kind::Named { ratio: -0.5, share: 1e300 });
    let kinds = vec![Kind::Unit, Kind::One(One(Some(-300))), Kind::One(One(None)), two, named];
    let rest = BTreeMap::from([(-200, ByteBuf::from([1, 2]))]);
    let mut record = Record { id: 1 << 40, name: String::new(), kinds, wide: (-7, 7), rest };
    for name in ["", "ada"] {
        record.name = name.to_owned();
        let whole = rmp_serde::to_vec_named(&record).unwrap();
        assert!(assert_alike::<Record>(&whole));
        for at in 0..whole.len() {
            assert!(!assert_alike::<Record>(&whole[..at]));
            let mut changed = whole.clone();
            for byte in 0..=255 {
                changed[at] = byte;
                assert_alike::<Record>(&changed);
            }
        }
    }
}

#[test]
fn so_is_a_struct_that_reads_the_names_of_its_fields_as_a_type_of_its_own() {
    #[derive(Serialize, Deserialize)]
    struct Label(Option<String>);

    #[derive(Serialize)]
    struct Point(Option<(Label, u8)>);

    impl<'de> Visitor<'de> for Point {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a point")
        }

        fn visit_map<A: de::MapAccess<'de>>(self, mut fields: A) -> Result<Self, A::Error> {
            fields.next_entry().map(Self)
        }
    }

    impl<'de> Deserialize<'de> for Point {
        fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
            from.deserialize_struct("Point", &["x"], Self(None))
        }
    }

    assert!(assert_alike::<Point>(b"\x81\xa1x\x01"));
}

#[test]
fn a_type_that_nests_without_reading_a_byte_is_refused() {
    #[derive(Debug, Deserialize)]
    struct Chain(#[expect(dead_code, reason = "it is never made")] Option<Box<Chain>>);

    assert!(read::<Chain>(&[1], false).unwrap_err().to_string().contains("nested"));
}
