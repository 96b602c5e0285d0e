//! Names once a batch.
//!
//! Within a batch, the name of a field or a variant is a byte that MessagePack never uses, and a
//! number. The first time, which is when the number is the next free one, its text follows.

use serde::{Serialize, Serializer};

/// The name of the wrapper by which the writer knows a batch.
pub(super) const BATCH: &str = "$batch";
/// A longer name is always spelled out, so that two bytes never stand for much.
pub(super) const LONGEST_BYTES: usize = 31;
const MOST: usize = 256;

/// Records or rows that are written together.
pub(crate) struct Batch<'a, T>(pub(crate) &'a [T]);

impl<T: Serialize> Serialize for Batch<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serialize_batch(self.0, serializer)
    }
}

/// For `serialize_with`.
pub(crate) fn serialize_batch<T: Serialize, S: Serializer>(
    items: &[T],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    // One item alone repeats little.
    serializer.serialize_newtype_struct(if items.len() > 1 { BATCH } else { "Item" }, items)
}

/// How a name is to be written.
pub(super) enum Spelling {
    Known(u8),
    New(u8),
    Plain,
}

/// The names that a writer has numbered.
#[derive(Default)]
pub(super) struct Names {
    /// Each with the number of the name that last came after it, which is likely to do so again.
    all: Vec<(&'static str, u8)>,
    last: usize,
}

impl Names {
    #[inline]
    pub(super) fn spell(&mut self, name: &'static str) -> Spelling {
        match self.all.get(self.last) {
            Some(&(_, next)) if std::ptr::eq(self.all[usize::from(next)].0, name) => {
                self.last = next.into();
                Spelling::Known(next)
            }
            _ => self.search(name),
        }
    }

    fn search(&mut self, name: &'static str) -> Spelling {
        if !(2..=LONGEST_BYTES).contains(&name.len()) {
            return Spelling::Plain;
        }
        let known = self.all.iter().position(|(known, _)| *known == name);
        let number = known.unwrap_or(self.all.len());
        if number == MOST {
            return Spelling::Plain;
        }
        self.all.extend(known.is_none().then_some((name, 0)));
        self.all[std::mem::replace(&mut self.last, number)].1 = number as u8;
        if known.is_some() { Spelling::Known(number as u8) } else { Spelling::New(number as u8) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rmpv::Value;
    use serde::Deserialize;
    use serde::ser::SerializeStruct;

    use super::super::{decode, encode};
    use super::*;

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    enum Payment {
        Refused,
        Card { last: u16, x: u8 },
        Cash(Box<Order>),
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged {
        Gift { last: String },
    }

    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        id: u32,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        note: Option<Tagged>,
        payment: Payment,
        a_name_that_has_more_than_31_bytes: BTreeMap<String, u8>,
    }

    fn order(random: &mut fastrand::Rng) -> Order {
        Order {
            id: random.u32(..),
            note: random.bool().then(|| Tagged::Gift { last: "last".into() }),
            payment: match random.u8(..3) {
                0 => Payment::Refused,
                1 => Payment::Card { last: random.u16(..), x: 0xc1 },
                _ => Payment::Cash(Box::new(order(random))),
            },
            a_name_that_has_more_than_31_bytes: [("id".into(), 1)].into(),
        }
    }

    /// Returns its bytes.
    fn assert_reads_as_plain<T: Serialize>(items: &[T]) -> Vec<u8> {
        let (bytes, plain) =
            (encode(&Batch(items)).unwrap(), rmp_serde::to_vec_named(items).unwrap());
        assert_eq!(
            decode::<Value>(&bytes).unwrap(),
            rmp_serde::from_slice::<Value>(&plain).unwrap()
        );
        bytes
    }

    #[test]
    fn a_batch_spells_each_name_once_and_reads_as_it_would_without_that() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in 0..40 {
            let orders = Vec::from_iter((0..count).map(|_| order(&mut random)));
            let bytes = assert_reads_as_plain(&orders);
            assert_eq!(decode::<Vec<Order>>(&bytes).unwrap(), orders);
            assert!(count < 2 || bytes.windows(7).filter(|it| it == b"payment").count() == 1);
        }
    }

    #[test]
    fn names_beyond_the_last_number_are_spelled_out() {
        struct Wide(Vec<&'static str>);
        impl Serialize for Wide {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let mut fields = serializer.serialize_struct("Wide", self.0.len())?;
                self.0.iter().try_for_each(|name| fields.serialize_field(name, name))?;
                fields.end()
            }
        }
        let wide = || Wide((0..300).map(|n| &*format!("f{n}").leak()).collect());
        assert_reads_as_plain(&[wide(), wide()]);
    }

    #[test]
    fn the_sample_is_read_and_written_alike() {
        const SAMPLE: &[u8] = b"\x93\x81\xc1\x00\xa4Card\x82\xc1\x01\xa4last\x07\xa1x\x08\
            \xc1\x02\xa7Refused\x81\xc1\x00\x82\xc1\x01\x09\xa1x\x0a";
        let all =
            [Payment::Card { last: 7, x: 8 }, Payment::Refused, Payment::Card { last: 9, x: 10 }];
        assert_eq!(decode::<Vec<Payment>>(SAMPLE).unwrap(), all);
        assert_eq!(encode(&Batch(&all)).unwrap(), SAMPLE);
    }

    #[test]
    fn a_number_that_stands_for_no_short_text_is_refused() {
        let long = [&b"\xc1\x00\xd9\x20"[..], &[b'x'; 32]].concat();
        for bytes in [
            &b"\xc1"[..],
            b"\xc1\x00",
            b"\xc1\x01\xa1x",
            b"\xc1\x00\x01",
            b"\xc1\x00\xa1\xff",
            &long,
        ] {
            assert!(decode::<Value>(bytes).is_err(), "{bytes:x?}");
        }
        assert!(decode::<Value>(&b"\xc1\x00".repeat(1 << 20)).is_err());
    }
}
