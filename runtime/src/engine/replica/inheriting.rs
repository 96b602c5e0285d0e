//! The rows that a task of a new generation has from those of an earlier one.
//!
//! They can be loaded while the earlier one still runs. Each later checkpoint then only adds its
//! increments, so what is left to do after the last does not grow with the state.

use std::sync::Arc;

use standfast_replication::{CheckpointId, Probe, TaskId};

use super::handover::{Chosen, Offer};

use crate::base::codec::AllowedLoss;
use crate::base::data::{KEY_GROUPS, Part};
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::dataflow::logic::Logic;
use crate::dataflow::migration::{MigratedKeys, Migration};
use crate::dataflow::operator::REQUEST_KEYS_TABLE;
use crate::dataflow::shape::{Layout, OperatorShape, Role};
use crate::dataflow::state::{Rows, Share, StoredKeys};
use crate::engine::store::{Manifest, Store, TaskPart};
use crate::engine::task::{Heritage, Task, allowed_loss, apply_rows, check_keys};

/// A checkpoint of an earlier generation, seen from one new task.
pub(super) struct Ancestry<'a> {
    pub(super) manifest: &'a Manifest,
    pub(super) layout: Layout,
    pub(super) index: usize,
    pub(super) operator: &'a OperatorShape,
    pub(super) migration: Option<Migration>,
    /// The old tasks that the new one has anything from.
    pub(super) tasks: Vec<usize>,
    /// Whether it is simply the successor of one of them.
    pub(super) alike: bool,
}

impl<'a> Ancestry<'a> {
    /// A new operator has none.
    pub(super) fn of(plan: &'a Plan, id: TaskId, manifest: &'a Manifest) -> Option<Self> {
        let (name, me) = (&plan.operator(id).name, plan.task(id).part);
        let index = manifest.shape.find(name)?;
        let (layout, operator) = (Layout::new(&manifest.shape), &manifest.shape.operators[index]);
        let migration = plan
            .graph
            .migrations
            .get(name)
            .and_then(|all| Migration::since(all, operator.state_version));
        let mut ancestry =
            Self { manifest, layout, index, operator, migration, tasks: Vec::new(), alike: false };
        ancestry.alike = operator.parallelism == me.count() && !ancestry.has_new_keys();
        let inherits = |&task: &usize| {
            let part = ancestry.layout.tasks[task].part;
            let (theirs, ours) = (part.groups(), me.groups());
            let overlaps = theirs.start < ours.end && ours.start < theirs.end;
            if ancestry.alike {
                part == me
            } else {
                !ancestry.keeps_groups() || overlaps || part.owns(me.index())
            }
        };
        ancestry.tasks = ancestry.layout.ranges[index].clone().filter(inherits).collect();
        Some(ancestry)
    }

    pub(super) fn has_new_keys(&self) -> bool {
        self.migration.as_ref().is_some_and(|it| it.keys.is_some())
    }

    fn is_by_key(&self) -> bool {
        self.operator.role == Role::Operator && self.operator.is_keyed()
    }

    fn keeps_groups(&self) -> bool {
        self.is_by_key() && !self.has_new_keys()
    }
}

struct Predecessor {
    part: Part,
    /// The rows that have to wait for `adopt`. Without it, all go straight to the task.
    rest: Option<Box<dyn Logic>>,
    last_file: Option<String>,
    /// The tables whose runs the task shares, and the last checkpoint whose files add nothing to those.
    shared: (Vec<&'static str>, CheckpointId),
    keys: StoredKeys,
}

pub(super) struct Inheritance {
    task: Box<Task>,
    old: Vec<Predecessor>,
    /// Whether every key is in the group that it was stored in, so that rows by key need not wait.
    are_in_place: bool,
    migrated: MigratedKeys,
    /// What old tasks have on this process's disk, for its first load.
    pub(super) offers: Chosen,
}

impl Inheritance {
    pub(super) fn new(plan: Arc<Plan>, id: TaskId, job: u64) -> Self {
        let mut task = Box::new(Task::new(plan, id, job));
        // What it loads counts as written before the first checkpoint, and no later one needs its deletions.
        task.tidy(CheckpointId(1));
        let (migrated, offers) = (MigratedKeys::new(), Chosen::default());
        Self { task, old: Vec::new(), are_in_place: true, migrated, offers }
    }

    pub(super) fn id(&self) -> TaskId {
        self.task.id
    }

    pub(super) fn has_begun(&self) -> bool {
        !self.old.is_empty()
    }

