//! Elements as channels hold them.

use serde::{Deserialize, Serialize};
use standfast_replication::{Run, Weigh};

use super::columns::{Columns, Stretch};
use super::{Element, Mark};
use crate::base::codec::{self, Leeway, Packet};
use crate::base::data::Data;
use crate::base::error::Result;

/// A stretch of a shared batch of elements.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    batch: Packet,
    from: u64,
    to: u64,
    /// The weight of the whole batch, all of which this keeps alive.
    bytes: usize,
    /// How many records the whole batch has, if it was made here.
    #[serde(skip)]
    records: u64,
    /// For the simulator, which does not know the records' type.
    #[serde(skip)]
    audit: Option<Audit>,
}

type Audit = fn(&Chunk) -> Result<Vec<u64>>;

impl Chunk {
    pub(crate) fn new<T: Data>(mut columns: Columns<T>) -> Self {
        let audit: Audit = |chunk| {
            let elements = chunk.stretch::<T>()?.elements();
            elements.map(|element| codec::check_survives(&element.cloned())).collect()
        };
        columns.shrink();
        Self {
            from: 0,
            to: columns.len() as u64,
            bytes: size_of_val(&columns) + columns.bytes(),
            records: columns.records().len() as u64,
            batch: Packet::new(columns),
            audit: Some(audit),
        }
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
        self.batch.check_round_trip()
    }

    pub(crate) fn check_fit<T: Data>(&self, leeway: Leeway<'_>) -> Result<()> {
        self.batch.check_fit::<Columns<T>>(leeway)
    }

    pub(crate) fn stretch<T: Data>(&self) -> Result<Stretch<'_, T>> {
        let batch = self.batch.get::<Columns<T>>();
        let batch = batch.map_err(|error| error.within("a stored record does not fit its type"))?;
        match batch.stretch(self.from as usize, self.to as usize) {
            Some(stretch) => Ok(stretch),
            None => crate::base::error::fail!(Corrupt, "a batch is shorter than its header says"),
        }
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
        Self { from: self.from + from, to: self.from + to, ..self.clone() }
    }
}
