//! An operator's state, as the application reads it.

use super::Operator;
use super::context::Tables;
use crate::base::codec::Packet;
use crate::base::error::{Error, Result, excerpt, fail};
use crate::dataflow::logic::Served;
use crate::dataflow::request::{Bounds, Read, check_owner, page};

fn own_key<'a, O: Operator>(tables: &Tables<O>, key: &'a Packet) -> Result<&'a O::Key> {
    let key = key.get().map_err(wrong_key)?;
    check_owner(key, tables.part).map(|()| key)
}

fn wrong_key(error: Error) -> Error {
    error.within("wrong type of key")
}

pub(super) fn read<O: Operator>(tables: &mut Tables<O>, read: &Read) -> Result<Served> {
    match read {
        // The test harness reads the one state of a task without keys.
        Read::State(key) if tables.keyed || tables.makes_shared => {
            Ok(Served::with(Vec::from_iter(tables.values.peek(own_key(tables, key)?))))
        }
        Read::State(_) => fail!(Request, "it has no keyed state to query"),
        _ if !tables.keyed => fail!(Request, "it has no keyed state to query"),
        Read::Items { table, key, range, skip, limit } => {
            let key = own_key(tables, key);
            let Some(items) = tables.collections.iter_mut().find(|it| it.name() == table) else {
                fail!(Request, "it declares no map or list `{}`", excerpt(table, 100));
            };
            Ok(Served::Done(items.page(key?, range, *skip, *limit)))
        }
        Read::Scan { range, group, limit } => {
            let (range, groups) = (range.get::<Bounds<O::Key>>(), tables.part.groups());
            // After a rescale, the caller may have had some of these groups from another task.
            let wanted =
                (range.map_err(wrong_key)?.clone(), if *group > groups.start { *group } else { 0 });
            let Some(rows) = tables.values.page(wanted.clone(), *limit) else {
                return Ok(Served::Partly);
            };
            let mut rows = rows?;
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
            Ok(Served::with((rows, groups.end)))
        }
        Read::Output { .. } => fail!(Request, "it keeps no output for a reader"),
    }
}