    /// Comes up to `manifest`. It starts again if that does not go on from what it has.
    pub(super) async fn follow(&mut self, store: &dyn Store, manifest: &Manifest) -> Result<()> {
        let (plan, id, job) = (self.task.plan.clone(), self.task.id, self.task.job);
        let mut offers = std::mem::take(&mut self.offers);
        let Some(from) = Ancestry::of(&plan, id, manifest) else { return Ok(()) };
        for table in from.migration.iter().flat_map(|it| &it.named) {
            self.task
                .logic
                .named_table(table)
                .map_err(|error| error.within("a migration would do nothing"))?;
        }
        loop {
            let outcome = self.extend(store, &from, std::mem::take(&mut offers)).await;
            self.task.fault().cloned().map_or(Ok(()), Err)?;
            if outcome? {
                return Ok(());
            }
            *self = Self { are_in_place: self.are_in_place, ..Self::new(plan.clone(), id, job) };
        }
    }

    /// Returns whether it could.
    async fn extend(
        &mut self,
        store: &dyn Store,
        from: &Ancestry<'_>,
        (copy, offers): Chosen,
    ) -> Result<bool> {
        let (plan, parts) =
            (self.task.plan.clone(), from.tasks.iter().map(|&it| from.layout.tasks[it].part));
        if self.old.is_empty() {
            self.old = parts.map(|part| self.predecessor(part, from)).collect();
            for (index, &task) in from.tasks.iter().enumerate() {
                offers
                    .get(&TaskId(task))
                    .map_or(Ok(()), |offer| self.share_runs(index, (copy, offer), from))?;
            }
        } else if !parts.eq(self.old.iter().map(|old| old.part)) {
            return Ok(false);
        }
        for (index, &task) in from.tasks.iter().enumerate() {
            let files = &from.manifest.tasks[task].rows;
            let known = self.old[index]
                .last_file
                .as_ref()
                .map(|last| files.iter().position(|it| it == last));
            let Some(first) = known.map_or(Some(0), |known| Some(known? + 1)) else {
                return Ok(false);
            };
            for file in &files[first..] {
                let (shared, since) = &self.old[index].shared;
                let mut all = TaskPart::read_rows(store, file).await?;
                all.retain(|rows| {
                    !(shared.contains(&&*rows.table) && TaskPart::is_up_to(file, *since))
                });
                for rows in all {
                    let allowed_loss = allowed_loss(&plan, self.task.id, from.operator);
                    if !self.take(rows, index, from, allowed_loss).map_err(misfit(store, file))? {
                        self.are_in_place = false;
                        return Ok(false);
                    }
                }
                self.old[index].last_file = Some(file.clone());
            }
        }
        Ok(true)
    }

    fn predecessor(&self, part: Part, from: &Ancestry<'_>) -> Predecessor {
        let rest = (!from.alike || from.is_by_key()).then(|| {
            let (mut logic, _) = self.task.plan.build(self.task.id, self.task.job);
            if let Some(disk) = &self.task.disk {
                logic.attach(disk);
            }
            logic
        });
        Predecessor {
            part,
            rest,
            last_file: None,
            shared: Default::default(),
            keys: StoredKeys::new(),
        }
    }

    /// Whether the task reads the old one's rows by key just as that did.
    fn is_like(&self, from: &Ancestry<'_>) -> bool {
        let (plan, id) = (&self.task.plan, self.task.id);
        (from.is_by_key() && self.are_in_place && from.migration.is_none())
            && from.manifest.shape.program == plan.shape.program
            && allowed_loss(plan, id, from.operator).is_none()
            && from.operator.signature.as_ref() == Some(&plan.head(id).signature)
            && (plan.operator(id).is_keyed(), plan.operator(id).is_actor)
                == (true, from.operator.is_actor)
    }

    /// Takes its share of what a predecessor has on disk, if the checkpoint has every increment since.
    fn share_runs(
        &mut self,
        index: usize,
        (copy, offer): (usize, &Offer),
        from: &Ancestry<'_>,
    ) -> Result<()> {
        let files = &from.manifest.tasks[from.tasks[index]].rows;
        let fits = self.is_like(from)
            && from.manifest.origin.as_ref().is_some_and(|it| it.generation == offer.generation)
            && offer.keep_request_keys == self.task.plan.config.keep_request_keys
            && files.first().is_some_and(|first| TaskPart::is_up_to(first, offer.since));
        let (task, old) = (&mut *self.task, &mut self.old[index]);
        let share =
            Share { theirs: old.part.groups(), ours: task.plan.task(task.id).part.groups() };
        for (name, runs) in offer.tables.iter().filter(|_| fits) {
            if task.logic.named_table(name)?.share_runs(runs, &share) {
                Probe::RunsShared.hit();
                old.shared.0.push(name);
                old.shared.1 = offer.since;
                task.lineage = Some(copy);
                // The checkpoint has the deletions in those runs, so a merge may drop them.
                task.tidy(offer.until.next());
            }
        }
        Ok(())
    }

