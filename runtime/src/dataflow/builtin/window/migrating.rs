//! Where windows keep their aggregates, for a migration.

use std::sync::Arc;

use rmpv::Value;

use crate::dataflow::migration::{Convert, Migration, field, place};
use crate::dataflow::operator::STATE_TABLE;

/// Has `migration` convert the aggregates of any kind of window.
pub(crate) fn migrate_aggregates(migration: &mut Migration, convert: Convert) {
    migration.is_for_windows = true;
    let mut within = |table, find: fn(&mut Value) -> Vec<&mut Value>| {
        let convert = convert.clone();
        migration.values.insert(
            table,
            Arc::new(move |value| find(value).into_iter().try_for_each(|it| convert(it))),
        );
    };
    within("panes", |pane| Vec::from_iter(field(pane, "value")));
    within("slices", |slice| vec![slice]);
    within("suffixes", |suffix| vec![suffix]);
    within(STATE_TABLE, |state| match state {
        Value::Array(counted) => counted.iter_mut().filter_map(|it| place(it, 1)).collect(),
        prefix => Vec::from_iter(field(prefix, "merged").and_then(|it| place(it, 0))),
    });
}
