//! Whether today's types read all that an earlier program stored.
//!
//! What was decoded is encoded again, and compared with what was stored. A field that is no longer
//! written may still be read, under an alias. It is unread if it can be spoiled to no effect.

use std::collections::{BTreeMap, HashMap};

use rmpv::Value;

use super::addresses;
use super::typed::Typed;
use super::walk::digest_in_any_order;
use crate::base::error::{Result, excerpt, fail};

/// Each suspect costs a decoding.
const MOST_SUSPECTS: usize = 1024;

/// What an operator may lose of stored values.
#[derive(Clone, Copy)]
pub(crate) struct AllowedLoss<'a> {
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
    /// By their names, and a digest of those beside them, which tells one struct from another.
    suspects: BTreeMap<(&'a str, u64), Suspect>,
    rounded: Option<&'a Value>,
}

/// Fails if `value`, which was decoded from `bytes`, lacks some of them.
pub(super) fn check(value: &dyn Typed, bytes: &[u8], allowed_loss: AllowedLoss<'_>) -> Result<()> {
    let again = value.encode()?;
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
    if comparison.suspects.len() > MOST_SUSPECTS {
        fail!(
            Incompatible,
            "over {MOST_SUSPECTS} stored fields or keys read otherwise now; declare a migration"
        );
    }
    for ((field, _), Suspect { path, has_heir }) in comparison.suspects {
        let field = excerpt(field, 100);
        let setting = format!("{}.{field}", allowed_loss.operator);
        if allowed_loss.dropped.contains(&setting) || is_read(value, stored.clone(), &path)? {
            continue;
        }
        if allowed_loss.is_lenient && !has_heir {
            tracing::warn!(
                operator = allowed_loss.operator,
                "the stored field `{field}` is dropped"
            );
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

fn is_read(value: &dyn Typed, mut stored: Value, path: &[usize]) -> Result<bool> {
    let field = path.iter().fold(&mut stored, |value, &index| match value {
        Value::Array(items) => &mut items[index],
        Value::Map(fields) => &mut fields[index].1,
        leaf => leaf,
    });
    *field = Value::Map(vec![(Value::Nil, Value::Nil)]);
    let spoiled = addresses::decode(&super::encode(&stored)?, value.decoder()).ok();
    Ok(spoiled
        .is_none_or(|spoiled| (*spoiled).digest_in_any_order() != value.digest_in_any_order()))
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
        let mut beside = None;
        for (index, (key, value)) in stored.iter().enumerate() {
            self.path.push(index);
            match (find(key), key.as_str()) {
                (Some(again), _) => self.compare(value, again),
                (None, Some(name)) if !value.is_nil() && self.suspects.len() <= MOST_SUSPECTS => {
                    let (names, kept) = *beside.get_or_insert_with(|| {
                        let keys = Vec::from_iter(stored.iter().map(|(key, _)| key));
                        (digest_in_any_order(&keys), keys.into_iter().filter_map(find).count())
                    });
                    let suspect =
                        || Suspect { path: self.path.clone(), has_heir: again.len() > kept };
                    self.suspects.entry((name, names)).or_insert_with(suspect);
                }
                _ => {}
            }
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

#[cfg(test)]
mod tests {
    use serde::Serialize;

    use super::*;

    #[test]
    fn a_lost_field_is_found_behind_any_number_that_are_only_renamed() {
        #[derive(Serialize, serde::Deserialize)]
        struct Item {
            #[serde(alias = "old")]
            new: u8,
        }
        #[derive(Serialize, serde::Deserialize)]
        struct Cart {
            items: HashMap<String, Item>,
        }
        let items = (0..5000).map(|n| (n.to_string(), serde_json::json!({ "old": 1 })));
        let stored = serde_json::json!({ "items": serde_json::Map::from_iter(items), "total": 5 });
        let bytes = crate::base::codec::encode(&stored).unwrap();
        let cart: Cart = crate::base::codec::decode(&bytes).unwrap();
        let check = |dropped: &[String], is_lenient| {
            check(&cart, &bytes, AllowedLoss { operator: "it", dropped, is_lenient })
        };
        assert!(check(&[], false).unwrap_err().to_string().contains("field `total`"));
        assert_eq!((check(&["it.total".into()], false), check(&[], true)), (Ok(()), Ok(())));
    }
}
