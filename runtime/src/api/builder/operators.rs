//! Making a vertex of an operator.

use std::sync::Arc;

use super::Stream;
use crate::api::handles::Service;
use crate::dataflow::graph::{Asked, MakeLogic, Vertex, VertexKind, Wire};
use crate::dataflow::logic::{Logic, Setup};
use crate::dataflow::operator::{
    Expiry, Handler, Operator, OperatorLogic, ServiceLogic, WaitingLogic, Waits, Wired,
};
use crate::dataflow::shape::Role;
use crate::dataflow::signature::Signature;
use crate::dataflow::state::{AnyTable, Declare};

pub(super) const NO_EVENT_TIME: &str =
    "it needs event time; call `event_time` on each stream that feeds it";

#[expect(clippy::type_complexity, reason = "it is what the caller gets")]
pub(super) fn add_service<H: Handler>(
    input: Stream<(H::Key, H::In)>,
    name: &str,
    handler: H,
    expiry: Option<Expiry>,
) -> (Service<H::Key, H::Request, H::Answer>, Stream<H::Out>) {
    let signature = Signature::default().with::<H::Request>().with::<H::Answer>();
    let wrap = |logic, setup: &Setup<'_>| Box::new(ServiceLogic::new(logic, setup)) as _;
    let wire = Wire::keyed::<(H::Key, H::In)>();
    let vertex = vertex_of(&input, name, handler, (expiry, signature), || None, (wire, wrap));
    let vertex = Vertex { asked: Some(Asked::Requests), discarded: true, ..vertex };
    (Service::new(name, input.draft.1.clone()), input.draft.add(vertex, input.timed))
}

pub(super) fn add_operator<O: Operator, W: Wired<O::Key, O::In>>(
    input: Stream<W>,
    name: &str,
    operator: O,
    known: (Option<Expiry>, Signature),
    shared: impl Fn() -> Option<Box<dyn AnyTable>> + Send + Sync + 'static,
    wire: Wire,
) -> Stream<O::Out> {
    let vertex = vertex_of(&input, name, operator, known, shared, (wire, |it, _| Box::new(it)));
    input.draft.add(vertex, input.timed)
}

/// As [`add_operator`], for one that waits for the last `awaited` tails of its input to end.
pub(super) fn add_waiting<O: Operator, W: Wired<O::Key, O::In> + Waits>(
    (input, awaited): (Stream<W>, usize),
    name: &str,
    operator: O,
    known: (Option<Expiry>, Signature),
    shared: impl Fn() -> Option<Box<dyn AnyTable>> + Send + Sync + 'static,
) -> Stream<O::Out> {
    let wrap = |logic, setup: &Setup<'_>| Box::new(WaitingLogic::new(logic, setup)) as _;
    let vertex = vertex_of(&input, name, operator, known, shared, (Wire::keyed::<W>(), wrap));
    input.draft.add(Vertex { awaited, ..vertex }, input.timed)
}

type Wrap<O, W> = fn(OperatorLogic<O, W>, &Setup<'_>) -> Box<dyn Logic>;

fn vertex_of<O: Operator, W: Wired<O::Key, O::In>>(
    input: &Stream<W>,
    name: &str,
    operator: O,
    (expiry, mut signature): (Option<Expiry>, Signature),
    shared: impl Fn() -> Option<Box<dyn AnyTable>> + Send + Sync + 'static,
    (wire, wrap): (Wire, Wrap<O, W>),
) -> Vertex {
    input.refuse_repeats(name);
    if expiry.is_some_and(|expiry| expiry.event) && !input.timed {
        input.draft.mistake(name, NO_EVENT_TIME);
    }
    let mut declared = Declare { collections: Vec::new() };
    operator.declare(&mut declared);
    let tables = declared.collections.iter().map(|table| table.name());
    let tables: Vec<_> = tables.chain(shared().map(|table| table.name())).collect();
    for (index, table) in tables.iter().enumerate() {
        if table.starts_with('#') || tables[..index].contains(table) {
            let message = format!("the state name `{table}` is used twice, or starts with `#`");
            input.draft.mistake(name, message);
        }
    }
    signature.expiry = expiry.map(|expiry| (expiry.after, expiry.event));
    signature = signature.with::<O::Key>().with::<O::In>().with::<O::State>();
    signature = declared.collections.iter().fold(signature, |all, table| table.sign(all));
    signature = shared().iter().fold(signature, |all, table| table.sign(all));
    let operator = Arc::new(operator);
    let logic: MakeLogic = Arc::new(move |setup, next| {
        wrap(OperatorLogic::new(operator.clone(), expiry, shared(), setup, next.typed()), setup)
    });
    let vertex =
        Vertex::new::<O::Out>(name, VertexKind::Head(Role::Operator, logic), &input.tails, wire);
    Vertex { signature, ..vertex }
}
