//! Building a task from a checkpoint.
//!
//! Within the generation that took the checkpoint, a task *resumes*: positions carry on, and the
//! stored elements go back into its outboxes. In a later one it is *restored*: positions start
//! again, and stored elements go to the backlog of whichever task now owns them. Both are
//! deterministic, so replicas that load the same checkpoint are in sync.

use standfast_replication::{CheckpointId, Completed, Generation, Probe};

use crate::base::data::Part;
use crate::base::error::{ErrorKind, Result, fail};
use crate::dataflow::flow::{Chunk, Flow, Mark, StepCommand};
use crate::dataflow::logic::{EventClock, Logic};
use crate::dataflow::shape::{Layout, OperatorShape, Role};
use crate::dataflow::state::StoredKeys;
use crate::engine::store::{InFlight, Manifest, Store, TaskPart};
use crate::engine::task::{
    CutMark, EntryForm, Image, Task, apply_rows, check_keys, check_queued, leeway,
};

/// A checkpoint of an earlier generation, seen from one new task.
struct Ancestry<'a> {
    manifest: &'a Manifest,
    layout: Layout,
    operator: &'a OperatorShape,
    /// The old tasks that the new one has anything from.
    tasks: Vec<usize>,
    alike: bool,
}

impl Task {
    /// Loads `checkpoint`, if any. Returns the first journal segment that it does not cover.
    pub(super) async fn load(
        &mut self,
        store: &dyn Store,
        checkpoint: Option<Completed>,
        generation: Generation,
    ) -> Result<u64> {
        if let Some(own) = checkpoint.filter(|checkpoint| checkpoint.generation == generation) {
            return self.resume(store, &Manifest::read(store, own.id).await?).await;
        }
        if let Some(Completed { id, published, .. }) = checkpoint {
            self.restore(store, &Manifest::read(store, id).await?, published).await?;
            self.cursor.set_cut(CutMark { id, ..CutMark::default() });
        }
        self.command(&mut StepCommand::Begin(&mut Flow::default()));
        self.survey();
        self.flush();
        self.begin_entry(EntryForm::Nothing);
        Ok(0)
    }

    async fn resume(&mut self, store: &dyn Store, manifest: &Manifest) -> Result<u64> {
        let part = &manifest.tasks[self.id.0];
        self.load_own_rows(store, manifest, part.progress.cut.id).await?;
        let InFlight { outputs, backlog } = part.read_in_flight(store).await?;
        let image = Image {
            progress: part.progress.clone(),
            backlog,
            outboxes: outputs,
            sizes: Vec::new(),
        };
        self.set_image(&image, part.progress.cut.entry)?;
        Ok(part.journal_from)
    }

    /// Loads only the rows of a checkpoint of this generation, for a standby that will catch up.
    pub(super) async fn load_for_join(
        &mut self,
        store: &dyn Store,
        id: CheckpointId,
    ) -> Result<()> {
        Probe::JoinedFromCheckpoint.hit();
        self.load_own_rows(store, &Manifest::read(store, id).await?, id).await
    }

    async fn load_own_rows(
        &mut self,
        store: &dyn Store,
        manifest: &Manifest,
        id: CheckpointId,
    ) -> Result<()> {
        // No later checkpoint needs these rows, so those that go to the disk need leave no trail.
        self.logic.each_table(|table| _ = table.reclaim(id));
        let stored = &manifest.shape.operators[self.plan.task(self.id).operator];
        self.load_rows(None, store, &manifest.tasks[self.id.0], stored).await
    }

    /// Checks what the task has taken up within its generation, perhaps from an earlier program.
    pub(super) fn check_resumed(&self) -> Result<()> {
        let (plan, layout) = (&*self.plan, self.plan.task(self.id));
        check_keys(self.logic.has_only_keys_of(layout.part), plan, self.id)?;
        let outboxes = self.channels.outboxes().iter().map(|outbox| outbox.queue());
        for (channel, queue) in outboxes.chain([self.channels.backlog().queue()]).enumerate() {
            let to = layout.outputs.get(channel).map_or(self.id, |link| link.task);
            let receiver = (plan.operator(to), plan.task(to).part);
            queue.runs().try_for_each(|chunk| check_queued(plan, to, receiver, &chunk))?;
        }
        Ok(())
    }

