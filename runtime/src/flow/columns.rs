//! The stored and wire form of a batch: its records, their times, and its marks, each together.
//! That spares every record a tag, and records without event time their time.

use serde::de::{DeserializeOwned, Error};
use serde::ser::{SerializeSeq, SerializeStruct};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Element, Mark};
use crate::time::Timestamp;

pub(super) struct Elements<T>(pub(super) Vec<Element<T>>);

#[derive(Deserialize)]
struct Columns<T> {
    records: Vec<T>,
    /// Each as the step from the one before. It is empty if no record has a time.
    times: Vec<i64>,
    /// Each with the number of records before it.
    marks: Vec<(usize, Mark)>,
}

/// So many records of a batch, without a copy.
struct Records<'a, T>(&'a [Element<T>], usize);

impl<T: Serialize> Serialize for Records<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut records = serializer.serialize_seq(Some(self.1))?;
        for element in self.0 {
            if let Element::Record(record, _) = element {
                records.serialize_element(record)?;
            }
        }
        records.end()
    }
}

impl<T: Serialize> Serialize for Elements<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (mut marks, mut timed) = (Vec::new(), false);
        for (index, element) in self.0.iter().enumerate() {
            match element {
                Element::Record(_, time) => timed |= *time != Timestamp::MIN,
                Element::Mark(mark) => marks.push((index - marks.len(), *mark)),
            }
        }
        let mut last = 0i64;
        let mut step = |element: &Element<T>| match element {
            Element::Record(_, time) => {
                Some(time.as_millis().wrapping_sub(std::mem::replace(&mut last, time.as_millis())))
            }
            Element::Mark(_) => None,
        };
        let times: Vec<_> =
            if timed { self.0.iter().filter_map(&mut step).collect() } else { Vec::new() };
        let mut columns = serializer.serialize_struct("Columns", 3)?;
        columns.serialize_field("records", &Records(&self.0, self.0.len() - marks.len()))?;
        columns.serialize_field("times", &times)?;
        columns.serialize_field("marks", &marks)?;
        columns.end()
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Elements<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Columns::<T> { records, times, marks } = Columns::deserialize(deserializer)?;
        let is_ordered =
            marks.is_sorted_by_key(|mark| mark.0) && marks.iter().all(|it| it.0 <= records.len());
        if !is_ordered || !(times.is_empty() || times.len() == records.len()) {
            return Err(D::Error::custom("the columns of a batch do not go together"));
        }
        let mut elements = Vec::with_capacity(records.len() + marks.len());
        let (mut steps, mut last) = (times.into_iter(), 0i64);
        let mut records = records.into_iter().map(|record| {
            last = steps.next().map_or(i64::MIN, |step| last.wrapping_add(step));
            Element::Record(record, Timestamp::from_millis(last))
        });
        let mut taken = 0;
        for (before, mark) in marks {
            elements.extend(records.by_ref().take(before - std::mem::replace(&mut taken, before)));
            elements.push(Element::Mark(mark));
        }
        elements.extend(records);
        Ok(Self(elements))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec::{decode, digest, encode};

    #[test]
    fn any_mix_of_records_times_and_marks_comes_back_as_it_was() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let times = &[i64::MIN, i64::MAX, 0, -1, 1_700_000_000_000][..random.usize(1..=5)];
            let count = random.usize(..12);
            let element = |_| {
                let time = Timestamp::from_millis(times[random.usize(..times.len())]);
                if random.u8(..3) == 0 {
                    Element::Mark(Mark::Watermark(time))
                } else {
                    Element::Record(random.u8(..), time)
                }
            };
            let elements = Elements((0..count).map(element).collect());
            let restored: Elements<u8> = decode(&encode(&elements).unwrap()).unwrap();
            assert_eq!(digest(&restored.0), digest(&elements.0), "seed {seed}");
        }
    }
}
