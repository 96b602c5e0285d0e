//! What all handlers of a job know: its actors, their messages, its transactions, and what the application shares.

use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::sync::Arc;

use super::mail::{Name, Row, encode};

use super::{Actor, Handles, has_hook};
use crate::base::codec::{self, AllowedLoss, Encoded};
use crate::base::data::Data;
use crate::base::data::without_paths;
use crate::base::error::{Result, fail};
use crate::base::failure::Failure;
use crate::dataflow::migration::Migration;
use crate::dataflow::operator::{AsyncCall, STATE_TABLE};

/// Stands in for an effect, in a test.
type Fake = Arc<dyn Fn(AsyncCall) -> Result<Encoded, Failure> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct KnownActor {
    pub(crate) id: TypeId,
    pub(crate) name: Name,
    /// Whether it has an [`Actor::started`] of its own.
    pub(super) has_hook: bool,
    /// That of its state, and how to read each older one.
    pub(super) version: u32,
    migrations: BTreeMap<u32, Migration>,
}

impl KnownActor {
    /// The state in `row`, which an earlier program may have sent. Only what is `dropped` may be lost.
    pub(super) fn read<A: Actor>(&self, row: &Row, dropped: &[String]) -> Result<Option<A>> {
        let Some(state) = &row.state else { return Ok(None) };
        let operator = str::from_utf8(&self.name).unwrap_or_default();
        let allowed_loss = AllowedLoss { operator, dropped, is_lenient: false };
        if row.version == self.version {
            return state.read(allowed_loss).map(Some);
        }
        let Some(migration) = Migration::since(&self.migrations, row.version) else {
            fail!(Incompatible, "it has version {}, and no migration reads that", row.version);
        };
        let mut value = codec::decode(state.bytes())?;
        migration.values.get(STATE_TABLE).map_or(Ok(()), |convert| convert(&mut value))?;
        Encoded::of(&value)?.read(allowed_loss).map(Some)
    }
}

#[derive(Clone, Default)]
pub(crate) struct Directory {
    /// In the order of their operators. From the start of the job on, the last is the sequencer.
    pub(crate) actors: Vec<KnownActor>,
    /// For each pair of an actor and a message: the actor's place, and the message's name.
    routes: foldhash::HashMap<TypeId, (usize, Name)>,
    /// Each with the code that runs it.
    transactions: Vec<(TypeId, Name, Arc<dyn Any + Send + Sync>)>,
    pub(crate) shared: foldhash::HashMap<TypeId, Arc<dyn Any + Send + Sync>>,
    pub(super) fakes: BTreeMap<String, Fake>,
    /// Whether a handler is run from its start after every wait, as it is after a failover.
    pub(crate) always_replays: bool,
}

impl Directory {
    /// Notes that the actor which is added next handles `M`.
    pub(crate) fn add_route<A: Handles<M>, M: Data>(&mut self) {
        self.routes.insert(TypeId::of::<(A, M)>(), (self.actors.len(), message_name::<A, M>()));
    }

    pub(crate) fn add_actor<A: Actor>(&mut self, name: &str) {
        let (id, name, has_hook) = (TypeId::of::<A>(), Name::new(name.as_bytes()), has_hook::<A>());
        self.actors.push(KnownActor {
            id,
            name,
            has_hook,
            version: 0,
            migrations: BTreeMap::new(),
        });
    }

    /// Returns false if another type has this name.
    pub(super) fn add_transaction<T: Any>(
        &mut self,
        name: Name,
        runner: impl Any + Send + Sync,
    ) -> bool {
        let namesake = self.transactions.iter().find(|it| it.1 == name).map(|it| it.0);
        if namesake.is_none() {
            self.transactions.push((TypeId::of::<T>(), name, Arc::new(runner)));
        }
        namesake.is_none_or(|id| id == TypeId::of::<T>())
    }

    pub(crate) fn set_migrations(&mut self, all: &BTreeMap<String, BTreeMap<u32, Migration>>) {
        for actor in &mut self.actors {
            let own = all.get(&actor.name.to_string());
            (actor.version, actor.migrations) =
                (Migration::versions(own).0, own.cloned().unwrap_or_default());
        }
    }

    #[inline]
    pub(super) fn route<A: Handles<M>, M: Data>(&self) -> Result<(usize, Name)> {
        match self.routes.get(&TypeId::of::<(A, M)>()) {
            Some(route) => Ok(route.clone()),
            None => {
                let (actor, message) = (short_name::<A>(), short_name::<M>());
                fail!(
                    Graph,
                    "the job has no actor `{actor}` that was added with `.handles::<{message}>()`"
                )
            }
        }
    }

    pub(super) fn place<A: Actor>(&self) -> Result<usize> {
        match self.actors.iter().position(|it| it.id == TypeId::of::<A>()) {
            Some(place) => Ok(place),
            None => fail!(Graph, "the job has no actor `{}`", short_name::<A>()),
        }
    }

    /// The name of a transaction of the job.
    pub(super) fn transaction<T: Any>(&self) -> Result<Name> {
        match self.transactions.iter().find(|it| it.0 == TypeId::of::<T>()) {
            Some((_, name, _)) => Ok(name.clone()),
            None => fail!(Graph, "the job has no `.transaction::<{}>()`", short_name::<T>()),
        }
    }

    pub(super) fn runner<R: Any + Copy>(&self, name: &Name) -> Result<R> {
        match self.transactions.iter().find(|it| it.1 == *name).and_then(|it| it.2.downcast_ref()) {
            Some(&runner) => Ok(runner),
            None => fail!(Incompatible, "the job has no `.transaction::<{name}>()`"),
        }
    }

    pub(super) fn shared<T: Send + Sync + 'static>(&self) -> Arc<T> {
        let shared = self.shared.get(&TypeId::of::<T>()).and_then(|it| it.clone().downcast().ok());
        shared.unwrap_or_else(|| panic!("no `{}` was given to `Job::share`", type_name::<T>()))
    }

    pub(crate) fn fake<T: Data>(
        &mut self,
        effect: &str,
        fake: impl Fn(AsyncCall) -> Result<T, Failure> + Send + Sync + 'static,
    ) {
        let encoded = move |call| encode("its result", &fake(call)?).map_err(Failure::fatal);
        self.fakes.insert(effect.to_owned(), Arc::new(encoded));
    }
}

/// See [`Handles::NAME`].
pub(crate) fn message_name<A: Handles<M>, M: Data>() -> Name {
    A::NAME.map_or_else(short_name::<M>, |name| Name::new(name.as_bytes()))
}

/// The name of a type, without its paths.
pub(super) fn short_name<T>() -> Name {
    Name::new(without_paths(type_name::<T>()).as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The compiler does not promise these, and stores hold them.
    #[test]
    fn a_types_name_is_stored_without_its_paths() {
        assert_eq!(short_name::<Directory>().to_string(), "Directory");
        let nested = short_name::<(Vec<Option<String>>, [Name; 2], ())>();
        assert_eq!(nested.to_string(), "(Vec<Option<String>>, [SmallBytes; 2], ())");
    }
}
