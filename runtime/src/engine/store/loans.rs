//! The instances that a checkpoint finds lent to transactions, for those who read or change it outside a job.

use std::collections::HashSet;

use super::{Manifest, Store, TaskPart};
use crate::base::codec;
use crate::base::error::{Result, fail};
use crate::dataflow::actor::{Address, LOANS_TABLE, Mail};
use crate::dataflow::shape::Layout;

/// An encoded key, and its encoded state unless that is deleted.
type EncodedRow = (Vec<u8>, Option<Vec<u8>>);

/// What transactions have committed to the operator at `index`, and is still on its way there. Later rows replace earlier ones.
pub(crate) async fn returning_rows(
    store: &dyn Store,
    manifest: &Manifest,
    index: usize,
) -> Result<Vec<EncodedRow>> {
    let (layout, operator, mut rows) =
        (Layout::new(&manifest.shape), &manifest.shape.operators[index], Vec::new());
    for task in layout.ranges[index].clone().filter(|_| operator.is_actor) {
        let mut queues = vec![manifest.tasks[task].read_in_flight(store).await?.backlog];
        for link in &layout.tasks[task].inputs {
            let sender = &manifest.tasks[link.task.0];
            if manifest.shape.is_sequencer(layout.tasks[link.task.0].operator)
                && sender.stored_channels.contains(&link.channel)
            {
                queues.push(sender.read_in_flight(store).await?.outputs.swap_remove(link.channel));
            }
        }
        for chunk in queues.iter().flat_map(|queue| queue.runs()) {
            for (of, row) in chunk.stretch::<Mail>()?.records.iter().filter_map(Mail::returned_row)
            {
                if row.version != operator.state_version {
                    fail!(
                        Incompatible,
                        "the savepoint was taken before all state was migrated; take another"
                    );
                }
                rows.push((
                    of.encoded_key().to_vec(),
                    row.state.as_ref().map(|it| it.bytes().to_vec()),
                ));
            }
        }
    }
    Ok(rows)
}

/// The instances that the operator at `index` has lent.
pub(super) async fn lent(
    store: &dyn Store,
    manifest: &Manifest,
    index: usize,
) -> Result<HashSet<Address>> {
    let (tasks, mut lent) = (Layout::new(&manifest.shape).ranges[index].clone(), HashSet::new());
    let files = manifest.tasks[tasks].iter().flat_map(|part| &part.rows);
    for file in files.filter(|_| manifest.shape.operators[index].is_actor) {
        for rows in
            TaskPart::read_rows(store, file).await?.iter().filter(|it| it.table == LOANS_TABLE)
        {
            for (of, count) in rows.plain()? {
                let of = codec::decode(&codec::encode(&of)?)?;
                match count {
                    Some(_) => lent.insert(of),
                    None => lent.remove(&of),
                };
            }
        }
    }
    Ok(lent)
}
