//! An operator's state, as the application reads it.

use super::Operator;
use super::context::Tables;
use crate::base::codec::Packet;
use crate::base::data::key_group;
use crate::base::error::{Error, Result, excerpt, fail};
use crate::dataflow::logic::Served;
use crate::dataflow::question::{Bounds, Read, page};

fn wrong_key(error: Error) -> Error {
    error.within("wrong type of key")
}

pub(super) fn state<O: Operator>(tables: &Tables<O>, key: &Packet) -> Result<Packet> {
    let state = tables.values.get(key.get().map_err(wrong_key)?);
    Ok(Packet::new(Vec::from_iter(state.cloned())))
}

pub(super) fn read<O: Operator>(tables: &mut Tables<O>, read: &Read) -> Result<Served> {
    match read {
        _ if !tables.keyed => fail!(Request, "it has no keyed state to query"),
        Read::State(key) => Ok(Served::Done(state(tables, key))),
        Read::Items { table, key, range, skip, limit } => {
            let Some(items) = tables.collections.iter().find(|it| it.name() == table) else {
                fail!(Request, "it declares no map or list `{}`", excerpt(table, 100));
            };
            Ok(Served::Done(items.page(key.get().map_err(wrong_key)?, range, *skip, *limit)))
        }
        Read::Scan { range, group, limit } => {
            let (range, groups) = (range.get::<Bounds<O::Key>>(), tables.part.groups());
            let Some(rows) = tables.values.in_order(range.map_err(wrong_key)?.clone()) else {
                return Ok(Served::Partly);
            };
            // After a rescale, the caller may have had some of these groups from another task.
            let rows = rows.filter(|(key, _)| *group <= groups.start || *group <= key_group(key));
            Ok(Served::Done(Ok(Packet::new((page(rows.take(*limit))?, groups.end)))))
        }
        Read::Output { .. } => fail!(Request, "it keeps no output for a reader"),
    }
}
