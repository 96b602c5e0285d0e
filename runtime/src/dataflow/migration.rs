//! Reading what an operator stored under older types. It works on values without their types.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use rmpv::Value;

use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::Result;
use crate::dataflow::flow::Chunk;
use crate::dataflow::state::{Rows, merged};

/// Turns a value of an older type into one of the present type.
pub(crate) type Convert = Arc<dyn Fn(&mut Value) -> Result<()> + Send + Sync>;

pub(crate) fn convert<Old: Data, New: Data>(
    function: impl Fn(Old) -> New + Send + Sync + 'static,
) -> Convert {
    Arc::new(move |value| {
        let new = function(codec::decode_data(&codec::encode(value)?)?);
        codec::decode(&codec::encode(&new)?).map(|new| *value = new)
    })
}

/// The part of a tuple at this place.
pub(crate) fn place(value: &mut Value, index: usize) -> Option<&mut Value> {
    if let Value::Array(parts) = value { parts.get_mut(index) } else { None }
}

/// The field of a struct, or the content of a variant.
pub(crate) fn field<'a>(value: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    let Value::Map(fields) = value else { return None };
    fields.iter_mut().find(|(its, _)| its.as_str() == Some(name)).map(|(_, value)| value)
}

/// For the digest of each new key, that of the old one.
pub(crate) type MigratedKeys = HashMap<u64, u64>;

/// From one older version of an operator's state.
#[derive(Clone, Default)]
pub(crate) struct Migration {
    /// For the values of each table.
    pub(crate) values: BTreeMap<&'static str, Convert>,
    pub(crate) keys: Option<Convert>,
    pub(crate) records: Option<Convert>,
    /// The maps and lists that it names, which the operator must have.
    pub(crate) named: Vec<&'static str>,
    pub(crate) is_for_windows: bool,
}

impl Migration {
    /// All that reads state of `version`. A part that it leaves alone is as a later one found it.
    pub(crate) fn since(all: &BTreeMap<u32, Self>, version: u32) -> Option<Self> {
        all.contains_key(&version).then(|| {
            all.range(version..).rfold(Self::default(), |later, (_, earlier)| Self {
                values: later.values.into_iter().chain(earlier.values.clone()).collect(),
                keys: earlier.keys.clone().or(later.keys),
                records: earlier.records.clone().or(later.records),
                named: [later.named, earlier.named.clone()].concat(),
                is_for_windows: later.is_for_windows || earlier.is_for_windows,
            })
        })
    }

    /// The present version of an operator's state, and that of its keys and records.
    pub(crate) fn versions(all: Option<&BTreeMap<u32, Self>>) -> (u32, u32) {
        let after = |counts: fn(&Self) -> bool| {
            let last = all.into_iter().flatten().rfind(|(_, it)| counts(it));
            last.map_or(0, |(version, _)| version.saturating_add(1))
        };
        (after(|_| true), after(Self::changes_input))
    }

    /// `is_by_key` says that each row of the table belongs to a key of the operator.
    pub(crate) fn apply_to_rows(
        &self,
        rows: &mut Rows,
        is_by_key: bool,
        seen: &mut MigratedKeys,
    ) -> Result<()> {
        let table = rows.table.clone();
        let (values, keys) = (self.values.get(&*table), self.keys.as_ref().filter(|_| is_by_key));
        let is_input = table == "#waiting" && self.changes_input();
        if values.is_none() && keys.is_none() && !is_input {
            return Ok(());
        }
        rows.rewrite(|key, value| {
            let owner = match &*table {
                "#state" | "#expiries" => Some(key),
                "#event-timers" | "#processing-timers" => place(key, 2),
                _ => place(key, 0),
            };
            if let Some((convert, owner)) = keys.zip(owner) {
                let old = codec::digest(owner);
                convert(owner)?;
                if *seen.entry(codec::digest(owner)).or_insert(old) != old {
                    return Err(merged(owner));
                }
            }
            match (value, values) {
                (Some(value), _) if is_input => {
                    place(value, 0).map_or(Ok(()), |it| self.apply_to_pair(it))
                }
                (Some(value), Some(convert)) => convert(value),
                _ => Ok(()),
            }
        })
    }

    fn changes_input(&self) -> bool {
        self.keys.is_some() || self.records.is_some()
    }

    /// `has_keys` says that each record travels with its key.
    pub(crate) fn apply_to_input(&self, chunk: Chunk, has_keys: bool) -> Result<Chunk> {
        if !self.changes_input() {
            return Ok(chunk);
        }
        chunk.rewrite(|record| match has_keys {
            true => self.apply_to_pair(record),
            false => self.records.iter().try_for_each(|convert| convert(record)),
        })
    }

    fn apply_to_pair(&self, input: &mut Value) -> Result<()> {
        // Beside records, an operator with broadcast state gets changes to that.
        let pair = if input.is_map() { field(input, "Record") } else { Some(input) };
        let Some(Value::Array(pair)) = pair else { return Ok(()) };
        let converts = [&self.keys, &self.records].into_iter().zip(pair);
        converts.filter_map(|(convert, part)| Some(convert.as_ref()?(part))).collect()
    }
}
