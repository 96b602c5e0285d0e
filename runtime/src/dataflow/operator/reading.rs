//! An operator's state, as the application reads it.

use super::Operator;
use super::context::Tables;
use crate::base::codec::Packet;
use crate::base::data::{Data, Key, Part};
use crate::base::error::{Error, Result, excerpt, fail};
use crate::dataflow::logic::Served;
use crate::dataflow::request::{Bounds, Read, check_owner, page};
use crate::dataflow::state::{ByKey, Table};

/// The key that a read names, if it is one of `part`.
pub(crate) fn own_key<K: Key>(key: &Packet, part: Part) -> Result<&K> {
    let key = key.get().map_err(wrong_key)?;
    check_owner(key, part).map(|()| key)
}

fn wrong_key(error: Error) -> Error {
    error.within("wrong type of key")
}

/// A page of rows, and the range and first key group that it is of.
type Page<K, V> = (Vec<(K, V)>, (Bounds<K>, usize));

/// The rows for a [`Read::Scan`]. Until it can give them, each call does some more of the work.
pub(crate) fn scan<K: Key, V: Data>(
    values: &mut Table<K, V, ByKey>,
    part: Part,
    (range, group, limit): (&Packet, usize, usize),
) -> Result<Option<Page<K, V>>> {
    let range = range.get::<Bounds<K>>().map_err(wrong_key)?.clone();
    // After a rescale, the caller may have had some of these groups from another task.
    let wanted = (range, if group > part.groups().start { group } else { 0 });
    values.page(wanted.clone(), limit).map(|rows| Ok((rows?, wanted))).transpose()
}

pub(super) fn read<O: Operator>(tables: &mut Tables<O>, read: &Read) -> Result<Served> {
    match read {
        // The test harness reads the one state of a task without keys.
        Read::State(key) if tables.keyed || tables.makes_shared => Ok(Served::with(
            Vec::from_iter(tables.values.peek(own_key::<O::Key>(key, tables.part)?)),
        )),
        Read::State(_) => fail!(Request, "it has no keyed state to query"),
        _ if !tables.keyed => fail!(Request, "it has no keyed state to query"),
        Read::Items { table, key, range, skip, limit } => {
            let key = own_key::<O::Key>(key, tables.part);
            let Some(items) = tables.collections.iter_mut().find(|it| it.name() == table) else {
                fail!(Request, "it declares no map or list `{}`", excerpt(table, 100));
            };
            Ok(Served::Done(items.page(key?, range, *skip, *limit)))
        }
        Read::Scan { range, group, limit } => {
            let Some((mut rows, wanted)) =
                scan(&mut tables.values, tables.part, (range, *group, *limit))?
            else {
                return Ok(Served::Partly);
            };
            if !tables.collections.is_empty() {
                for owner in tables.collections.iter_mut().flat_map(|it| it.owners(&wanted, *limit))
                {
                    // An owner that has state and is not among the rows lies beyond the page.
                    if let Err(place) = rows.binary_search_by(|(key, _)| key.cmp(&owner)) {
                        rows.insert(place, (owner, tables.default.clone()));
                        rows.truncate(*limit);
                    }
                }
                rows = page(rows.iter().map(|(key, state)| (key, state)))?;
            }
            Ok(Served::with((rows, tables.part.groups().end)))
        }
        Read::Watch { .. } | Read::Idle | Read::Address(_) | Read::DeadLetters(_) => {
            fail!(Request, "it is no actor")
        }
        Read::Output { .. } => fail!(Request, "it keeps no output for a reader"),
    }
}
