//! Whether today's types read all that an earlier program stored.
//!
//! What was decoded is encoded again, and compared with what was stored. A field that is no longer
//! written may still be read, under an alias. It is unread if it can be spoiled to no effect.

use std::collections::{BTreeMap, HashMap};

use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::walk::digest_in_any_order;
use crate::base::error::{Result, excerpt, fail};

/// Each suspect costs a decoding. No struct has more, and a map's keys are no fields.
const MOST_SUSPECTS: usize = 256;

/// What an operator may lose of stored values.
#[derive(Clone, Copy)]
pub(crate) struct Leeway<'a> {
    pub(crate) operator: &'a str,
    /// The setting `checkpoint.drop_state`.
    pub(crate) dropped: &'a [String],
    /// Stored format 1 let a program drop a field without saying so.
    pub(crate) is_lenient: bool,
}

/// A stored field that is not written again.
struct Suspect {
    path: Vec<usize>,
    /// Whether a field beside it is new, so that it may have been renamed.
    has_heir: bool,
}

#[derive(Default)]
struct Comparison<'a> {
    path: Vec<usize>,
    /// By the names of the fields that lead to each.
    suspects: BTreeMap<Vec<&'a str>, Suspect>,
    names: Vec<&'a str>,
    rounded: Option<&'a Value>,
}

/// Fails if `value`, which was decoded from `bytes`, lacks some of them.
pub(super) fn check<T: Serialize + DeserializeOwned>(
    value: &T,
    bytes: &[u8],
    leeway: Leeway<'_>,
) -> Result<()> {
    let again = super::encode(value)?;
    if again == bytes {
        return Ok(());
    }
    let (stored, again): (Value, Value) = (super::decode(bytes)?, super::decode(&again)?);
    let mut comparison = Comparison::default();
    comparison.compare(&stored, &again);
    if let Some(number) = comparison.rounded {
        fail!(
            Incompatible,
            "its new type would round the stored number {number}; declare a migration"
        );
    }
    for (names, Suspect { path, has_heir }) in comparison.suspects {
        let field = excerpt(names.last().copied().unwrap_or_default(), 100);
        let setting = format!("{}.{field}", leeway.operator);
        if leeway.dropped.contains(&setting) || is_read(value, stored.clone(), &path)? {
            continue;
        }
        if leeway.is_lenient && !has_heir {
            tracing::warn!(operator = leeway.operator, "the stored field `{field}` is dropped");
            continue;
        }
        fail!(
            Incompatible,
            "the program does not read the stored field `{field}`; if it was renamed, add \
             `#[serde(alias = \"{field}\")]`; to drop it, name `{setting}` in `checkpoint.drop_state`"
        );
    }
    Ok(())
}

fn is_read<T: Serialize + DeserializeOwned>(
    value: &T,
    mut stored: Value,
    path: &[usize],
) -> Result<bool> {
    let field = path.iter().fold(&mut stored, |value, &index| match value {
        Value::Array(items) => &mut items[index],
        Value::Map(fields) => &mut fields[index].1,
        leaf => leaf,
    });
    *field = Value::Map(vec![(Value::Nil, Value::Nil)]);
    let spoiled = super::decode_data::<T>(&super::encode(&stored)?).ok();
    Ok(spoiled.is_none_or(|spoiled| digest_in_any_order(&spoiled) != digest_in_any_order(value)))
}

impl<'a> Comparison<'a> {
    fn compare(&mut self, stored: &'a Value, again: &Value) {
        match (stored, again) {
            (Value::Array(stored), Value::Array(again)) => {
                for (index, (stored, again)) in stored.iter().zip(again).enumerate() {
                    self.path.push(index);
                    self.compare(stored, again);
                    self.path.pop();
                }
            }
            (Value::Map(stored), Value::Map(again)) => self.compare_maps(stored, again),
            _ if is_rounded(stored, again) => self.rounded = Some(stored),
            _ => {}
        }
    }

    fn compare_maps(&mut self, stored: &'a [(Value, Value)], again: &[(Value, Value)]) {
        let by_key: HashMap<_, _> = match again.len() {
            ..32 => HashMap::new(),
            _ => again.iter().map(|(key, value)| (super::digest(key), value)).collect(),
        };
        let find = |key: &Value| match by_key.is_empty() {
            true => again.iter().find(|field| field.0 == *key).map(|field| &field.1),
            false => by_key.get(&super::digest(key)).copied(),
        };
        for (index, (key, value)) in stored.iter().enumerate() {
            self.path.push(index);
            // The last two names tell fields apart well enough, and leave out the keys of maps.
            self.names.push(key.as_str().unwrap_or_default());
            match find(key) {
                Some(again) => self.compare(value, again),
                None if key.is_str() && !value.is_nil() && self.suspects.len() < MOST_SUSPECTS => {
                    let names = self.names[self.names.len().saturating_sub(2)..].to_vec();
                    self.suspects.entry(names).or_insert_with(|| {
                        let kept = stored.iter().filter(|(key, _)| find(key).is_some()).count();
                        Suspect { path: self.path.clone(), has_heir: again.len() > kept }
                    });
                }
                None => {}
            }
            self.names.pop();
            self.path.pop();
        }
    }
}

/// It asks only what kind of number `again` is, as a set comes back in another order.
fn is_rounded(stored: &Value, again: &Value) -> bool {
    let whole = || stored.as_i64().map(i128::from).or(stored.as_u64().map(i128::from));
    match (stored, again) {
        (Value::F64(wide), Value::F32(_)) => f64::from(*wide as f32) != *wide && !wide.is_nan(),
        (Value::Integer(_), Value::F32(_)) => whole().is_some_and(|it| it as f32 as i128 != it),
        (Value::Integer(_), Value::F64(_)) => whole().is_some_and(|it| it as f64 as i128 != it),
        _ => false,
    }
}
