//! Deciding how a job starts from what its store holds, or why it must not.

use std::sync::Arc;

use standfast_replication::{Placement, Seat};

use crate::base::config::Commit;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::dataflow::shape::{Layout, OperatorShape, Role, Shape};
use crate::engine::store::{Manifest, Saved, Savepoint, Store};

/// What a coordinator may do if others could do the same.
#[derive(Clone)]
pub struct Mandate {
    /// Whether a replica is running, or will be once it hears of the record. If any is, the
    /// coordinator takes over.
    pub is_alive: Arc<dyn Fn(Seat) -> bool + Send + Sync>,
    /// Whether it may start the job from the store, if none is.
    pub may_restart: bool,
    /// Whether it may start a job that has never run.
    pub may_found: bool,
    /// Where it is to move replicas, if its hosts are the nodes of a cluster.
    pub placement: Option<Placement>,
}

impl std::fmt::Debug for Mandate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Mandate")
    }
}

/// How the stored generation relates to the one that will run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    /// A new generation, from the latest checkpoint.
    Begin,
    /// The same generation: every task takes up its journal.
    Resume,
    /// The same generation, which is still running.
    TakeOver,
}

pub(super) struct Opened {
    pub(super) saved: Saved,
    pub(super) start: Start,
    /// The plan to run first. It has the old shape if what is stored can be read in no other.
    pub(super) plan: Arc<Plan>,
}

/// `None` means that the mandate does not reach so far.
pub(super) async fn open(
    store: &dyn Store,
    wanted: Arc<Plan>,
    writer: u64,
    mandate: Option<Mandate>,
) -> Result<Option<Opened>> {
    let config = &wanted.config;
    let mut saved =
        Saved::read_or_rebuild(store, config.rebuild_from).await?.unwrap_or_else(|| Saved {
            version: 0,
            job: writer,
            name: wanted.graph.name.clone(),
            writer,
            shape: wanted.shape.clone(),
            restored: None,
            displaced: None,
            record: Arc::default(),
        });
    saved.writer = writer;
    if saved.name != wanted.graph.name {
        let (ours, theirs) = (&wanted.graph.name, &saved.name);
        fail!(Incompatible, "the store belongs to the job `{theirs}`, not to `{ours}`");
    }
    let old_plan = wanted.in_shape(&saved.shape).map(Arc::new);
    if let Some(Mandate { is_alive, may_restart, may_found, .. }) = mandate {
        let running = saved.record.seats().any(|(_, seat)| is_alive(seat));
        if let Some(plan) = old_plan.clone().filter(|_| running) {
            return Ok(Some(Opened { saved, start: Start::TakeOver, plan }));
        }
        if !may_restart || (saved.version == 0 && !may_found) {
            return Ok(None);
        }
    }
    if let Some((restored, completed)) = saved.displaced.take() {
        saved.restored = restored;
        Arc::make_mut(&mut saved.record).completed = completed;
    }
    let interrupted = saved.record.settled && !saved.record.stopped;
    let savepoint = config.restore.as_ref().filter(|_| config.restore != saved.restored);
    if let Some(name) = config.restore.as_ref().filter(|_| savepoint.is_none()) {
        let name = Savepoint::without_tag(name);
        tracing::warn!(
            "the savepoint `{name}` was restored before, so the job goes on from its latest \
             checkpoint; to go back again, add a new tag, as in `{name}#2`"
        );
    }
    match (savepoint, old_plan) {
        (None, Some(plan)) if interrupted && saved.record.is_journaled() => {
            check_signatures(&saved.shape, &wanted.shape)?;
            check_expiries(&saved.shape, &wanted.shape)?;
            return Ok(Some(Opened { saved, start: Start::Resume, plan }));
        }
        (Some(_), _) if interrupted && saved.record.is_journaled() && !config.accept_rollback => {
            fail!(
                Incompatible,
                "the last run was cut short, and a savepoint would drop its journals; set \
             `output.accept_rollback` to go on"
            )
        }
        (Some(_), _) if saved.shape.answers && !config.accept_rollback => fail!(
            Incompatible,
            "a savepoint would take back answers that were given since, and forget their request \
             keys; set `output.accept_rollback` to go on"
        ),
        _ if !interrupted || config.accept_rollback => {}
        _ if saved.record.is_journaled() => fail!(
            Incompatible,
            "the last run was cut short, and its journals need the job's old graph; run that and \
             stop it, or set `output.accept_rollback` to go back to the last checkpoint"
        ),
        _ if saved.shape.answers => fail!(
            Incompatible,
            "the last run was cut short, and there is no journal to go on from (see \
             `replication.journal`), so its checkpoint may take back answers that were given; set \
             `output.accept_rollback` to go on"
        ),
        _ if saved.shape.commit == Commit::Replicated => fail!(
            Incompatible,
            "the last run was cut short with `commit = \"replicated\"`, so going back to its \
             checkpoint may repeat or contradict published output; set `output.accept_rollback` \
             to go on"
        ),
        _ => {}
    }
    if let Some(name) = savepoint {
        let checkpoint = Savepoint::find(store, Savepoint::without_tag(name)).await?;
        let completed = &mut Arc::make_mut(&mut saved.record).completed;
        let before = std::mem::replace(completed, vec![checkpoint]);
        saved.displaced = Some((saved.restored.replace(name.clone()), before));
    }
    let plan = match saved.record.latest() {
        Some(latest) => fit(&Manifest::read(store, latest.id).await?, wanted)?,
        None => wanted,
    };
    Ok(Some(Opened { saved, start: Start::Begin, plan }))
}

