//! What an OpenTelemetry exporter gets of one request to a cluster.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

use futures::future::join_all;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use serde::{Deserialize, Serialize};
use standfast::{
    Actor, Actors, Addr, Cx, Event, Failure, Handles, Job, Mode, Running, Service, State, States,
    Transaction, Tx,
};
use tracing::Instrument;
use tracing_subscriber::Layer;
use tracing_subscriber::layer::SubscriberExt;

use crate::cluster::Rig;
use crate::support::*;

/// The job's threads use the global subscriber. It passes over the spans of other tests.
static EXPORTER: LazyLock<InMemorySpanExporter> = LazyLock::new(|| {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let is_ours = tracing_subscriber::filter::filter_fn(|it| {
        it.is_span() && ["work", "checkout", "http"].contains(&it.name())
    });
    let layer =
        tracing_opentelemetry::layer().with_tracer(provider.tracer("test")).with_filter(is_ours);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(layer)).unwrap();
    exporter
});

#[derive(Default)]
struct Outside {
    is_up: AtomicBool,
    attempts: AtomicU32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Desk(u32);

impl Actor for Desk {
    type Key = u32;
}

#[derive(Clone, Serialize, Deserialize)]
struct Buy;

#[derive(Clone, Serialize, Deserialize)]
struct Count;

#[derive(Clone, Serialize, Deserialize)]
struct Settle;

impl Handles<Buy> for Desk {
    type Answer = standfast::Result<()>;

    async fn handle(&mut self, _: Buy, cx: &Cx<Self>) -> Self::Answer {
        let outside = cx.shared::<Arc<Outside>>();
        let charge = move |_| async move {
            let _span = tracing::info_span!("http").entered();
            outside.attempts.fetch_add(1, SeqCst);
            outside.is_up.load(SeqCst).then_some(()).ok_or(Failure::transient("it is down"))
        };
        cx.effect("charge", charge).await?;
        cx.call(&Self::at(1), Count).await?;
        cx.transact(Settle).await.map(drop)
    }
}

impl Handles<Count> for Desk {
    type Answer = ();

    async fn handle(&mut self, _: Count, _: &Cx<Self>) {
        self.0 += 1;
    }
}

impl Transaction for Settle {
    type Instances = (Addr<Desk>, Addr<Desk>);
    type Answer = ();
    type Error = ();

    fn instances(&self) -> Self::Instances {
        (Desk::at(2), Desk::at(3))
    }

    fn run(self, _: States<'_, Self>, tx: &mut Tx) -> Result<(), ()> {
        tx.tell(&Desk::at(4), Count);
        Ok(())
    }
}

struct Node {
    job: Running,
    desks: Actors<Desk>,
    sums: Service<u8, u32, ()>,
}

async fn trace_of_a_checkout(mode: Mode) -> Vec<SpanData> {
    let (rig, outside, has_diverged) =
        (Rig::new(), Arc::<Outside>::default(), Arc::<AtomicBool>::default());
    let start = async |name| {
        let (job, has_diverged) = (Job::new("test"), has_diverged.clone());
        job.on_event(move |it| {
            _ = has_diverged.fetch_or(matches!(it, Event::Diverged { .. }), SeqCst)
        });
        job.share(outside.clone());
        let desks = job.actor("desks").handles::<Buy>().handles::<Count>().add();
        let _ = job.transaction::<Settle>();
        let (sums, _) = job.service("sums", |more, mut sum: State<u32>| *sum += more);
        let config = rig.config(rig.node(name).min_nodes(2)).mode(mode).parallelism(2);
        Node { job: within(job.start(config)).await.unwrap(), desks, sums }
    };
    let nodes = join_all(["a", "b"].map(start)).await;
    let Node { job, desks, sums } = &nodes[0];
    desks.ask(1, Count).await.unwrap();
    let checkout = async {
        sums.ask(0, 1).await.unwrap();
        desks.ask(0, Buy).timeout(std::time::Duration::from_secs(100)).await.unwrap().unwrap();
    };
    let trouble = async {
        soon(async || outside.attempts.load(SeqCst) > 0).await;
        kill_each_task(job).await;
        within(job.protected()).await.unwrap();
        outside.is_up.store(true, SeqCst);
    };
    within(async { tokio::join!(checkout.instrument(tracing::info_span!("checkout")), trouble) })
        .await;
    within(desks.idle()).await.unwrap();
    job.checkpoint().await.unwrap();
    assert!(job.report().failovers >= 5 && !has_diverged.load(SeqCst));
    drop(nodes);
    let spans = EXPORTER.get_finished_spans().unwrap();
    EXPORTER.reset();
    spans
}

#[tokio::test]
async fn one_trace_follows_a_request_through_effects_calls_transactions_nodes_and_failovers() {
    LazyLock::force(&EXPORTER);
    for mode in [Mode::Passive, Mode::Active] {
        let spans = trace_of_a_checkout(mode).await;
        assert!(
            spans.iter().all(|it| it.span_context.trace_id() == spans[0].span_context.trace_id())
        );
        let parent =
            |of: &SpanData| spans.iter().find(|it| it.span_context.span_id() == of.parent_span_id);
        let mut edges = Vec::from_iter(
            spans.iter().map(|it| (parent(it).map_or("", |it| &it.name), &*it.name)),
        );
        edges.sort();
        let count = |name| edges.iter().filter(|it| it.1 == name).count();
        assert_eq!(
            (count("handle desks Buy"), count("handle desks Count")),
            (2, 2),
            "{mode}: {edges:?}"
        );
        edges.dedup();
        let expected = [
            ("", "checkout"),
            ("checkout", "request desks Buy"),
            ("checkout", "request sums u32"),
            ("effect desks charge", "http"),
            ("handle desks Buy", "effect desks charge"),
            ("handle desks Buy", "handle desks Count"),
            ("handle desks Buy", "transact sequencer Settle"),
            ("request desks Buy", "handle desks Buy"),
            ("request sums u32", "handle sums request"),
            ("transact sequencer Settle", "handle desks Count"),
        ];
        assert_eq!(edges, expected, "{mode}");
    }
}
