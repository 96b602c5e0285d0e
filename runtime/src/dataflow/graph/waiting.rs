//! Whether an operator may leave its stream alone while its table loads.
//!
//! That holds up every task upstream of the stream, and with them any table that they feed. If the
//! operators that wait so form a circle, no table would ever load.

use std::collections::BTreeSet;

use crate::dataflow::shape::Shape;

/// All that can be reached from `starts`, and those.
pub(super) fn reach<I: IntoIterator<Item = usize>>(
    starts: I,
    next: impl Fn(usize) -> I,
) -> BTreeSet<usize> {
    let (mut found, mut open) = (BTreeSet::new(), Vec::from_iter(starts));
    while let Some(one) = open.pop() {
        if found.insert(one) {
            open.extend(next(one));
        }
    }
    found
}

/// `awaited` says for each operator how many of its last inputs bring a table.
pub(super) fn may_block(shape: &Shape, awaited: &[usize], operator: usize) -> bool {
    let inputs = |operator: usize| shape.operators[operator].inputs.clone();
    let feeders = |join: usize| {
        let mut stream = inputs(join);
        let table = stream.split_off(stream.len() - awaited[join]);
        (join, reach(stream, inputs), reach(table, inputs))
    };
    let joins: Vec<_> = (0..awaited.len()).filter(|&it| awaited[it] > 0).map(feeders).collect();
    let holding_up = |waiter: usize| -> Vec<usize> {
        let tables = || joins.iter().filter(|it| it.0 == waiter).map(|it| &it.2);
        let holders = joins.iter().filter(|it| tables().any(|table| !table.is_disjoint(&it.1)));
        holders.map(|it| it.0).collect()
    };
    !reach(holding_up(operator), holding_up).contains(&operator)
}
