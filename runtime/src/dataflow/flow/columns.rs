//! A batch, in memory and stored: its records, their times, and its marks, each together.
//! That spares every record a tag, and records without event time their time.

use prefetch_index::prefetch_index;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Element, Mark};
use crate::base::codec;
use crate::base::recycling::{Recycler, Returnable};
use crate::base::time::Timestamp;

pub(crate) struct Columns<T> {
    records: Returnable<T>,
    /// Records past its end have no time.
    times: Vec<Timestamp>,
    /// Each with the number of elements before it.
    marks: Vec<(usize, Mark)>,
    /// The weight of the elements.
    bytes: usize,
}

/// How long a batch was.
#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    records: usize,
    marks: usize,
    bytes: usize,
}

impl<T> Default for Columns<T> {
    fn default() -> Self {
        Self { records: Vec::new().into(), times: Vec::new(), marks: Vec::new(), bytes: 0 }
    }
}

impl<T: Serialize> Columns<T> {
    /// Adds a record, and returns its weight.
    #[inline(always)]
    pub(crate) fn push(&mut self, record: T, time: Timestamp) -> usize {
        self.push_weighed(codec::heap_bytes(&record), record, time)
    }

    #[inline(always)]
    pub(super) fn push_weighed(&mut self, heap_bytes: usize, record: T, time: Timestamp) -> usize {
        // Even a record of no size costs time, so it has to fill a batch.
        let mut bytes = size_of::<T>().max(8) + heap_bytes;
        if time != Timestamp::MIN {
            bytes += self.push_time(time);
        }
        // Another core has most likely read this memory last.
        prefetch_index(&self.records[..], self.records.len() + 1024 / size_of::<T>().max(8));
        // Made where it is to lie: `push` would copy it through the stack.
        self.records.extend(std::iter::once_with(|| record));
        self.bytes += bytes;
        bytes
    }

    #[inline(never)]
    fn push_time(&mut self, time: Timestamp) -> usize {
        let before = self.times.len();
        self.times.resize(self.records.len(), Timestamp::MIN);
        self.times.push(time);
        size_of_val(&self.times[before..])
    }

    /// Adds a mark, and returns its weight.
    pub(super) fn push_mark(&mut self, mark: Mark) -> usize {
        self.marks.push((self.len(), mark));
        self.bytes += size_of::<(usize, Mark)>();
        size_of::<(usize, Mark)>()
    }
}

impl<T> Columns<T> {
    /// An empty batch with room for `records`.
    pub(crate) fn with_capacity(records: usize) -> Self {
        Self { records: Vec::with_capacity(records).into(), ..Self::default() }
    }

    /// Has its records go back to `maker`.
    pub(crate) fn made_by(mut self, maker: &Recycler<T>) -> Self {
        maker.claim(&mut self.records, self.bytes);
        self
    }

    pub(super) fn records_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.records.iter_mut()
    }

    #[inline]
    pub(crate) fn records(&self) -> &[T] {
        &self.records
    }

    /// How many elements there are.
    pub(crate) fn len(&self) -> usize {
        self.records.len() + self.marks.len()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn extent(&self) -> Extent {
        Extent { records: self.records.len(), marks: self.marks.len(), bytes: self.bytes }
    }

    pub(super) fn truncate(&mut self, to: Extent) {
        self.records.truncate(to.records);
        self.times.truncate(to.records);
        self.marks.truncate(to.marks);
        self.bytes = to.bytes;
    }

    /// A short batch must not pin a long one's memory.
    pub(super) fn shrink(&mut self) {
        if self.records.capacity() > 2 * self.records.len() {
            self.records.shrink_to_fit();
        }
    }

    /// The elements `from..to`, if there are so many.
    pub(crate) fn stretch(&self, from: usize, to: usize) -> Option<Stretch<'_, T>> {
        let [first, last] = [from, to].map(|at| self.marks.partition_point(|mark| mark.0 < at));
        Some(Stretch {
            from,
            records: self.records.get(from - first..to - last)?,
            times: self.times.get(from - first..).unwrap_or_default(),
            marks: self.marks.get(first..last)?,
        })
    }

    pub(super) fn whole(&self) -> Stretch<'_, T> {
        Stretch { from: 0, records: &self.records, times: &self.times, marks: &self.marks }
    }
}

impl<T: Serialize> FromIterator<Element<T>> for Columns<T> {
    fn from_iter<I: IntoIterator<Item = Element<T>>>(elements: I) -> Self {
        let mut columns = Self::default();
        for element in elements {
            match element {
                Element::Record(record, time) => columns.push(record, time),
                Element::Mark(mark) => columns.push_mark(mark),
            };
        }
        columns
    }
}

