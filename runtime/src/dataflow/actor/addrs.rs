//! The shapes in which a transaction names its instances, and is given their states.

use std::any::Any;
use std::fmt;
use std::slice::IterMut;

use super::Actor;
use super::addr::Addr;
use super::directory::Directory;
use super::mail::{Address, Instance, Row, encode};
use super::script::Surroundings;
use crate::base::codec::Encoded;
use crate::base::error::{Result, contain, fail};

/// What can be a transaction's [`Instances`](crate::Transaction::Instances): an [`Addr`], an [`IfExists`], or
/// a `Vec`, an `Option` or a tuple of up to six of these. You cannot implement it.
pub trait Addrs {
    /// The states of the instances, in the same shape.
    type States<'a>;

    #[doc(hidden)]
    fn name(&self, naming: &mut Naming<'_>) -> Result<()>;

    #[doc(hidden)]
    fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> Self::States<'a>;
}

const MOST_INSTANCES: usize = 1000;

/// The instances that have been named so far.
pub struct Naming<'a>(&'a Directory, Vec<Named>);

pub(super) fn name_instances(addrs: &impl Addrs, directory: &Directory) -> Result<Vec<Named>> {
    let mut naming = Naming(directory, Vec::new());
    addrs.name(&mut naming).map(|()| naming.1)
}

/// The address of an instance that a transaction wants as an `Option`. See [`Addr::if_exists`].
#[derive(Clone)]
pub struct IfExists<A: Actor>(Addr<A>);

impl<A: Actor> fmt::Debug for IfExists<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("IfExists").field(&self.0).finish()
    }
}

impl<A: Actor> Addr<A> {
    /// For a [`Transaction`](crate::Transaction) that wants `None` if the instance does not exist. Setting that to
    /// `None` deletes the instance with its timers. Setting it to `Some` creates it, without [`Actor::started`].
    pub fn if_exists(self) -> IfExists<A> {
        IfExists(self)
    }
}

type Load = fn(&Named, &Row, &Surroundings) -> Result<Slot>;

/// One instance of a transaction.
pub(super) struct Named {
    pub(super) instance: Instance,
    /// Whether [`Actor::started`] has to run first, if it does not exist.
    pub(super) starts: bool,
    place: usize,
    has_default: bool,
    load: Load,
}

/// Its state, while the transaction runs.
pub struct Slot {
    /// An `Option` of the actor.
    state: Box<dyn Any>,
    encode: fn(&dyn Any) -> Result<Option<Encoded>>,
    version: u32,
    /// If the instance does not exist: what stands in for it, encoded.
    absent: Option<Option<Encoded>>,
}

/// If two states panicked as they were dropped together, the process would abort.
impl Drop for Slot {
    fn drop(&mut self) {
        let _ = contain(|| self.state = Box::new(()));
    }
}

impl fmt::Debug for Naming<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Naming")
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Slot")
    }
}

impl Naming<'_> {
    fn add<A: Actor>(&mut self, addr: &Addr<A>, has_default: bool) -> Result<()> {
        let Self(directory, named) = self;
        if named.len() == MOST_INSTANCES {
            fail!(Request, "a transaction may name at most {MOST_INSTANCES} instances");
        }
        let place = directory.place::<A>()?;
        let (actor, address) = (&directory.actors[place], Address::of(addr.key())?);
        let instance = Instance { actor: actor.name.clone(), address };
        let starts = has_default && actor.has_hook;
        named.push(Named { instance, starts, place, has_default, load: load::<A> });
        Ok(())
    }
}

impl Named {
    pub(super) fn load(&self, row: &Row, surroundings: &Surroundings) -> Result<Slot> {
        (self.load)(self, row, surroundings)
    }
}

fn load<A: Actor>(named: &Named, row: &Row, surroundings: &Surroundings) -> Result<Slot> {
    let actor = &surroundings.directory.actors[named.place];
    let state = actor.read::<A>(row, &surroundings.dropped)?;
    let state = state.or_else(|| named.has_default.then(A::default));
    let encode = |state: &dyn Any| {
        let state = state.downcast_ref::<Option<A>>().and_then(Option::as_ref);
        state.map(|state| encode("its state", state)).transpose()
    };
    let absent = row.state.is_none().then(|| encode(&state)).transpose()?;
    Ok(Slot { state: Box::new(state), encode, version: actor.version, absent })
}

impl Slot {
    /// The row to store, unless the instance still does not exist. One that does always counts as changed, as
    /// the bytes of equal hash maps would differ on one replica and not on another.
    pub(super) fn new_row(&self) -> Result<Option<Row>> {
        let state = (self.encode)(&*self.state)?;
        Ok((self.absent.as_ref() != Some(&state)).then_some(Row { version: self.version, state }))
    }
}

fn next_state<'a, A: Actor>(slots: &mut IterMut<'a, Slot>) -> &'a mut Option<A> {
    let state = slots.next().and_then(|slot| slot.state.downcast_mut());
    state.expect("there is a slot for each address, in their order")
}

impl<A: Actor> Addrs for Addr<A> {
    type States<'a> = &'a mut A;

    fn name(&self, naming: &mut Naming<'_>) -> Result<()> {
        naming.add(self, true)
    }

    fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> &'a mut A {
        next_state(slots).get_or_insert_default()
    }
}

impl<A: Actor> Addrs for IfExists<A> {
    type States<'a> = &'a mut Option<A>;

    fn name(&self, naming: &mut Naming<'_>) -> Result<()> {
        naming.add(&self.0, false)
    }

    fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> &'a mut Option<A> {
        next_state(slots)
    }
}

impl<T: Addrs> Addrs for Vec<T> {
    type States<'a> = Vec<T::States<'a>>;

    fn name(&self, naming: &mut Naming<'_>) -> Result<()> {
        self.iter().try_for_each(|it| it.name(naming))
    }

    fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> Self::States<'a> {
        self.iter().map(|it| it.pick(slots)).collect()
    }
}

impl<T: Addrs> Addrs for Option<T> {
    type States<'a> = Option<T::States<'a>>;

    fn name(&self, naming: &mut Naming<'_>) -> Result<()> {
        self.iter().try_for_each(|it| it.name(naming))
    }

    fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> Self::States<'a> {
        self.as_ref().map(|it| it.pick(slots))
    }
}

macro_rules! tuples {
    ($(($($part:ident $place:tt),+))+) => {$(
        impl<$($part: Addrs),+> Addrs for ($($part,)+) {
            type States<'a> = ($($part::States<'a>,)+);

            fn name(&self, naming: &mut Naming<'_>) -> Result<()> {
                $(self.$place.name(naming)?;)+
                Ok(())
            }

            fn pick<'a>(&self, slots: &mut IterMut<'a, Slot>) -> Self::States<'a> {
                ($(self.$place.pick(slots),)+)
            }
        }
    )+};
}

tuples! {
    (T 0, U 1)
    (T 0, U 1, V 2)
    (T 0, U 1, V 2, W 3)
    (T 0, U 1, V 2, W 3, X 4)
    (T 0, U 1, V 2, W 3, X 4, Y 5)
}
