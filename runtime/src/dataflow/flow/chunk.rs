//! Elements as channels hold them.

use std::ops::Range;

use serde::ser::{Error, SerializeStruct};
use serde::{Deserialize, Serialize, Serializer};
use standfast_replication::{Run, Weigh};

use super::columns::{Columns, Stretch};
use super::{Element, Mark};
use crate::base::codec::{self, AllowedLoss, CompareItems, Packet};
use crate::base::data::Data;
use crate::base::error::{Result, fail};

/// A stretch of a shared batch of elements.
#[derive(Clone, Debug, Deserialize)]
pub struct Chunk {
    batch: Packet,
    from: u64,
    to: u64,
    /// The weight of the whole batch, all of which this keeps alive.
    bytes: usize,
    /// How many records the whole batch has, if it was made here.
    #[serde(skip)]
    records: u64,
    /// Whether it was cut from a longer one here.
    #[serde(skip)]
    is_part: bool,
    /// If it was made here, of a type that needs a check.
    #[serde(skip)]
    compare: Option<CompareItems>,
    /// For the simulator, which does not know the records' type.
    #[serde(skip)]
    audit: Option<Audit>,
}

type Audit = fn(&Chunk) -> Result<Vec<u64>>;

impl Chunk {
    pub(crate) fn new<T: Data>(mut columns: Columns<T>) -> Self {
        let audit: Audit = |chunk| {
            chunk.check_round_trip()?;
            let digest = |element: Element<&T>| match element {
                Element::Record(record, time) => codec::digest(record) ^ codec::digest(&time),
                Element::Mark(mark) => codec::digest(&mark),
            };
            Ok(chunk.stretch::<T>()?.elements().map(digest).collect())
        };
        columns.shrink();
        let (to, records) = (columns.len() as u64, columns.records().len() as u64);
        let (bytes, batch) = (size_of_val(&columns) + columns.bytes(), Packet::new(columns));
        batch.encode_part().get_or_init(|| encode_part::<T>);
        let compare: CompareItems = |batch, mut items| {
            batch.get::<Columns<T>>().is_ok_and(|batch| items.gives(batch.records()))
        };
        let compare = (!codec::is_plain::<T>()).then_some(compare);
        Self { batch, from: 0, to, bytes, records, is_part: false, compare, audit: Some(audit) }
    }

    pub(crate) fn of<T: Data>(elements: impl IntoIterator<Item = Element<T>>) -> Self {
        Self::new(elements.into_iter().collect())
    }

    /// A digest of each element, or an error if one would not survive being stored. It is empty
    /// for a chunk that has been stored already.
    pub fn audit(&self) -> Result<Vec<u64>> {
        self.audit.map_or(Ok(Vec::new()), |audit| audit(self))
    }

    pub(crate) fn records_made(&self) -> u64 {
        self.records
    }

    pub(crate) fn check_round_trip(&self) -> Result<()> {
        self.compare.map_or(Ok(()), |compare| self.batch.check_round_trip(compare))
    }

    pub(crate) fn check_fit<T: Data>(&self, allowed_loss: AllowedLoss<'_>) -> Result<()> {
        self.batch.check_fit::<Columns<T>>(allowed_loss)
    }

