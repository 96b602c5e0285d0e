//! Making a savepoint without running the job: an empty or a stored one, with rows added.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use standfast_replication::{CheckpointId, Completed, Fence, Generation, TaskId};

use super::{Manifest, Saved, Savepoint, Store, TaskPart, loans};
use crate::base::codec;
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::error::{Result, fail};
use crate::dataflow::actor::Address;
use crate::dataflow::graph::Plan;
use crate::dataflow::operator::STATE_TABLE;
use crate::dataflow::shape::{Layout, Role};
use crate::dataflow::state::Rows;
use crate::engine::task::{Task, apply_rows};

/// So much is gathered before it is written.
const BATCH_BYTES: usize = 16 << 20;

pub(crate) struct Editor {
    plan: Arc<Plan>,
    store: Arc<dyn Store>,
    manifest: Manifest,
    checkpoint: Completed,
    files: usize,
    /// For each operator that has been changed: the instances that transactions have.
    lent: HashMap<String, HashSet<Address>>,
}

impl Editor {
    /// One that starts from the savepoint `base`, or from nothing. Unless the store `is_locked`, only
    /// the job record says that no job runs.
    pub(crate) async fn new(
        plan: Arc<Plan>,
        (store, is_locked): (Arc<dyn Store>, bool),
        base: Option<&str>,
        writer: u64,
    ) -> Result<Self> {
        let saved = Saved::read(&*store).await?;
        let mut saved = saved
            .unwrap_or_else(|| Saved::new(writer, plan.graph.name.clone(), plan.shape.clone()));
        saved.check_name(&plan.graph.name)?;
        let (manifest, base) = match base {
            Some(name) => {
                let base = Savepoint::find(&*store, name).await?;
                (Manifest::read(&*store, base.id).await?, base)
            }
            None => (
                empty(&plan)?,
                Completed { id: CheckpointId(0), generation: Generation(0), published: true },
            ),
        };
        let record = Arc::make_mut(&mut saved.record);
        let may_run = !is_locked && !record.stopped && record.generation > Generation(0);
        record.issued = record.issued.next();
        let checkpoint = Completed { id: record.issued, ..base };
        (saved.version, saved.writer) = (saved.version + 1, writer);
        if may_run || !saved.swap(&*store, true).await? {
            fail!(Incompatible, "a job may be running on the store; stop it first");
        }
        Ok(Self { plan, store, manifest, checkpoint, files: 0, lent: HashMap::new() })
    }

    /// Sets or deletes the state of these keys of `operator`.
    pub(crate) async fn change<K: Key, S: Data>(
        &mut self,
        operator: &str,
        rows: impl Iterator<Item = (K, Option<S>)>,
    ) -> Result<()> {
        let tasks = self.prepare::<K, S>(operator).map_err(|error| error.in_operator(operator))?;
        if let Some(index) =
            self.manifest.shape.find(operator).filter(|_| !self.lent.contains_key(operator))
        {
            self.lent.insert(
                operator.to_owned(),
                loans::lent(&*self.store, &self.manifest, index).await?,
            );
        }
        let (mut rows, mut batches) =
            (rows.peekable(), Vec::from_iter(tasks.clone().map(|_| HashMap::new())));
        while rows.peek().is_some() {
            let mut bytes = 0;
            while let Some((key, state)) = rows.next_if(|_| bytes < BATCH_BYTES) {
                if let Some(lent) = self.lent.get(operator).filter(|lent| !lent.is_empty())
                    && let Some(of) = lent.get(&Address::of(&key)?)
                {
                    fail!(
                        Incompatible,
                        "in this savepoint a transaction has {operator} {of}, and would undo the change; take one \
                         while that instance is quiet"
                    );
                }
                bytes += size_of::<(K, S)>().max(8)
                    + codec::heap_bytes(&key)
                    + codec::heap_bytes(&state);
                batches[Part::owner_of(key_group(&key), tasks.len())].insert(key, state);
            }
            for (task, batch) in
                tasks.clone().zip(&mut batches).filter(|(_, batch)| !batch.is_empty())
            {
                self.write(TaskId(task), Rows::of(STATE_TABLE, batch.drain())).await?;
            }
        }
        Ok(())
    }

    /// Checks that `operator` has these types, and returns its tasks in the manifest.
    fn prepare<K: Key, S: Data>(&mut self, operator: &str) -> Result<std::ops::Range<usize>> {
        let (task, shape) = (TaskId(self.plan.tasks_of(operator)?.start), &mut self.manifest.shape);
        let (ours, Some(index)) = (self.plan.operator(task), shape.find(operator)) else {
            fail!(Request, "the savepoint has no such operator; restore it, and take another");
        };
        if ours.role != Role::Operator || !ours.is_keyed() {
            fail!(Request, "it has no keyed state");
        }
        let typed =
            apply_rows(&mut *self.plan.build(task, 0).0, &Rows::of::<K, S>(STATE_TABLE, []), None);
        if typed.is_err() {
            let (key, state) = (std::any::type_name::<K>(), std::any::type_name::<S>());
            fail!(Request, "its keys and state are not of the types `{key}` and `{state}`");
        }
        let stored = &mut shape.operators[index];
        if stored.state_version != ours.state_version || !stored.is_keyed() {
            fail!(
                Incompatible,
                "the savepoint has an older version of its state; restore it, and take another"
            );
        }
        stored.signature =
            stored.signature.take().map(|it| it.edited_under(&self.plan.head(task).signature));
        shape.program = shape.program.max(self.plan.version());
        Ok(Layout::new(shape).ranges[index].clone())
    }

    async fn write(&mut self, task: TaskId, rows: Rows) -> Result<()> {
        if self.plan.config.check_values {
            rows.check_round_trip()?;
        }
        let name = TaskPart::file_name(
            self.checkpoint.id,
            task,
            Fence::default(),
            &format!("rows{}", self.files),
        );
        self.files += 1;
        TaskPart::write_rows(&*self.store, &name, &[rows]).await?;
        self.manifest.tasks[task.0].rows.push(name);
        Ok(())
    }

    pub(crate) async fn save(self, name: &str) -> Result<()> {
        Savepoint::check_name(name)?;
        self.manifest.write(&*self.store, self.checkpoint.id, None).await?;
        Savepoint::create(&*self.store, name, self.checkpoint).await
    }
}

/// The checkpoint of a job that has done nothing.
fn empty(plan: &Arc<Plan>) -> Result<Manifest> {
    let part = |id| TaskPart::at(&mut Task::new(plan.clone(), TaskId(id), 0));
    let tasks = (0..plan.layout.tasks.len()).map(part).collect::<Result<_>>()?;
    Ok(Manifest { shape: plan.shape.clone(), tasks, origin: None })
}
