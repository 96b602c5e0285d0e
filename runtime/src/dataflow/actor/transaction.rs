//! Transactions: the trait that users implement, and running one over the rows of its instances.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

use super::addr::Addr;
use super::addrs::{Addrs, IfExists, Named, Slot, name_instances};
use super::directory::{Directory, short_name};
use super::mail::{Address, Content, Mail, Message, Name, Order, Outcome, Row, encode};
use super::script::Surroundings;
use super::{Actor, Emits, Handles};
use crate::base::codec::{self, Encoded};
use crate::base::data::Data;
use crate::base::error::{Error, ErrorKind, Result, contain, excerpt, fail};
use crate::base::time::Timestamp;
use crate::base::trace::Trace;

/// A transaction's own value may weigh so much, with the keys that it names.
const MOST_ORDER_BYTES: usize = 1 << 20;
const MOST_BYTES: usize = 64 << 20;
const MOST_REVISIONS: u32 = 1000;

/// A change to several instances, of one actor or of several, that happens whole or not at all. Add it to
/// a job with [`Job::transaction`](crate::Job::transaction).
///
/// ```
/// use serde::{Deserialize, Serialize};
/// use standfast::{Actor, Addr, Config, Job, States, Transaction, Tx};
///
/// #[derive(Clone, Default, Serialize, Deserialize)]
/// struct Shelf(Vec<String>);
///
/// impl Actor for Shelf {
///     type Key = u32;
/// }
///
/// #[derive(Clone, Serialize, Deserialize)]
/// struct Move(u32, u32);
///
/// impl Transaction for Move {
///     type Instances = (Addr<Shelf>, Addr<Shelf>);
///     type Answer = ();
///     type Error = String;
///
///     fn instances(&self) -> Self::Instances {
///         (Shelf::at(self.0), Shelf::at(self.1))
///     }
///
///     fn run(self, (from, to): States<Self>, _: &mut Tx) -> Result<(), String> {
///         to.0.push(from.0.pop().ok_or("the shelf is empty")?);
///         Ok(())
///     }
/// }
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> standfast::Result<()> {
/// let job = Job::new("library");
/// job.actor::<Shelf>("shelves").add();
/// let moves = job.transaction::<Move>();
/// let _running = job.start(Config::new()).await?;
/// assert_eq!(moves.run(Move(1, 2)).await?, Err("the shelf is empty".into()));
/// # Ok(())
/// # }
/// ```
pub trait Transaction: Data {
    /// The addresses of its instances: an [`Addr`], an [`IfExists`], or a tuple, `Vec` or `Option` of such.
    type Instances: Addrs;
    /// What the caller gets if it commits.
    type Answer: Data;
    /// What the caller gets if it declines to.
    type Error: Data;

    /// The name under which it is stored, as for [`Handles::NAME`].
    const NAME: Option<&'static str> = None;

    /// Names up to 1,000 instances, each once. It must give the same for the same value.
    fn instances(&self) -> Self::Instances;

    /// Reads and changes the states. Nothing else sees or changes them meanwhile. If it returns an error or
    /// panics, its changes are dropped, with all that it told and emitted.
    ///
    /// It must be quick, must not block, and takes time and randomness from `tx`.
    fn run(self, states: States<'_, Self>, tx: &mut Tx) -> Result<Self::Answer, Self::Error>;

    /// For a transaction whose instances depend on what it reads. This is called just before [`Self::run`],
    /// with the same states. If it gives another value, that takes this one's place, and gets its own instances.
    fn revise(&self, states: States<'_, Self>) -> Option<Self> {
        let _ = states;
        None
    }
}

/// The states of a transaction's instances, in the shape of [`Transaction::Instances`]. An `Addr<A>` becomes a
/// `&mut A`, and an `IfExists<A>` a `&mut Option<A>`.
pub type States<'a, T> = <<T as Transaction>::Instances as Addrs>::States<'a>;

/// All that a transaction may do beside changing states. What it sends leaves if and only if it commits.
pub struct Tx {
    surroundings: Arc<Surroundings>,
    now: Timestamp,
    random: fastrand::Rng,
    mail: Vec<(usize, Mail)>,
    bytes: usize,
    failure: Option<Error>,
}

impl Tx {
    /// The wall clock.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// A random number. It is not fit for cryptography.
    pub fn random(&mut self) -> u64 {
        self.random.u64(..)
    }

    /// See [`Cx::shared`](crate::Cx::shared).
    pub fn shared<T: Send + Sync + 'static>(&self) -> Arc<T> {
        self.surroundings.directory.shared()
    }

    /// Sends `message` to any instance. It arrives exactly once, and its handler sees all of this transaction.
    pub fn tell<A: Handles<M>, M: Data>(&mut self, to: &Addr<A>, message: M) {
        let route = self.surroundings.directory.route::<A, M>();
        self.send(route.and_then(|(place, name)| {
            Ok((place, Mail::told(Address::of(to.key())?, Message::new(name, &message)?)))
        }));
    }

    /// Emits a record into an actor's stream, as if the instance `from` had.
    pub fn emit<A: Emits>(&mut self, from: &Addr<A>, record: A::Record) {
        let place = self.surroundings.directory.place::<A>();
        self.send(place.and_then(|place| {
            let content = Content::Emit(encode("the record", &record)?);
            Ok((place, Mail { to: Address::of(from.key())?, content }))
        }));
    }

    fn send(&mut self, mail: Result<(usize, Mail)>) {
        let added = mail.and_then(|mail| {
            self.bytes += size_of::<Mail>() + codec::heap_bytes(&mail.1);
            let most = most_bytes(&self.surroundings);
            if self.bytes > most {
                fail!(Request, "a transaction may tell and emit at most {}", ByteSize(most as u64));
            }
            self.mail.push(mail);
            Ok(())
        });
        if let Err(error) = added {
            self.failure.get_or_insert(error);
        }
    }
}

impl fmt::Debug for Tx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tx").finish_non_exhaustive()
    }
}