    /// Returns false if they turn out not to be in place.
    fn take(
        &mut self,
        mut rows: Rows,
        index: usize,
        from: &Ancestry<'_>,
        allowed_loss: Option<AllowedLoss<'_>>,
    ) -> Result<bool> {
        let (Task { plan, id, logic, .. }, old) = (&mut *self.task, &mut self.old[index]);
        if from.has_new_keys() && rows.table == REQUEST_KEYS_TABLE {
            return check_forgettable(plan, &from.operator.name).map(|()| true);
        }
        let is_by_key = logic.named_table(&rows.table)?.is_by_key();
        from.migration
            .iter()
            .try_for_each(|it| it.apply_to_rows(&mut rows, is_by_key, &mut self.migrated))?;
        let is_direct = is_by_key && from.is_by_key() && self.are_in_place;
        let logic = old.rest.as_mut().filter(|_| !is_direct).unwrap_or(logic);
        if let Some(allowed_loss) = allowed_loss {
            let table = logic.named_table(&rows.table)?;
            table.check_fit(&rows, allowed_loss)?;
            table.check_keys_apart(&rows, &mut old.keys)?;
        }
        let theirs = if from.has_new_keys() { 0..KEY_GROUPS } else { old.part.groups() };
        let share = Share { theirs, ours: plan.task(*id).part.groups() };
        match is_direct {
            true => logic.named_table(&rows.table)?.apply_share(&rows, &share),
            false => apply_rows(&mut **logic, &rows, None).map(|()| true),
        }
    }

    /// Has the task's first checkpoint build on the files that it has loaded, if it would write the same.
    pub(super) fn keep_files(
        &mut self,
        from: &Ancestry<'_>,
        checkpoint: CheckpointId,
    ) -> Result<()> {
        let is_same = from.alike && self.is_like(from);
        let (task, [old], &[old_task]) = (&mut *self.task, &mut self.old[..], &from.tasks[..])
        else {
            return Ok(());
        };
        let part = &from.manifest.tasks[old_task];
        let Some((chain, rest)) = part.chain.zip(old.rest.as_mut()).filter(|_| is_same) else {
            return Ok(());
        };
        task.heritage = Some(Heritage { checkpoint, files: part.rows.clone(), chain });
        // Whatever it changes from here on is in that checkpoint. It may adopt the other rows under new keys.
        task.logic.each_table(|table| table.begin_entry(checkpoint, false));
        let mut others = Vec::new();
        rest.each_table(|table| others.extend(table.rows_in_memory()));
        others.iter().try_for_each(|rows| task.logic.named_table(&rows.table)?.bury(rows))
    }

    /// The task, with all its rows.
    pub(super) fn into_task(self, from: Option<&Ancestry<'_>>) -> Result<Box<Task>> {
        let Self { mut task, old, .. } = self;
        for Predecessor { part, rest, .. } in
            old.iter().filter(|_| !from.is_some_and(Ancestry::has_new_keys))
        {
            let are_in_place = rest.as_ref().unwrap_or(&task.logic).has_only_keys_of(*part);
            check_keys(are_in_place, &task.plan, task.id)?;
        }
        let old: Vec<_> = old.into_iter().filter_map(|old| Some((old.part, old.rest?))).collect();
        let adopted = if old.is_empty() { Ok(()) } else { task.logic.adopt(old) };
        task.fault().cloned().map_or(adopted, Err).map(|()| task)
    }
}

fn check_forgettable(plan: &Plan, service: &str) -> Result<()> {
    let setting = format!("{service}.request-keys");
    if !plan.config.drop_state.contains(&setting) {
        fail!(
            Incompatible,
            "request keys cannot follow a migration of keys, so a retry would be handled again; to \
             accept that, name `{setting}` in `checkpoint.drop_state`"
        );
    }
    Ok(())
}

/// Explains an error in applying the rows of `file`.
pub(super) fn misfit(store: &dyn Store, file: &str) -> impl FnOnce(Error) -> Error {
    move |error| {
        let cure = match error.kind() {
            ErrorKind::Encoding => " (give new fields a serde default, or declare a migration)",
            _ => "",
        };
        error.within(format_args!(
            "its stored state in {} does not fit the code{cure}",
            store.locate(file)
        ))
    }
}
