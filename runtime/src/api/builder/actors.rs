//! Adding actors to a job.

use std::any::{TypeId, type_name};
use std::fmt;
use std::sync::Arc;

use super::{Job, Keyed, Stream};
use crate::api::handles::{Actors, Transactions};
use crate::base::data::Data;
use crate::dataflow::actor::{
    Actor, ActorLogic, Address, ByAddress, Directory, Emits, Handler, Handles, Mail, Message,
    ReadMany, SequencerActor, Transaction, add_transaction, message_name,
};
use crate::dataflow::graph::{Asked, MakeLogic, Vertex, VertexKind, Wire};
use crate::dataflow::shape::{Role, Routing, SEQUENCER};
use crate::dataflow::signature::Signature;

/// A type of message, and how to enter it in the directory.
type Route = (TypeId, fn(&mut Directory));

/// An actor that is being added to a job. See [`Job::actor`].
#[must_use = "the job has the actor only after `add`"]
pub struct ActorBuilder<A: Actor> {
    name: String,
    handlers: Vec<Handler<A>>,
    routes: Vec<Route>,
    signature: Signature,
    input: Stream<Mail>,
}

impl Job {
    /// Begins to add the actor `A`, whose state is stored under `name`. List its messages with
    /// [`handles`](ActorBuilder::handles), and end with [`add`](ActorBuilder::add). See [`Actor`] for an example.
    ///
    /// A job with an actor runs until it is stopped.
    pub fn actor<A: Actor>(&self, name: &str) -> ActorBuilder<A> {
        let (input, signature) =
            (Stream::new(self.draft.clone(), Vec::new(), false), Signature::default());
        let signature = signature.with::<A::Key>().with::<A>();
        ActorBuilder {
            name: name.to_owned(),
            handlers: vec![Handler::starting()],
            routes: Vec::new(),
            signature,
            input,
        }
    }

    /// Lets the job run transactions of the type `T`, from handlers and through the handle that this gives. See
    /// [`Transaction`] for an example.
    pub fn transaction<T: Transaction>(&self) -> Transactions<T> {
        let directory = self.draft.0.lock().directory.clone();
        let added = add_transaction::<T>(&mut directory.lock(), None);
        if let Err(name) = added {
            let mistake =
                format!("two transactions are named `{name}`; give one a `Transaction::NAME`");
            self.draft.mistake(SEQUENCER, mistake);
        }
        Transactions::new(self.draft.1.clone(), directory)
    }

    /// Completes a job that has actors.
    pub(super) fn add_sequencer(&self) {
        let directory = self.draft.0.lock().directory.clone();
        if directory.lock().actors.is_empty() {
            return;
        }
        if self.draft.0.lock().vertices.iter().any(|it| it.name == SEQUENCER) {
            self.draft.mistake(
                SEQUENCER,
                "in a job with actors, this name is kept for the task that orders transactions",
            );
        }
        self.actor::<SequencerActor>(SEQUENCER).add();
        let (mut graph, mut directory) = (self.draft.0.lock(), directory.lock());
        directory.set_migrations(&graph.migrations);
        graph.actor_count = directory.actors.len();
    }

    /// Gives handlers `value`, such as an HTTP client, through [`Cx::shared`](crate::Cx::shared). It replaces
    /// one of the same type. It is neither replicated nor stored, so each node makes its own.
    pub fn share<T: Send + Sync + 'static>(&self, value: T) {
        self.draft.0.lock().directory.lock().shared.insert(TypeId::of::<T>(), Arc::new(value));
    }
}

impl<A: Actor> ActorBuilder<A> {
    /// Lets it take messages of the type `M`.
    pub fn handles<M: Data>(mut self) -> Self
    where
        A: Handles<M>,
    {
        if self.routes.iter().all(|route| route.0 != TypeId::of::<M>()) {
            let handler = Handler::new::<M>();
            if self.handlers.iter().any(|other| other.name == handler.name) {
                let mistake = format!(
                    "two of its messages are named `{}`; give one a `Handles::NAME`",
                    handler.name
                );
                self.input.draft.mistake(&self.name, mistake);
            }
            self.handlers.push(handler);
            self.routes.push((TypeId::of::<M>(), Directory::add_route::<A, M>));
            self.signature = self.signature.with::<M>().with::<A::Answer>();
        }
        self
    }

    /// Has each record of `stream` told to the instance of its key.
    pub fn takes<M: Data>(mut self, stream: Keyed<A::Key, M>) -> Self
    where
        A: Handles<M>,
    {
        stream.refuse_expiry(&self.name, "do nothing, as only a handler deletes an instance");
        stream.pairs.refuse_repeats(&self.name);
        let name = message_name::<A, M>();
        let mail = stream.pairs.glue(move |(key, message)| {
            let mail = Address::of(&key)
                .and_then(|to| Ok(Mail::told(to, Message::new(name.clone(), &message)?)));
            // Such a record is poison, like one on which a step panics.
            Some(
                mail.unwrap_or_else(|error| std::panic::resume_unwind(Box::new(error.to_string()))),
            )
        });
        self.input = if self.input.tails.is_empty() { mail } else { self.input.merge(mail) };
        self.handles::<M>()
    }

    /// Adds it to the job.
    pub fn add(self) -> Actors<A> {
        self.finish::<()>().0
    }

    /// Adds it to the job, and also gives the stream of what it [emits](crate::Cx::emit).
    pub fn add_with_stream(self) -> (Actors<A>, Stream<A::Record>)
    where
        A: Emits,
    {
        self.finish()
    }

    fn finish<T: Data>(self) -> (Actors<A>, Stream<T>) {
        let Self { name, handlers, routes, signature, input } = self;
        let (draft, handlers) = (&input.draft, Arc::<[_]>::from(handlers));
        let directory = draft.0.lock().directory.clone();
        if directory.lock().actors.iter().any(|it| it.id == TypeId::of::<A>()) {
            draft.mistake(
                &name,
                format_args!(
                    "`{}` is added twice, so its addresses would be ambiguous",
                    type_name::<A>()
                ),
            );
        }
        for (_, add_route) in routes {
            add_route(&mut directory.lock());
        }
        directory.lock().add_actor::<A>(&name);
        // Only a name that is used twice can fail this, and the start reports that.
        let _ =
            add_transaction::<ReadMany<A>>(&mut directory.lock(), Some(&format!("#read {name}")));
        let actors = Actors::new(&name, draft.1.clone(), directory.clone());
        let logic: MakeLogic = Arc::new(move |setup, next| {
            Box::new(ActorLogic::new(
                handlers.clone(),
                directory.lock().clone(),
                setup,
                next.typed::<T>(),
            ))
        });
        let (kind, wire) =
            (VertexKind::Head(Role::Operator, logic), Wire::new::<Mail, ByAddress>(Routing::Keyed));
        let vertex = Vertex::new::<T>(&name, kind, &input.tails, wire);
        let vertex = Vertex {
            signature,
            asked: Some(Asked::Requests),
            is_actor: true,
            discarded: true,
            ..vertex
        };
        (actors, draft.add(vertex, input.timed))
    }
}

impl<A: Actor> fmt::Debug for ActorBuilder<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ActorBuilder").field(&self.name).finish()
    }
}
