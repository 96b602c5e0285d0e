//! Deciding how a job starts from what its store holds, or why it must not.

use std::collections::BTreeSet;
use std::sync::Arc;

use standfast_replication::{HostId, JournalPlace, Placement, Seat, TaskId};

use super::wanted::{Reader, reconcile};
use crate::base::config::Commit;
use crate::base::error::{Error, ErrorKind, Result, fail};
use crate::dataflow::graph::Plan;
use crate::dataflow::migration::Migration;
use crate::dataflow::shape::{ChannelEnd, Layout, OperatorShape, Role, Shape};
use crate::engine::store::{Journal, Manifest, Saved, Savepoint, Store};

/// What a coordinator may do if others could do the same.
#[derive(Clone)]
pub struct Authority {
    /// Whether a replica is running, or will be once it hears of the record. If any is, the
    /// coordinator takes over.
    pub is_alive: Arc<dyn Fn(Seat) -> bool + Send + Sync>,
    /// Whether it may start the job from the store, if none is.
    pub may_restart: bool,
    /// Whether it may start a job that has never run.
    pub may_found: bool,
    /// Present if its hosts are the nodes of a cluster.
    pub cluster: Option<ClusterView>,
}

/// What a node knows of its cluster when it bids.
#[derive(Clone, Debug)]
pub struct ClusterView {
    pub(crate) me: HostId,
    pub(crate) placement: Placement,
    /// The versions of the program that nodes have.
    pub(crate) versions: BTreeSet<u32>,
}

impl std::fmt::Debug for Authority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Authority")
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
    pub(super) wanted: Arc<Plan>,
    /// The plan to return to, if the first is that of a change that has yet to prove itself.
    pub(super) before: Option<Arc<Plan>>,
    pub(super) warning: Option<String>,
}

/// `None` means that the authority does not reach so far.
pub(super) async fn open(
    store: &dyn Store,
    own: Arc<Plan>,
    writer: u64,
    authority: Option<Authority>,
) -> Result<Option<Opened>> {
    let has_replicas = |saved: &Saved| {
        let mut seats = saved.record.seats();
        authority.as_ref().is_some_and(|it| seats.any(|(_, seat)| (it.is_alive)(seat)))
    };
    let saved = match Saved::read_unless_stopped(store).await?.filter(has_replicas) {
        Some(saved) => Some(saved),
        None => Saved::read_or_rebuild(store, own.config.rebuild_from).await?,
    };
    let mut saved =
        saved.unwrap_or_else(|| Saved::new(writer, own.graph.name.clone(), own.shape.clone()));
    saved.writer = writer;
    saved.check_name(&own.graph.name)?;
    let cluster = authority.as_ref().and_then(|authority| authority.cluster.clone());
    let is_running = has_replicas(&saved);
    if !is_running {
        saved = Saved { writer, ..saved.unless_outdated(store, own.config.rebuild_from).await? };
    }
    let reader = match &cluster {
        Some(cluster) => Reader::Node(cluster.me),
        None if is_running => Reader::Carrying,
        None => Reader::Starting,
    };
    let mut stored = saved.wanted.clone();
    let (wanted, warning) = reconcile(own.clone(), &mut stored, reader);
    // The settings of another version must not outlast it, should it be refused.
    if cluster.is_none() || saved.shape.program == own.version() {
        saved.wanted = stored;
    }
    // What is stored has the settings that it ran under, unless those were each node's own.
    let plan_of = |shape: &Shape| own.of_generation(shape).map(Arc::new);
    if let Some(plan) = plan_of(&saved.shape).filter(|_| is_running) {
        let before = saved.fallback.as_ref().and_then(plan_of);
        return Ok(Some(Opened { saved, start: Start::TakeOver, plan, wanted, before, warning }));
    }
    let is_new = saved.version == 0 || saved.record.generation.0 == 0;
    if authority.is_some_and(|it| !it.may_restart || (is_new && !it.may_found)) {
        return Ok(None);
    }
    let proven = saved.fallback.take().unwrap_or_else(|| saved.shape.clone());
    let has = |version| cluster.as_ref().is_some_and(|it| it.versions.contains(&version));
    // While nodes have the program that ran last, it runs on, and a newer one takes over as ever.
    let first = plan_of(&proven).filter(|_| proven.program != own.version() && has(proven.program));
    let (start, plan) = start(
        store,
        &mut saved,
        first.as_ref().unwrap_or(&wanted),
        proven.program,
        cluster.is_some(),
    )
    .await?;
    // Stored settings that do not fit the state must not keep a cluster from starting.
    let is_unproven = start == Start::Begin
        && saved.wanted.is_some()
        && cluster.is_some()
        && plan.shape != proven;
    let before =
        plan_of(&proven).filter(|it| is_unproven && it.shape.program == plan.shape.program);
    saved.fallback = before.as_ref().map(|it| it.shape.clone());
    Ok(Some(Opened { saved, start, plan, wanted, before, warning }))
}