/// The plan in which `manifest` can be restored.
fn fit(manifest: &Manifest, wanted: Arc<Plan>) -> Result<Arc<Plan>> {
    let (old, new) = (&manifest.shape, &wanted.shape);
    let layout = Layout::new(old);
    if layout.tasks.len() != manifest.tasks.len() {
        fail!(Corrupt, "the checkpoint does not have one part for each task");
    }
    for index in 0..old.operators.len() {
        check_operator(manifest, &layout, index, &wanted).map_err(|reason| {
            Error::new(ErrorKind::Incompatible, reason).in_operator(&old.operators[index].name)
        })?;
    }
    check_signatures(old, new)?;
    if !manifest.tasks.iter().any(|part| part.suspended) || new == old {
        return Ok(wanted);
    }
    match wanted.in_shape(old) {
        Some(plan) => Ok(Arc::new(plan)),
        None => fail!(
            Incompatible,
            "the checkpoint was taken in the middle of a `flat_map`, so it needs the job's old \
             graph; run that until its input is worked off, and stop it"
        ),
    }
}

fn check_signatures(old: &Shape, new: &Shape) -> Result<()> {
    let conflict = |old: &OperatorShape| {
        let new = new.operators[new.find(&old.name)?].signature.as_ref()?;
        let conflict = new.conflict_with(old.signature.as_ref()?)?;
        let message = format!(
            "{conflict}; undo that, or to start it empty give it a new name, and put the old one \
             in `checkpoint.drop_state`"
        );
        Some(Error::new(ErrorKind::Incompatible, message).in_operator(&old.name))
    };
    old.operators.iter().find_map(conflict).map_or(Ok(()), Err)
}

/// A generation that resumes has its timers as they are, and old ones would fire.
fn check_expiries(old: &Shape, new: &Shape) -> Result<()> {
    let expiry = |it: &OperatorShape| it.signature.as_ref()?.expiry;
    let has_changed = |old: &&OperatorShape| {
        let new = new.find(&old.name).and_then(|index| expiry(&new.operators[index]));
        expiry(old).zip(new).is_some_and(|(old, new)| old != new)
    };
    let Some(changed) = old.operators.iter().find(has_changed) else { return Ok(()) };
    let message = "the last run was cut short, and its journals need the old `expire`; run with that, and stop the job";
    Err(Error::new(ErrorKind::Incompatible, message).in_operator(&changed.name))
}

fn check_operator(
    manifest: &Manifest,
    layout: &Layout,
    index: usize,
    wanted: &Plan,
) -> Result<(), String> {
    let (shape, old) = (&manifest.shape, &manifest.shape.operators[index]);
    let is_dropped = |name: &str| {
        wanted.shape.find(name).is_none() && wanted.config.drop_state.iter().any(|it| it == name)
    };
    for task in layout.ranges[index].clone() {
        let (part, outputs) = (&manifest.tasks[task], &layout.tasks[task].outputs);
        for link in part.stored_channels.iter().filter_map(|&channel| outputs.get(channel)) {
            let to = layout.tasks[link.task.0].operator;
            let name = &shape.operators[to].name;
            if !wanted.shape.has_edge(shape, to, link.edge) && !is_dropped(name) {
                return Err(format!(
                    "the checkpoint holds records on its edge to `{name}`, which the job no longer \
                     has; let the old job work them off, and stop it"
                ));
            }
        }
    }
    let Some(new) = wanted.shape.find(&old.name).map(|new| &wanted.shape.operators[new]) else {
        let holds = |task: usize| manifest.tasks[task].in_flight.is_some();
        let stateless = old.role == Role::Relay && !layout.ranges[index].clone().any(holds);
        return (stateless || is_dropped(&old.name)).then_some(()).ok_or_else(|| {
            "the checkpoint holds its state, but the job has no such operator; to drop the state, \
             name it in `checkpoint.drop_state`"
                .to_owned()
        });
    };
    if (new.role, new.is_keyed()) != (old.role, old.is_keyed()) {
        return Err(
            "the checkpoint holds the state of another kind of operator by this name".into()
        );
    }
    let migrations = wanted.graph.migrations.get(&old.name);
    let version = old.state_version;
    if version != new.state_version && migrations.is_none_or(|all| !all.contains_key(&version)) {
        return Err(format!("its state has version {version}, and no migration reads that"));
    }
    Ok(())
}
