//! What all handlers of a job know: its actors, their messages, and what the application shares.

use std::any::{Any, TypeId, type_name};
use std::collections::BTreeMap;
use std::sync::Arc;

use super::Handles;
use super::mail::{Name, encode};
use crate::base::codec::Encoded;
use crate::base::data::Data;
use crate::base::error::{Result, fail};
use crate::base::failure::Failure;
use crate::dataflow::operator::AsyncCall;

/// Stands in for an effect, in a test.
type Fake = Arc<dyn Fn(AsyncCall) -> Result<Encoded, Failure> + Send + Sync>;

#[derive(Clone, Default)]
pub(crate) struct Directory {
    /// In the order of their operators.
    pub(crate) actors: Vec<(TypeId, Name)>,
    /// For each pair of an actor and a message: the actor's place, and the message's name.
    routes: foldhash::HashMap<TypeId, (usize, Name)>,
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

    #[inline]
    pub(super) fn route<A: Handles<M>, M: Data>(&self) -> Result<(usize, Name)> {
        match self.routes.get(&TypeId::of::<(A, M)>()) {
            Some(route) => Ok(route.clone()),
            None => {
                let [actor, message] = [type_name::<A>(), type_name::<M>()].map(without_paths);
                fail!(
                    Graph,
                    "the job has no actor `{actor}` that was added with `.handles::<{message}>()`"
                )
            }
        }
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
    match A::NAME {
        Some(name) => Name::new(name.as_bytes()),
        None => Name::new(without_paths(type_name::<M>()).as_bytes()),
    }
}

fn without_paths(type_name: &str) -> String {
    let paths = type_name.split_inclusive(['<', '(', '[', ',', ';', ' ']);
    paths.filter_map(|path| path.rsplit("::").next()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The compiler does not promise these, and stores hold them.
    #[test]
    fn a_types_name_is_stored_without_its_paths() {
        assert_eq!(without_paths(type_name::<Directory>()), "Directory");
        let nested = type_name::<(Vec<Option<String>>, [Name; 2], ())>();
        assert_eq!(without_paths(nested), "(Vec<Option<String>>, [SmallBytes; 2], ())");
    }
}