    pub(crate) fn stretch<T: Data>(&self) -> Result<Stretch<'_, T>> {
        let stretch = stretch(&self.batch, self.from as usize..self.to as usize)?;
        self.batch.encode_part().get_or_init(|| encode_part::<T>);
        Ok(stretch)
    }

    /// Its batch, if that is written whole with it.
    #[cfg(feature = "cluster")]
    pub(crate) fn whole_batch(&self) -> Option<&Packet> {
        (!self.is_part).then_some(&self.batch)
    }

    /// Gives it another copy of its batch, or a stand-in.
    #[cfg(feature = "cluster")]
    pub(crate) fn set_batch(&mut self, batch: Packet) {
        self.batch = batch;
    }

    /// A copy with only the records that `keep` keeps, and with marks as `mark` rewrites them.
    pub(crate) fn sift<T: Data>(
        &self,
        mut keep: impl FnMut(&T) -> bool,
        mark: &mut dyn FnMut(Mark) -> Vec<Mark>,
    ) -> Result<Self> {
        let mut kept = Vec::new();
        for element in self.stretch::<T>()?.elements() {
            match element {
                Element::Record(record, _) if keep(record) => kept.push(element.cloned()),
                Element::Record(..) => {}
                Element::Mark(old) => kept.extend(mark(old).into_iter().map(Element::Mark)),
            }
        }
        Ok(Self::of(kept))
    }

    /// A copy in which `change` has had each record, as a value without its type.
    pub(crate) fn rewrite(
        &self,
        change: impl FnMut(&mut rmpv::Value) -> Result<()>,
    ) -> Result<Self> {
        let mut columns: Columns<rmpv::Value> = codec::decode(self.batch.bytes()?)?;
        columns.records_mut().try_for_each(change)?;
        Ok(Self { batch: Packet::encoded(codec::encode(&columns)?), audit: None, ..self.clone() })
    }

    /// The first record, in a form for people.
    pub(crate) fn describe<T: Data>(&self) -> String {
        let first = self.stretch::<T>().ok().and_then(|stretch| stretch.front().0.first());
        first.map(codec::preview).unwrap_or_default()
    }
}

fn stretch<T: Data>(batch: &Packet, part: Range<usize>) -> Result<Stretch<'_, T>> {
    let batch = batch.get::<Columns<T>>();
    let batch = batch.map_err(|error| error.within("a stored record does not fit its type"))?;
    match batch.stretch(part.start, part.end) {
        Some(stretch) => Ok(stretch),
        None => fail!(Corrupt, "a batch is shorter than its header says"),
    }
}

fn encode_part<T: Data>(batch: &Packet, part: Range<usize>) -> Result<Vec<u8>> {
    codec::encode(&stretch::<T>(batch, part)?)
}

/// A part is written as a batch of its own, so that a batch that leaves in many parts leaves once.
impl Serialize for Chunk {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (batch, from, to) = match self.batch.encode_part().get().filter(|_| self.is_part) {
            Some(encode) => {
                let part = encode(&self.batch, self.from as usize..self.to as usize);
                (&Packet::encoded(part.map_err(S::Error::custom)?), 0, self.count())
            }
            None => (&self.batch, self.from, self.to),
        };
        let mut fields = serializer.serialize_struct("Chunk", 4)?;
        fields.serialize_field("batch", batch)?;
        fields.serialize_field("from", &from)?;
        fields.serialize_field("to", &to)?;
        fields.serialize_field("bytes", &self.bytes)?;
        fields.end()
    }
}

impl Weigh for Chunk {
    fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Run for Chunk {
    fn count(&self) -> u64 {
        self.to.saturating_sub(self.from)
    }

    fn slice(&self, from: u64, to: u64) -> Self {
        let is_part = self.is_part || to - from < self.count();
        Self { from: self.from + from, to: self.from + to, is_part, ..self.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::time::Timestamp;

    fn sent(chunk: &Chunk) -> (Chunk, usize) {
        let bytes = codec::encode(chunk).unwrap();
        (codec::decode(&bytes).unwrap(), bytes.len())
    }

    #[test]
    fn a_part_takes_only_its_own_bytes_wherever_its_type_is_known() {
        let made = Chunk::of((1000..2000u32).map(|it| Element::Record(it, Timestamp::MIN)));
        let (received, whole_bytes) = sent(&made);
        for (chunk, is_known) in [(&made, true), (&received, false), (&received, true)] {
            let (part, bytes) = sent(&chunk.slice(100, 200).slice(10, 13));
            assert_eq!(part.stretch::<u32>().unwrap().records, [1110, 1111, 1112]);
            assert_eq!(bytes < whole_bytes / 20, is_known);
            assert_eq!(chunk.stretch::<u32>().unwrap().records.len(), 1000);
        }
    }
}