/// Consecutive elements of a batch.
pub(crate) struct Stretch<'a, T> {
    from: usize,
    pub(crate) records: &'a [T],
    times: &'a [Timestamp],
    marks: &'a [(usize, Mark)],
}

impl<'a, T> Stretch<'a, T> {
    /// The time of `records[index]`.
    #[inline]
    pub(crate) fn time(&self, index: usize) -> Timestamp {
        self.times.get(index).copied().unwrap_or(Timestamp::MIN)
    }

    /// The records before the first mark, and that mark.
    pub(crate) fn front(&self) -> (&'a [T], Option<Mark>) {
        match self.marks.first() {
            Some(&(at, mark)) => (&self.records[..at - self.from], Some(mark)),
            None => (self.records, None),
        }
    }

    pub(crate) fn has_end(&self) -> bool {
        matches!(self.marks.last(), Some((_, Mark::End)))
    }

    #[inline]
    pub(crate) fn elements(self) -> impl Iterator<Item = Element<&'a T>> {
        let mut marks = 0;
        (0..self.records.len() + self.marks.len()).map(move |index| match self.marks.get(marks) {
            Some(&(at, mark)) if at == self.from + index => {
                marks += 1;
                Element::Mark(mark)
            }
            _ => Element::Record(&self.records[index - marks], self.time(index - marks)),
        })
    }
}

#[derive(Serialize, Deserialize)]
struct Encoded<R> {
    records: R,
    /// Each as the step from the one before. It is empty if no record has a time.
    times: Vec<i64>,
    /// Each with the number of records before it.
    marks: Vec<(usize, Mark)>,
}

impl<T: Serialize> Serialize for Columns<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.whole().serialize(serializer)
    }
}

/// It is read back as a batch of its own.
impl<T: Serialize> Serialize for Stretch<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (timed, mut last) = (if self.times.is_empty() { 0 } else { self.records.len() }, 0);
        let step = |time: i64| time.wrapping_sub(std::mem::replace(&mut last, time));
        let times = (0..timed).map(|index| self.time(index).as_millis()).map(step);
        let marks =
            self.marks.iter().zip(self.from..).map(|(&(at, mark), other)| (at - other, mark));
        Encoded {
            records: codec::Batch(self.records),
            times: times.collect(),
            marks: marks.collect(),
        }
        .serialize(serializer)
    }
}

/// The weight is not restored: the chunk that holds a batch keeps that.
impl<'de, T: DeserializeOwned> Deserialize<'de> for Columns<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Encoded::<Vec<T>> { records, times, marks } = Encoded::deserialize(deserializer)?;
        let is_ordered =
            marks.is_sorted_by_key(|mark| mark.0) && marks.iter().all(|it| it.0 <= records.len());
        if !is_ordered || !(times.is_empty() || times.len() == records.len()) {
            return Err(D::Error::custom("the columns of a batch do not go together"));
        }
        let times = times.into_iter().scan(0i64, |last, step| {
            *last = last.wrapping_add(step);
            Some(Timestamp::from_millis(*last))
        });
        let marks = marks.into_iter().enumerate().map(|(marks, (at, mark))| (at + marks, mark));
        Ok(Self {
            records: records.into(),
            times: times.collect(),
            marks: marks.collect(),
            bytes: 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::{decode, digest, encode};

    #[test]
    fn any_stretch_of_records_times_and_marks_comes_back_as_it_was() {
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
            let elements: Vec<_> = (0..count).map(element).collect();
            let columns: Columns<u8> = elements.iter().cloned().collect();
            let restored: Columns<u8> = decode(&encode(&columns).unwrap()).unwrap();
            let from = random.usize(..=count);
            let to = random.usize(from..=count);
            for columns in [columns, restored] {
                let stretch = columns.stretch(from, to).unwrap();
                let alone: Columns<u8> = decode(&encode(&stretch).unwrap()).unwrap();
                let alone: Vec<_> = alone.whole().elements().collect();
                assert_eq!(digest(&alone), digest(&elements[from..to]), "seed {seed}");
                let leading = elements[from..to].iter().map_while(Element::record);
                assert!(leading.eq(stretch.front().0), "seed {seed}");
                let stretch: Vec<_> = stretch.elements().collect();
                assert_eq!(digest(&stretch), digest(&elements[from..to]), "seed {seed}");
                assert!(columns.stretch(from, count + 1).is_none());
            }
        }
    }

    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<Columns<u8>>("batch-1");
    }
}
