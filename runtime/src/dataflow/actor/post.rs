//! What leaves an actor's task: mail for any actor, and records for its stream.

use std::any::{Any, TypeId};
use std::ops::Range;

use super::directory::Directory;
use super::mail::{Address, ByAddress, Content, Instance, Mail, Name, Sequenced};
use crate::base::codec::{AllowedLoss, Encoded};
use crate::base::data::Data;
use crate::base::error::Result;
use crate::base::time::Timestamp;
use crate::dataflow::flow::{Edge, Emit, Flow, Next, Outlet, StepCommand};

/// A stream whose type of record only the handlers know.
trait AnyStream: Outlet {
    fn emit(&mut self, record: Box<dyn Any + Send>, time: Timestamp, flow: &mut Flow);
    fn emit_encoded(&mut self, record: &Encoded, time: Timestamp, flow: &mut Flow) -> Result<()>;
}

struct TypedStream<T>(Next<T>);

impl<T> Outlet for TypedStream<T> {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.0.apply(command);
    }
}

impl<T: Data> AnyStream for TypedStream<T> {
    /// A record has another type only if the actor was added without its stream.
    fn emit(&mut self, record: Box<dyn Any + Send>, time: Timestamp, flow: &mut Flow) {
        if let Ok(record) = record.downcast() {
            self.0.emit(*record, time, flow);
        }
    }

    fn emit_encoded(&mut self, record: &Encoded, time: Timestamp, flow: &mut Flow) -> Result<()> {
        match record.read(AllowedLoss { operator: "", dropped: &[], is_lenient: false }) {
            Err(_) if TypeId::of::<T>() == TypeId::of::<()>() => {}
            record => self.0.emit(record?, time, flow),
        }
        Ok(())
    }
}

pub(super) struct Post {
    /// One for each actor, in the order of the directory.
    edges: Vec<(Name, Edge<Mail, ByAddress>)>,
    stream: Box<dyn AnyStream>,
}

impl Post {
    pub(super) fn new<T: Data>(
        directory: &Directory,
        channels: &[Range<usize>],
        stream: Next<T>,
    ) -> Self {
        let names = directory.actors.iter().map(|actor| actor.name.clone());
        Self {
            edges: names.zip(channels.iter().cloned().map(Edge::new)).collect(),
            stream: Box::new(TypedStream(stream)),
        }
    }

    /// Sends to the actor that has this `place` in the directory.
    #[inline]
    pub(super) fn send_at(&mut self, place: usize, mail: Mail, flow: &mut Flow) {
        self.edges[place].1.emit(mail, Timestamp::MIN, flow);
    }

    /// Sends to an instance, unless its actor has been dropped from the job.
    pub(super) fn send(&mut self, to: &Instance, content: Content, flow: &mut Flow) {
        if let Some(place) = self.edges.iter().position(|(name, _)| *name == to.actor) {
            self.send_at(place, Mail { to: to.address.clone(), content }, flow);
        }
    }

    /// Sends to the sequencer.
    pub(super) fn sequence(&mut self, mail: Sequenced, flow: &mut Flow) {
        let mail = Mail { to: Address::NOBODY, content: Content::Sequenced(Box::new(mail)) };
        self.send_at(self.edges.len() - 1, mail, flow);
    }

    pub(super) fn emit_encoded(
        &mut self,
        record: &Encoded,
        time: Timestamp,
        flow: &mut Flow,
    ) -> Result<()> {
        self.stream.emit_encoded(record, time, flow)
    }

    pub(super) fn reaches(&self, to: &Instance) -> bool {
        self.edges.iter().any(|(name, _)| *name == to.actor)
    }

    pub(super) fn emit(&mut self, record: Box<dyn Any + Send>, time: Timestamp, flow: &mut Flow) {
        self.stream.emit(record, time, flow);
    }
}

impl Outlet for Post {
    fn apply(&mut self, command: &mut StepCommand<'_>) {
        self.stream.apply(command);
        // Mail goes round in circles, so it carries no watermark and no end.
        if !matches!(command, StepCommand::Mark(..)) {
            for (_, edge) in &mut self.edges {
                edge.apply(command);
            }
        }
    }
}