/// The transaction behind [`Actors::get_many`](crate::Actors::get_many). It gives the states as its error, so that it stores nothing.
#[derive(Clone, Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct ReadMany<A: Actor>(pub(crate) BTreeSet<A::Key>);

impl<A: Actor> Transaction for ReadMany<A> {
    type Instances = Vec<IfExists<A>>;
    type Answer = ();
    type Error = BTreeMap<A::Key, A>;

    fn instances(&self) -> Self::Instances {
        self.0.iter().map(|key| A::at(key.clone()).if_exists()).collect()
    }

    fn run(self, states: States<'_, Self>, _: &mut Tx) -> Result<(), Self::Error> {
        let pairs = self.0.into_iter().zip(states);
        Err(pairs.filter_map(|(key, state)| Some((key, state.take()?))).collect())
    }
}

/// Lets the job run `T`, under `name` or its own. Fails with that name if another type has it.
pub(crate) fn add_transaction<T: Transaction>(
    directory: &mut Directory,
    name: Option<&str>,
) -> Result<(), Name> {
    let name = name.or(T::NAME).map_or_else(short_name::<T>, |name| Name::new(name.as_bytes()));
    let check =
        |order: &Order, surroundings: &Surroundings| read::<T>(order, surroundings).map(drop);
    let is_new = directory.add_transaction::<T>(name.clone(), Runner { check, run: run::<T> });
    is_new.then_some(()).ok_or(name)
}

/// The states of a transaction share this equally. What it tells and emits may weigh as much again.
fn most_bytes(surroundings: &Surroundings) -> usize {
    MOST_BYTES.min(surroundings.most_mail_bytes / 4)
}

/// The most that each state may weigh, in a transaction of so many instances.
pub(super) fn share_of(instances: usize, surroundings: &Surroundings) -> usize {
    most_bytes(surroundings) / instances.max(1)
}

pub(super) fn check_share(row: &Row, share: usize) -> Result<()> {
    match row.state.as_ref().map_or(0, Encoded::len) {
        bytes if bytes > share => fail!(
            Request,
            "its state holds {bytes} bytes, and in a transaction of so many instances each may hold {share}"
        ),
        _ => Ok(()),
    }
}

impl Order {
    /// Fails if `transaction` is over a limit, or the job does not have it or one of its actors.
    pub(crate) fn of<T: Transaction>(transaction: &T, directory: &Directory) -> Result<Self> {
        let name = directory.transaction::<T>()?;
        let named = name_instances(&transaction.instances(), directory)?;
        let instances: Vec<_> = named.into_iter().map(|it| (it.instance, it.starts)).collect();
        let mut seen = BTreeSet::new();
        if let Some((twice, _)) = instances.iter().find(|it| !seen.insert(&it.0)) {
            fail!(Request, "the transaction `{name}` names {twice} twice");
        }
        let body = encode("the transaction", transaction)?;
        if instances.iter().fold(body.len(), |sum, it| sum + it.0.address.len()) > MOST_ORDER_BYTES
        {
            fail!(Request, "a transaction and the keys that it names may hold at most 1 MiB");
        }
        Ok(Self {
            message: Message { name, body, trace: Trace::NONE },
            instances,
            revisions: 0,
            seen: None,
        })
    }
}

/// What has come of running a transaction.
pub(super) enum Verdict {
    /// Its answer, the new row of each instance that has changed, and mail for the actors at these places.
    Committed(Encoded, Vec<Option<Row>>, Vec<(usize, Mail)>),
    /// It has changed nothing, and this is what its caller gets.
    Dropped(Outcome),
    /// It has changed nothing, and this is to run in its place.
    Revised(Order),
}