/// How a job of which nothing runs begins, and in which plan. Version `last` has run it before.
async fn start(
    store: &dyn Store,
    saved: &mut Saved,
    wanted: &Arc<Plan>,
    last: u32,
    is_clustered: bool,
) -> Result<(Start, Arc<Plan>)> {
    let (config, is_foreign) = (&wanted.config, wanted.shape.program != wanted.version());
    let old_plan =
        if is_foreign { Some(wanted.clone()) } else { wanted.in_shape(&saved.shape).map(Arc::new) };
    if let Some((restored, completed)) = saved.displaced.take() {
        saved.restored = restored;
        Arc::make_mut(&mut saved.record).completed = completed;
    }
    let interrupted = saved.record.settled && !saved.record.stopped;
    let savepoint =
        config.restore.as_ref().filter(|_| config.restore != saved.restored && !is_foreign);
    if savepoint.is_none() {
        check_version(last, wanted)?;
    }
    if let Some(name) = config.restore.as_ref().filter(|_| config.restore == saved.restored) {
        let name = Savepoint::without_tag(name);
        tracing::warn!(
            "the savepoint `{name}` was restored before, so the job goes on from its latest \
             checkpoint; to go back again, add a new tag, as in `{name}#2`"
        );
    }
    let mut has_journals = interrupted && saved.record.is_journaled();
    if has_journals && savepoint.is_none() {
        match check_journals(store, saved, is_clustered).await {
            Err(error) if error.kind() == ErrorKind::Corrupt && config.accept_rollback => {
                tracing::warn!(%error, "the job goes back to its last checkpoint");
                has_journals = false;
            }
            outcome => outcome?,
        }
    }
    match (savepoint, old_plan) {
        (None, Some(plan)) if has_journals => {
            check_signatures(&saved.shape, &wanted.shape)?;
            check_expiries(&saved.shape, &wanted.shape)?;
            return Ok((Start::Resume, plan));
        }
        (Some(_), _) if interrupted && saved.record.is_journaled() && !config.accept_rollback => {
            fail!(
                Incompatible,
                "the last run was cut short, and a savepoint would drop its journals; set \
             `output.accept_rollback` to go on"
            )
        }
        (Some(_), _)
            if saved.shape.answers && saved.record.generation.0 > 0 && !config.accept_rollback =>
        {
            fail!(
                Incompatible,
                "a savepoint would take back answers that were given since, and forget their request \
             keys; set `output.accept_rollback` to go on"
            )
        }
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
    let plan = match saved.record.latest().filter(|_| !is_foreign) {
        Some(latest) => fit(&Manifest::read(store, latest.id).await?, wanted.clone())?,
        None => wanted.clone(),
    };
    Ok((Start::Begin, plan))
}

/// Fails unless every task's journal reaches back to the latest checkpoint.
async fn check_journals(store: &dyn Store, saved: &Saved, is_clustered: bool) -> Result<()> {
    let record = &saved.record;
    let mut copies = record.tasks.iter().flat_map(|task| &task.copies);
    // The supervisor looks for those that are on the disks of nodes.
    let on_disk = match store.log().filter(|_| !is_clustered) {
        _ if record.journals != JournalPlace::OneDisk => Ok(()),
        Some(log) => copies.try_for_each(|copy| log.check_has(saved.job, copy.stream)),
        None if copies.next().is_none() => Ok(()),
        None => Err(Error::new(
            ErrorKind::Corrupt,
            "the journal is on the disk of the one process that ran last",
        )),
    };
    if let Err(error) = on_disk {
        fail!(
            Corrupt,
            "{error}, and with it what the job has done since its last checkpoint; start one process with \
         that journal, or set `output.accept_rollback` to start from that checkpoint"
        );
    }
    let parts = match record.latest_own() {
        Some(id) => Manifest::read(store, id).await?.tasks,
        None => Vec::new(),
    };
    for task in
        (0..record.tasks.len()).map(TaskId).filter(|it| record.tasks[it.0].has_store_journal())
    {
        let from = parts.get(task.0).map_or(0, |part| part.journal_from);
        Journal::check_present(store, (task, record.fence(task)), from).await?;
    }
    Ok(())
}

/// An older program would drop what it does not know of.
fn check_version(stored: u32, plan: &Plan) -> Result<()> {
    let own = plan.shape.program;
    if stored > own {
        fail!(
            Incompatible,
            "the state was written by version {stored} of the program, and this is the older version \
             {own}; to go back, give the old code a higher `Job::version`, or restore a savepoint of its own"
        );
    }
    Ok(())
}

/// The plan in which `manifest` can be restored.
pub(super) fn fit(manifest: &Manifest, wanted: Arc<Plan>) -> Result<Arc<Plan>> {
    let (old, new) = (&manifest.shape, &wanted.shape);
    check_version(old.program, &wanted)?;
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
    let is_actor = old.is_actor || (new.is_actor && old.may_become_actor());
    if (new.role, new.is_keyed(), new.is_actor) != (old.role, old.is_keyed(), is_actor) {
        return Err(
            "the checkpoint holds the state of another kind of operator by this name".into()
        );
    }
    let migrations = wanted.graph.migrations.get(&old.name);
    let version = old.state_version;
    if version != new.state_version && migrations.is_none_or(|all| !all.contains_key(&version)) {
        return Err(format!("its state has version {version}, and no migration reads that"));
    }
    // Its tasks then stand at different times, and a key that moves would meet another.
    let is_queued = |task: usize| {
        let from =
            |link: &ChannelEnd| manifest.tasks[link.task.0].stored_channels.contains(&link.channel);
        manifest.tasks[task].in_flight.is_some() || layout.tasks[task].inputs.iter().any(from)
    };
    let moves_keys = migrations
        .and_then(|all| Migration::since(all, version))
        .is_some_and(|it| it.keys.is_some());
    if moves_keys && wanted.graph.timed && layout.ranges[index].clone().any(is_queued) {
        return Err("the checkpoint holds queued records, so its keys cannot be migrated in event time; let the \
                    old job work them off, and stop it".into());
    }
    Ok(())
}
