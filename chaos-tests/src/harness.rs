//! One operator, worked by hand.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use standfast::internal::{self, Plan, Rig};
use standfast::{
    BroadcastState, Config, Data, IterSource, Job, Key, ListState, MapState, Operator, Result,
    Timestamp,
};

/// Runs one keyed operator on the calling thread, with clocks that move only when told to. Each
/// call returns what the operator emitted. The wall clock starts at 0.
///
/// ```
/// # use standfast::{Context, Operator, Timer, Timestamp};
/// # struct Alarm;
/// # impl Operator for Alarm {
/// #     type Key = u8; type In = (); type Out = u8; type State = ();
/// #     fn process(&self, (): (), cx: &mut Context<'_, Self>) {
/// #         cx.set_timer(Timer::processing(cx.now() + Duration::from_secs(60)));
/// #     }
/// #     fn on_timer(&self, _: Timer, cx: &mut Context<'_, Self>) { cx.emit(*cx.key()) }
/// # }
/// use std::time::Duration;
///
/// let mut alarm = standfast_chaos::Harness::new(Alarm)?;
/// assert!(alarm.push(7, ())?.is_empty());
/// alarm.restore()?;
/// assert_eq!(alarm.advance_clock(Duration::from_secs(60))?, [7]);
/// # Ok::<(), standfast::Error>(())
/// ```
#[derive(Debug)]
pub struct Harness<O> {
    rig: Rig,
    now: Timestamp,
    operator: PhantomData<O>,
}

impl<O: Operator> Harness<O> {
    /// A harness around `operator`.
    pub fn new(operator: O) -> Result<Self> {
        let job = Job::new("harness");
        let input = job.source("input", IterSource::<(O::Key, O::In)>::new([]));
        input.keyed().process("operator", operator).for_each("output", drop);
        let plan = Plan::new(Arc::new(internal::graph(job)), Config::new())?;
        Ok(Self {
            rig: Rig::new(plan, "operator")?,
            now: Timestamp::default(),
            operator: PhantomData,
        })
    }

    /// Hands over a record that has no event time.
    pub fn push(&mut self, key: O::Key, record: O::In) -> Result<Vec<O::Out>> {
        self.push_at(key, record, Timestamp::MIN)
    }

    /// Hands over a record with an event time.
    pub fn push_at(&mut self, key: O::Key, record: O::In, time: Timestamp) -> Result<Vec<O::Out>> {
        self.rig.offer(Some((key, record)), time);
        self.work()
    }

    /// Sets an item of the operator's broadcast state, or removes it with `None`. That starts empty.
    pub fn broadcast<I: Key, V: Data>(
        &mut self,
        state: &BroadcastState<I, V>,
        item: I,
        value: Option<V>,
    ) -> Result<()> {
        self.rig.broadcast(state, item, value)
    }

    /// Moves the watermark, which fires event-time timers.
    pub fn advance_watermark(&mut self, to: Timestamp) -> Result<Vec<O::Out>> {
        self.rig.offer(None::<(O::Key, O::In)>, to);
        self.work()
    }

    /// Moves the wall clock, which fires processing-time timers.
    pub fn advance_clock(&mut self, by: Duration) -> Result<Vec<O::Out>> {
        self.now = self.now + by;
        self.work()
    }

    /// Encodes all state and timers, and goes on from what is decoded, as after a restart.
    pub fn restore(&mut self) -> Result<()> {
        self.rig.restore()
    }

    /// The state of `key`.
    pub fn state(&mut self, key: O::Key) -> Result<Option<O::State>> {
        self.rig.state(key)
    }

    /// The items that `key` has in `map`, in order.
    pub fn map<I: Key, V: Data>(
        &mut self,
        map: &MapState<I, V>,
        key: O::Key,
    ) -> Result<Vec<(I, V)>> {
        self.rig.map(map, &key)
    }

    /// The values that `key` has in `list`, oldest first.
    pub fn list<V: Data>(&mut self, list: &ListState<V>, key: O::Key) -> Result<Vec<V>> {
        self.rig.list(list, &key)
    }

    /// How many records the operator has counted as late.
    pub fn late(&self) -> u64 {
        self.rig.late()
    }

    fn work(&mut self) -> Result<Vec<O::Out>> {
        Ok(self.rig.work(self.now)?.into_iter().map(|(record, _)| record).collect())
    }
}