/// The code for transactions of one type.
#[derive(Clone, Copy)]
struct Runner {
    check: fn(&Order, &Surroundings) -> Result<()>,
    run: fn(&Order, &[Row], Tx) -> Result<Verdict>,
}

/// Fails unless this program can read `order`.
pub(super) fn check_order(order: &Order, surroundings: &Surroundings) -> Result<()> {
    (surroundings.directory.runner::<Runner>(&order.message.name)?.check)(order, surroundings)
}

fn read<T: Transaction>(order: &Order, surroundings: &Surroundings) -> Result<T> {
    order.message.body.read(surroundings.allowed_loss()).map_err(|error| {
        Error::new(ErrorKind::Incompatible, error).within("the transaction cannot be read")
    })
}

/// Runs `order` over the `rows` of its instances.
pub(super) fn execute(
    order: &Order,
    rows: &[Row],
    surroundings: &Arc<Surroundings>,
    (now, seed): (Timestamp, u64),
) -> Verdict {
    let (surroundings, random) = (surroundings.clone(), fastrand::Rng::with_seed(seed));
    let runner = surroundings.directory.runner::<Runner>(&order.message.name);
    let tx = Tx { surroundings, now, random, mail: Vec::new(), bytes: 0, failure: None };
    let span = tx.surroundings.span("transact", &order.message).entered();
    let verdict = contain(|| (runner?.run)(order, rows, tx)).unwrap_or_else(|panic| {
        fail!(Operator, "the transaction panicked: {}", excerpt(&panic.to_string(), 1000))
    });
    match verdict {
        Ok(Verdict::Revised(revised)) => Verdict::Revised(revised.traced(&order.message.trace)),
        Ok(Verdict::Committed(answer, changes, mut mail)) => {
            let trace = order.message.trace.through(&span);
            for (_, mail) in &mut mail {
                if let Content::Letter(letter) = &mut mail.content {
                    letter.message.trace = trace.clone();
                }
            }
            Verdict::Committed(answer, changes, mail)
        }
        Ok(dropped) => dropped,
        Err(error) => Verdict::Dropped(Err(Box::new(error))),
    }
}

/// Counts a revision of `order` into `next`. The count starts again if others have changed its first instance,
/// so that only a transaction that would never settle comes to the limit.
fn follow(order: &Order, rows: &[Row], next: Order) -> Result<Order> {
    let seen = rows.first().map(codec::digest);
    let is_overtaken = order.seen.is_some() && order.seen != seen;
    let revisions = if is_overtaken { 1 } else { order.revisions + 1 };
    if revisions > MOST_REVISIONS {
        fail!(Operator, "the transaction was revised {MOST_REVISIONS} times, and never ran");
    }
    Ok(Order {
        revisions,
        seen: seen.filter(|_| next.instances.first() == order.instances.first()),
        ..next
    })
}

fn run<T: Transaction>(order: &Order, rows: &[Row], mut tx: Tx) -> Result<Verdict> {
    let (surroundings, share) = (tx.surroundings.clone(), share_of(rows.len(), &tx.surroundings));
    let transaction = read::<T>(order, &surroundings)?;
    let addrs = transaction.instances();
    let named = name_instances(&addrs, &surroundings.directory)?;
    if !named.iter().map(|it| &it.instance).eq(order.instances.iter().map(|it| &it.0)) {
        fail!(Incompatible, "the transaction now names other instances than when it was started");
    }
    let load = |(named, row): (&Named, &Row)| {
        check_share(row, share)
            .and_then(|()| named.load(row, &surroundings))
            .map_err(|error| error.within(&named.instance))
    };
    let mut slots = named.iter().zip(rows).map(load).collect::<Result<Vec<Slot>>>()?;

    if let Some(revised) = transaction.revise(addrs.pick(&mut slots.iter_mut())) {
        return follow(order, rows, Order::of(&revised, &surroundings.directory)?)
            .map(Verdict::Revised);
    }
    let result = transaction.run(addrs.pick(&mut slots.iter_mut()), &mut tx);
    let answer = encode("the answer", &result)?;
    if result.is_err() {
        return Ok(Verdict::Dropped(Ok(answer)));
    }
    tx.failure.map_or(Ok(()), Err)?;
    let save = |(named, slot): (&Named, &Slot)| {
        let row = slot.new_row().map_err(|error| error.within(&named.instance))?;
        // Once it has committed, its owner could not refuse a state that it cannot read.
        row.iter().try_for_each(|row| load((named, row)).map(drop)).map(|()| row)
    };
    let changes = named.iter().zip(&slots).map(save).collect::<Result<_>>()?;
    Ok(Verdict::Committed(answer, changes, tx.mail))
}
