//! What the simulator in `standfast-chaos` needs in order to drive the production code, and
//! what the `standfast` command needs.
//!
//! **None of this is offered.** Any release may change any of it.

use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use standfast_replication::{Completed, Fence, Position};

pub use crate::api::router_cell::Transport;
pub use crate::base::codec::Packet;
use crate::base::error::{Result, fail, suggest};
pub use crate::base::sync::Signal;
use crate::dataflow::graph::{Asked, Vertex};
pub use crate::dataflow::graph::{Graph, Plan};
pub use crate::dataflow::logic::Counters;
use crate::dataflow::operator::Function;
pub use crate::dataflow::request::{Fetched, NewRequest, Operation, Read, Request, Response};
use crate::dataflow::shape::Role;
pub use crate::dataflow::state::{BlockStore, MemoryBudget, Sizes, StateDisk};
use crate::driver::Timeout;
#[cfg(feature = "cli")]
pub use crate::driver::control::{Instruction, Reply};
#[cfg(feature = "cli")]
pub use crate::driver::{Archive, Console, Listed, back_up, restore};
pub use crate::engine::coordinator::{
    Authority, Coordinator, CoordinatorEffect, CoordinatorInput, Fault, JobRequest, StoreReply,
};
pub use crate::engine::node::{
    Member, Miss, Node, NodeEffect, NodeInput, NodeMessage, NodeReply, NodeSetup,
};
pub use crate::engine::open_requests::{OpenRequests, RequestEffects, Waiter};
pub use crate::engine::replica::{
    Call, Deployment, Envelope, Message, Notification, Replica, ReplicaEffects, ReplicaInput,
    ReplicaReply, Worked,
};
#[cfg(feature = "cli")]
pub use crate::engine::store::Copied;
pub use crate::engine::store::{
    Disk, Folder, LogDisk, Memory, NodeLog, Registry, SharedStore, Store, StoreFuture, record_in,
    verify, with_log,
};
pub use crate::engine::task::{JobRig, Pace, Rig};
use crate::{
    AsyncCall, BatchId, Config, Data, Failure, Job, Part, Records, Recovery, Report, Running, Sink,
    Source,
};

/// The graph that `job` has built.
pub fn graph(job: Job) -> Graph {
    job.take_graph()
}

/// The same, with the job's handles working through `transport`. The future ends when its actors are idle.
pub fn graph_with(job: Job, transport: Transport) -> (Graph, BoxFuture<'static, ()>) {
    let (router, graph) = (job.router().clone(), job.take_graph());
    router.divert(transport);
    let actors = graph.vertices.iter().filter(|it| it.is_actor).map(|it| it.name.as_str().into());
    let actors: Vec<_> = actors.collect();
    (graph, Box::pin(async move { while router.until_idle(&actors).await.is_err() {} }))
}

/// Asks a job that runs on real threads.
pub async fn ask(
    job: &crate::Handle,
    operator: Arc<str>,
    request: NewRequest,
    timeout: Option<std::time::Duration>,
) -> Result<Packet> {
    job.router().ask(operator, request, timeout.map_or(Timeout::Never, Timeout::After), true).await
}

/// An error of this kind.
pub fn error(kind: crate::ErrorKind, message: impl std::fmt::Display) -> crate::Error {
    crate::Error::new(kind, message)
}

/// Starts `graph` on real threads, with `store` in place of the one that `config` names.
pub async fn start(graph: Graph, config: Config, store: Option<Arc<dyn Store>>) -> Result<Running> {
    Running::launch(Plan::new(Arc::new(graph), config)?, Vec::new(), Vec::new(), store)?
        .0
        .started()
        .await
}

/// Checks settings as far as that is possible without a job.
pub fn check(config: &Config) -> Result<()> {
    config.check()?;
    config.check_store()?;
    config.check_modes()
}

/// What a node that is asked to reconfigure sends its supervisor.
pub fn retune(plan: &Plan) -> JobRequest {
    JobRequest::Retune(Box::new(plan.config.tuning()))
}

/// Whether the two have the same settings, of those that are the whole job's.
pub fn are_tuned_alike(one: &Plan, other: &Plan) -> bool {
    one.config.tuning() == other.config.tuning()
}

/// `config` for `graph`, less the overrides of operators that it does not have.
pub fn plan_leniently(graph: Arc<Graph>, mut config: Config) -> Result<Plan> {
    config.operators.retain(|name, _| graph.has(name));
    Plan::new(graph, config)
}

/// The settings of `plan`.
pub fn config_of(plan: &Plan) -> Config {
    plan.config.clone()
}

/// The error of a store or a registry that fails.
pub fn store_error(message: &str) -> crate::Error {
    crate::Error::new(crate::ErrorKind::Store, message)
}

/// The record counts of some tasks.
pub fn report(tasks: impl Iterator<Item = Counters>) -> Report {
    let Counters { records_in, records_out, late, dead_letters, unfired_timers } = tasks.sum();
    Report { records_in, records_out, late, dead_letters, unfired_timers, ..Report::default() }
}