    async fn load_rows(
        &mut self,
        into: Option<&mut Box<dyn Logic>>,
        store: &dyn Store,
        part: &TaskPart,
        stored: &OperatorShape,
    ) -> Result<()> {
        let (operator, leeway) = (self.plan.operator(self.id), leeway(&self.plan, self.id, stored));
        let migrations = self.plan.graph.migrations.get(&operator.name);
        let migration = migrations.and_then(|all| all.get(&stored.state_version));
        let (logic, mut keys) = (into.unwrap_or(&mut self.logic), StoredKeys::new());
        for file in &part.rows {
            for mut rows in TaskPart::read_rows(store, file).await? {
                let migration =
                    migration.filter(|_| rows.table == crate::dataflow::operator::STATE_TABLE);
                let migrated = migration.map_or(Ok(()), |migration| rows.migrate(migration));
                let mut applied = migrated.and_then(|()| apply_rows(&mut **logic, &rows, leeway));
                logic.each_table(|table| {
                    if leeway.is_some() && applied.is_ok() && table.name() == rows.table {
                        applied = table.check_keys_apart(&rows, &mut keys);
                    }
                });
                applied.map_err(|error| {
                    let cure = match error.kind() {
                        ErrorKind::Encoding => {
                            " (give new fields a serde default, or declare a migration)"
                        }
                        _ => "",
                    };
                    let file = store.locate(file);
                    error.within(format_args!(
                        "its stored state in {file} does not fit the code{cure}"
                    ))
                })?;
            }
        }
        Ok(())
    }

    async fn restore(&mut self, store: &dyn Store, from: &Manifest, published: bool) -> Result<()> {
        let plan = self.plan.clone();
        let (operator, me) = (plan.operator(self.id), plan.task(self.id).part);
        let Some(index) = from.shape.find(&operator.name) else { return Ok(()) };
        let (layout, old) = (Layout::new(&from.shape), &from.shape.operators[index]);
        let alike = old.parallelism == me.count();
        let all = layout.ranges[index].clone();
        let inherits = |&task: &usize| {
            let part = layout.tasks[task].part;
            let (theirs, ours) = (part.groups(), me.groups());
            let overlaps = theirs.start < ours.end && ours.start < theirs.end;
            let by_key = old.role == Role::Operator && old.is_keyed();
            if alike { part == me } else { !by_key || overlaps || part.owns(me.index()) }
        };
        let tasks = all.clone().filter(inherits).collect();
        let counted = all.filter(|&task| me.owns(layout.tasks[task].part.index()));
        self.counters = counted.map(|task| from.tasks[task].progress.counters).sum();

        let ancestry = Ancestry { manifest: from, layout, operator: old, tasks, alike };
        self.restore_rows(store, &ancestry).await?;
        self.logic.restart(published, old.signature.as_ref());
        self.restore_steps(&ancestry)?;
        for &task in &ancestry.tasks {
            self.restore_elements(store, &ancestry, task).await?;
        }
        Ok(())
    }

    async fn restore_rows(&mut self, store: &dyn Store, from: &Ancestry<'_>) -> Result<()> {
        let mut old = Vec::new();
        for &task in &from.tasks {
            let (part, was) = (&from.manifest.tasks[task], from.layout.tasks[task].part);
            self.now = self.now.max(part.progress.now);
            if from.alike {
                self.load_rows(None, store, part, from.operator).await?;
                return check_keys(self.logic.has_only_keys_of(was), &self.plan, self.id);
            }
            let (mut logic, _) = self.plan.build(self.id, self.job);
            self.shelf.iter().for_each(|shelf| drop(logic.attach(shelf.sibling())));
            self.load_rows(Some(&mut logic), store, part, from.operator).await?;
            check_keys(logic.has_only_keys_of(was), &self.plan, self.id)?;
            old.push((was, logic));
        }
        self.logic.adopt(old)
    }

