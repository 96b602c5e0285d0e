//! Building a task from a checkpoint.
//!
//! Within the generation that took the checkpoint, a task *resumes*: positions carry on, and the
//! stored elements go back into its outboxes. In a later one it is *restored*: positions start
//! again, and stored elements go to the backlog of whichever task now owns them. Both are
//! deterministic, so replicas that load the same checkpoint are in sync.

use standfast_replication::{Bug, CheckpointId, Completed, EntryForm, Probe};

use super::inheriting::{Ancestry, Inheritance, misfit};
use crate::base::data::Part;
use crate::base::error::{Result, fail};
use crate::dataflow::flow::{Chunk, Flow, Mark, StepCommand};
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::EventClock;
use crate::dataflow::shape::Role;
use crate::dataflow::state::StoredKeys;
use crate::engine::store::{InFlight, Manifest, Store, TaskPart};
use crate::engine::task::{
    CutMark, Image, Task, allowed_loss, apply_rows, check_keys, check_queued,
};

impl Inheritance {
    /// The task as it begins a generation, from a checkpoint of an earlier one.
    pub(super) async fn restore(
        mut self,
        store: &dyn Store,
        plan: &Plan,
        checkpoint: Completed,
    ) -> Result<Box<Task>> {
        let manifest = Manifest::read(store, checkpoint.id).await?;
        if !self.has_begun() || !standfast_replication::Bug::SkipLastIncrement.is_planted() {
            self.follow(store, &manifest).await?;
        }
        let from = Ancestry::of(plan, self.id(), &manifest);
        if let Some(from) = &from {
            self.keep_files(from, checkpoint.id)?;
        }
        let mut task = self.into_task(from.as_ref())?;
        if let Some(from) = from {
            task.restore(store, &from, checkpoint.published).await?;
        }
        task.cursor.set_cut(CutMark { id: checkpoint.id, ..CutMark::default() });
        task.begin();
        Ok(task)
    }
}

impl Task {
    /// Starts a generation.
    pub(super) fn begin(&mut self) {
        self.command(&mut StepCommand::Begin(&mut Flow::default()));
        self.survey();
        self.flush();
        self.begin_entry(EntryForm::Nothing);
    }

    /// Loads a checkpoint of this generation. Returns the first journal segment that it does not cover.
    pub(super) async fn resume(&mut self, store: &dyn Store, manifest: &Manifest) -> Result<u64> {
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
        // No later checkpoint needs these rows, so their deletions need not be remembered.
        self.tidy(id);
        let plan = self.plan.clone();
        let allowed_loss =
            allowed_loss(&plan, self.id, &manifest.shape.operators[plan.task(self.id).operator]);
        let mut keys = StoredKeys::new();
        for file in &manifest.tasks[self.id.0].rows {
            for rows in TaskPart::read_rows(store, file).await? {
                let applied = apply_rows(&mut *self.logic, &rows, allowed_loss).and_then(|()| {
                    match allowed_loss {
                        Some(_) => {
                            self.logic.named_table(&rows.table)?.check_keys_apart(&rows, &mut keys)
                        }
                        None => Ok(()),
                    }
                });
                applied.map_err(misfit(store, file))?;
            }
        }
        Ok(())
    }

    /// Checks what the task has taken up within its generation, perhaps from an earlier program.
    pub(super) fn check_resumed(&self) -> Result<()> {
        let (plan, layout) = (&*self.plan, self.plan.task(self.id));
        check_keys(self.logic.has_only_keys_of(layout.part), plan, self.id)?;
        let outboxes = self.channels.outboxes.iter().map(|outbox| outbox.queue());
        for (channel, queue) in outboxes.chain([self.channels.backlog().queue()]).enumerate() {
            let to = layout.outputs.get(channel).map_or(self.id, |link| link.task);
            let receiver = (plan.operator(to), plan.task(to).part);
            queue.runs().try_for_each(|chunk| check_queued(plan, to, receiver, &chunk))?;
        }
        Ok(())
    }

    /// Takes over all but the rows.
    async fn restore(
        &mut self,
        store: &dyn Store,
        from: &Ancestry<'_>,
        published: bool,
    ) -> Result<()> {
        let (me, progress) =
            (self.plan.task(self.id).part, |task: usize| &from.manifest.tasks[task].progress);
        let all = from.layout.ranges[from.index].clone();
        let counted = all.filter(|&task| me.owns(from.layout.tasks[task].part.index()));
        self.counters = counted.map(|task| progress(task).counters).sum();
        // Those timers are set again, and may yet fire.
        self.counters.unfired_timers = 0;
        self.now = from.tasks.iter().map(|&task| progress(task).now).fold(self.now, Ord::max);
        self.logic.restart(published, from.operator.signature.as_ref());
        self.restore_steps(from)?;
        for &task in &from.tasks {
            self.restore_elements(store, from, task).await?;
        }
        Ok(())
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
            let is_lost = link.is_mail && Bug::LostMessage.is_planted();
            if sender.stored_channels.contains(&link.channel) && !is_lost {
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
        for floor in floors {
            self.clock.observe(usize::MAX, floor);
        }

        let me = self.plan.task(self.id).part;
        for (channel, queue) in queues {
            let mut as_floors = |mark| floors_after(clock.as_mut(), channel, mark);
            for chunk in queue.runs() {
                let chunk = self.upgrade(chunk, from, old.part)?;
                let keep = |group| keeps(me, old.part, keyed, group);
                let chunk = (self.plan.head(self.id).wire.sift)(&chunk, &keep, &mut as_floors)?;
                self.add_to_backlog(chunk, from.alike);
            }
        }
        Ok(())
    }

    /// Records that were queued for `part` of the old operator, as they are under today's types.
    fn upgrade(&self, chunk: Chunk, from: &Ancestry<'_>, part: Part) -> Result<Chunk> {
        let has_keys = matches!(from.operator.role, Role::Operator | Role::Async);
        let chunk = from
            .migration
            .iter()
            .try_fold(chunk, |chunk, it| it.apply_to_input(chunk, has_keys))?;
        let part = if from.has_new_keys() { Part::new(0, 1) } else { part };
        check_queued(&self.plan, self.id, (from.operator, part), &chunk).map(|()| chunk)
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