/// To a suite, a reader is a sink like any other.
fn plays(vertex: &Vertex, role: Role) -> bool {
    Some(role) == if vertex.asked == Some(Asked::Output) { Some(Role::Sink) } else { vertex.role() }
}

impl Graph {
    /// Has state that is over the budget go to `disk`.
    pub fn mount(&self, disk: Arc<dyn StateDisk>) {
        self.budget.mount(disk);
    }

    /// Has each handler run from its start after every wait.
    pub fn always_replay(&self) {
        self.directory.lock().always_replays = true;
    }

    /// Puts `fake` in the place of the effects of this name, in tasks that are made from now on.
    pub fn fake_effect<T: Data>(
        &self,
        name: &str,
        fake: impl Fn(AsyncCall) -> Result<T, Failure> + Send + Sync + 'static,
    ) {
        self.directory.lock().fake(name, fake);
    }

    /// The same program, under another version.
    pub fn with_version(&self, version: u32) -> Self {
        Self { version, ..self.clone() }
    }

    /// Whether any part has this name.
    pub fn has(&self, name: &str) -> bool {
        self.vertices.iter().any(|vertex| vertex.name == name)
    }

    /// Whether any part is an actor.
    pub fn has_actors(&self) -> bool {
        self.vertices.iter().any(|vertex| vertex.is_actor)
    }

    /// The version that it states.
    pub fn version(&self) -> u32 {
        self.version
    }

    /// The names of all services and actors.
    pub fn services(&self) -> Vec<String> {
        let services = self.vertices.iter().filter(|it| it.asked == Some(Asked::Requests));
        services.map(|vertex| vertex.name.clone()).collect()
    }

    fn vertex(&mut self, name: &str, role: Role) -> Result<&mut Vertex> {
        let nearest = suggest(name, self.names(role));
        match self.vertices.iter_mut().find(|vertex| vertex.name == name && plays(vertex, role)) {
            Some(vertex) => Ok(vertex),
            None => fail!(Graph, "the job has no {role:?} named `{name}`{nearest}"),
        }
    }

    fn names(&self, role: Role) -> Vec<String> {
        let vertices = self.vertices.iter().filter(|vertex| plays(vertex, role));
        vertices.map(|vertex| vertex.name.clone()).collect()
    }

    fn replace(&mut self, role: Role, new: Vertex) -> Result<()> {
        let old = self.vertex(&new.name, role)?;
        let ((ours, found), (theirs, expected)) = (new.wire.record, old.wire.record);
        if ours != theirs {
            fail!(Graph, "`{}` has records of the type `{expected}`, not `{found}`", old.name);
        }
        let (inputs, discarded) = (old.inputs.clone(), old.discarded);
        *old = Vertex { inputs, discarded, idle_after: old.idle_after, wire: old.wire, ..new };
        Ok(())
    }

    /// The names of all sources and sinks.
    pub fn connectors(&self) -> Vec<String> {
        [self.names(Role::Source), self.names(Role::Sink)].concat()
    }

    /// Puts `source` in the place of the one of this name.
    pub fn swap_source(&mut self, name: &str, source: impl Source) -> Result<()> {
        self.replace(Role::Source, Vertex::source(name, source))
    }

    /// Puts `sink` in the place of the one of this name.
    pub fn swap_sink<T: Data>(&mut self, name: &str, sink: impl Sink<T>) -> Result<()> {
        self.replace(Role::Sink, Vertex::sink(name, &[], sink))
    }

    /// Puts `call` in the place of an async operator's function.
    pub fn swap_call<T: Data, U: Data>(
        &mut self,
        name: &str,
        call: impl Fn(T, AsyncCall) -> BoxFuture<'static, Result<U, Failure>> + Send + Sync + 'static,
    ) -> Result<()> {
        let function = self.vertex(name, Role::Async)?.function.as_ref();
        match function.and_then(|function| function.downcast_ref::<Mutex<Function<T, U>>>()) {
            Some(function) => *function.lock() = Arc::new(call),
            None => fail!(Graph, "`{name}` takes or gives other types than its stub does"),
        }
        Ok(())
    }
}

/// The id that a sink's task would give a batch.
pub fn batch_id(job: u64, task: usize, fence: Fence, first: u64) -> BatchId {
    BatchId { job, task, fence, first: Position(first) }
}

/// Records for a sink, the first of them at position `at`.
pub fn records<T: Data>(batch: BatchId, at: u64, records: Vec<T>) -> Records<T> {
    Records::from_vec(batch, Position(at), records)
}

/// What a sink is told when it opens.
pub fn recovery(
    job: u64,
    part: Part,
    fence: Fence,
    pending: Vec<BatchId>,
    latest: Vec<BatchId>,
) -> Recovery {
    Recovery {
        name: "sink".to_owned(),
        job_name: "job".to_owned(),
        store: job,
        job,
        part,
        fence,
        pending,
        latest,
        committed: Vec::new(),
        accepts_rollback: false,
        reopens: false,
    }
}