    fn restore_steps(&mut self, from: &Ancestry<'_>) -> Result<()> {
        let parts = from.tasks.iter().map(|&task| &from.manifest.tasks[task]);
        if !from.alike && parts.clone().any(|part| part.suspended) {
            fail!(Incompatible, "it cannot be rescaled in the middle of a `flat_map`");
        }
        let old: Vec<_> = parts.map(|part| &part.progress.steps).collect();
        let mut result = Ok(());
        self.command(&mut StepCommand::Inherit {
            old: &old,
            alike: from.alike,
            result: &mut result,
        });
        result
    }

    /// Adds to the backlog what old task `task` had yet to consume, as far as it is ours.
    async fn restore_elements(
        &mut self,
        store: &dyn Store,
        from: &Ancestry<'_>,
        task: usize,
    ) -> Result<()> {
        let (old, part) = (&from.layout.tasks[task], &from.manifest.tasks[task]);
        let InFlight { outputs, backlog } = part.read_in_flight(store).await?;
        let staged = outputs.into_iter().skip(old.outputs.len());
        let mut queues: Vec<_> = staged.chain([backlog]).map(|own| (usize::MAX, own)).collect();
        for (channel, link) in old.inputs.iter().enumerate() {
            let sender = &from.manifest.tasks[link.task.0];
            if sender.stored_channels.contains(&link.channel) {
                let mut stored = sender.read_in_flight(store).await?.outputs;
                queues.push((channel, stored.swap_remove(link.channel)));
            }
        }

        // Marks are run through the old task's clock, and become floors for its key groups. So
        // each record meets the watermark that it would have met there.
        let keyed = from.operator.is_keyed();
        let inner = !matches!(from.operator.role, Role::Source | Role::Sink);
        let keeps_time = self.plan.graph.timed && inner && (keyed || from.alike);
        let mut clock = keeps_time.then(|| part.progress.clock.clone());
        let floors = clock.iter().flat_map(EventClock::as_floors);
        floors.for_each(|floor| self.clock.observe(usize::MAX, floor));

        let me = self.plan.task(self.id).part;
        for (channel, queue) in queues {
            let mut as_floors = |mark| floors_after(clock.as_mut(), channel, mark);
            for chunk in queue.runs() {
                check_queued(&self.plan, self.id, (from.operator, old.part), &chunk)?;
                let keep = |group| keeps(me, old.part, keyed, group);
                let chunk = self.logic.sift(&chunk, &keep, &mut as_floors)?;
                self.add_to_backlog(chunk, from.alike);
            }
        }
        Ok(())
    }

    fn add_to_backlog(&mut self, chunk: Chunk, alike: bool) {
        if !alike {
            Probe::ElementsRerouted.hit();
        }
        let (backlog, _) = self.channels.own();
        backlog.receive(backlog.queue().end(), chunk);
    }
}

/// Whether `me` takes a record that was on its way to `old`.
fn keeps(me: Part, old: Part, keyed: bool, group: Option<usize>) -> bool {
    match group {
        Some(group) => me.groups().contains(&group),
        // A broadcast: every old task had a copy, and each new one follows one of them.
        None if keyed => old.owns(me.index()),
        None => me.owns(old.index()),
    }
}

fn floors_after(clock: Option<&mut EventClock>, channel: usize, mark: Mark) -> Vec<Mark> {
    let Some(clock) = clock else { return Vec::new() };
    let before = clock.watermark();
    clock.observe(channel, mark);
    let mut floors = Vec::from_iter(matches!(mark, Mark::Floor { .. }).then_some(mark));
    if clock.watermark() > before {
        floors.extend(clock.as_floors().first());
    }
    floors
}