/// Task `index` of `count`.
pub fn part(index: usize, count: usize) -> Part {
    Part::new(index, count)
}

/// The first key group of that task.
pub fn first_group(index: usize, count: usize) -> usize {
    Part::new(index, count).groups().start
}

/// `value` after a trip through the stored form.
pub fn round_trip<T: Data>(value: &T) -> Result<T> {
    crate::base::codec::decode_data(&crate::base::codec::encode(value)?)
}

/// A hash of `value` that ignores the order of maps.
pub fn digest<T: serde::Serialize>(value: &T) -> u64 {
    crate::base::codec::digest(value)
}

/// Decodes `bytes` as every kind of stored file and of message, for the fuzzer. Any outcome will
/// do but a panic, a hang, or an allocation out of proportion.
pub fn decode_everything(bytes: &[u8]) {
    use crate::base::codec::{AllowedLoss, FrameKind, Packet, decode, decode_data, unframe};
    use crate::dataflow::state::Rows;
    use crate::engine::store::{InFlight, Manifest, Saved, Segment};

    let _ = unframe::<rmpv::Value>(FrameKind::Record, bytes);
    crate::engine::store::read_any_log(bytes);
    let _ = (decode::<rmpv::Value>(bytes), decode::<serde_json::Value>(bytes));
    let _ = (decode::<(String, Saved)>(bytes), decode::<(String, Manifest)>(bytes));
    let _ = (decode::<(String, InFlight)>(bytes), decode::<(String, Vec<Rows>)>(bytes));
    let _ = (decode::<NodeMessage>(bytes), decode::<Member>(bytes));
    let _ = (decode::<(String, Segment)>(bytes), decode::<(String, Completed)>(bytes));
    // What a user's types make of bytes that another program wrote.
    let (packet, dropped) = (Packet::encoded(bytes.to_vec()), &[]);
    let allowed_loss = AllowedLoss { operator: "", dropped, is_lenient: false };
    let _ = (
        packet.check_fit::<Vec<Report>>(allowed_loss),
        decode_data::<Vec<std::net::SocketAddr>>(bytes),
    );
    if let Ok(batch) = decode::<crate::dataflow::flow::Columns<i64>>(bytes) {
        let stretches = (0..=batch.len()).filter_map(|from| batch.stretch(from, batch.len()));
        for it in stretches.take(8) {
            let _ = (it.front(), it.elements().count());
        }
    }
}

#[cfg(test)]
mod tests {
    use standfast_replication::{
        Append, Chain, EntryIndex, Epoch, Generation, HostId, JobRecord, ReplicaId, Seat, TaskId,
        TaskRecord, Time,
    };

    use super::*;

    /// Lets `replica` work, and counts how often it says what it holds.
    fn answers(replica: &mut Replica) -> usize {
        let pace = Pace { stride: 1, piece_rows: 1, signal: &Signal::default() };
        for _ in 0..2 {
            replica.work(Time(0), pace);
            for call in std::mem::take(&mut replica.effects().calls) {
                replica.handle(ReplicaInput::Reply(crate::block_on(call.future)), Time(0));
            }
        }
        let messages = replica.effects().messages.drain(..);
        messages.filter(|(_, it)| matches!(it.body, Message::Held(_))).count()
    }

    /// Until then its node does not know that link matters to it, and tells it of no loss there.
    #[test]
    fn a_standby_answers_a_new_primary_again_once_the_job_record_names_that() {
        let job = Job::new("test");
        job.input::<u8>("in").1.discard();
        let plan = Arc::new(plan_leniently(Arc::new(graph(job)), Config::new()).unwrap());
        let seat = |number| Seat { replica: ReplicaId(number), host: HostId(number) };
        let record = |epoch| {
            let task = |spec| TaskRecord {
                spec,
                epoch: Epoch(epoch),
                primary: seat(epoch),
                in_sync: vec![seat(3)],
                joining: Vec::new(),
                guarded: false,
                chain: Chain::default(),
                shift: None,
                copies: Vec::new(),
            };
            let tasks = plan.layout.specs(&plan.shape).into_iter().map(task).collect();
            Arc::new(JobRecord {
                revision: epoch,
                generation: Generation(1),
                tasks,
                ..JobRecord::default()
            })
        };
        let (task, none) = (TaskId(0), EntryIndex(0));
        let deployment =
            Deployment::new(plan.clone(), Arc::new(Memory::default()), 0, Default::default());
        let mut standby = Replica::new(ReplicaId(3), task, deployment, record(1), 0);
        let append =
            Append { whole: true, after: none, entries: Vec::new(), commit: none, floor: none };
        let body = Message::Append { append, image: None };
        let envelope = Envelope { from: ReplicaId(2), task, fence: record(2).fence(task), body };
        standby.handle(ReplicaInput::Message(envelope), Time(0));
        assert_eq!([(); 2].map(|()| answers(&mut standby)), [1, 0]);
        standby.handle(ReplicaInput::Record(record(2)), Time(0));
        assert_eq!(answers(&mut standby), 1);
    }
}
