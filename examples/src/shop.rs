//! A ticket shop. An event counts its free seats, and an order holds some until it is paid or expires.

use std::time::Duration;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use standfast::{Actor, Actors, Cx, Failure, Handles, Job, When};

/// Charges an order so many cents under an idempotency key, and says whether the card was good.
pub type Charge =
    dyn Fn(String, u64, String) -> BoxFuture<'static, Result<bool, Failure>> + Send + Sync;

/// What the handlers need from the program.
#[expect(missing_debug_implementations, reason = "it holds a function")]
pub struct Setup {
    /// The payment service.
    pub charge: Box<Charge>,
    /// How long an order may take to pay.
    pub hold: Duration,
}

/// The handles to the shop's two actors.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names are the descriptions")]
pub struct Shop {
    pub events: Actors<Event>,
    pub orders: Actors<Order>,
}

/// Adds the shop to `job`.
pub fn shop(job: &Job, setup: Setup) -> Shop {
    job.share(setup);
    let events =
        job.actor("events").handles::<Open>().handles::<Reserve>().handles::<Release>().add();
    let orders = job.actor("orders").handles::<Place>().handles::<Pay>().handles::<Expire>().add();
    Shop { events, orders }
}

/// Why an order is not taken further.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names are the descriptions")]
pub enum Refusal {
    NoSuchEvent,
    NoSuchOrder,
    Failed(standfast::Error),
}

impl From<standfast::Error> for Refusal {
    fn from(error: standfast::Error) -> Self {
        Self::Failed(error)
    }
}

/// One event.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Event {
    /// The seats that no order has, once it is open.
    pub free: Option<u32>,
}

impl Actor for Event {
    type Key = String;
}

/// Opens an event with so many seats, unless it is open.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "the name is the description")]
pub struct Open {
    pub seats: u32,
}

impl Handles<Open> for Event {
    type Answer = ();

    async fn handle(&mut self, Open { seats }: Open, _: &Cx<Self>) {
        self.free.get_or_insert(seats);
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Reserve(u32);

impl Handles<Reserve> for Event {
    type Answer = Result<bool, Refusal>;

    async fn handle(&mut self, Reserve(seats): Reserve, cx: &Cx<Self>) -> Self::Answer {
        let Some(free) = &mut self.free else {
            cx.delete();
            return Err(Refusal::NoSuchEvent);
        };
        Ok(free.checked_sub(seats).map(|left| *free = left).is_some())
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Release(u32);

impl Handles<Release> for Event {
    type Answer = ();

    async fn handle(&mut self, Release(seats): Release, _: &Cx<Self>) {
        self.free = self.free.map(|free| free + seats);
    }
}

/// How far an order has come. All but `Held` are final.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "the names are the descriptions")]
pub enum Status {
    Held,
    SoldOut,
    Confirmed,
    Declined,
    Expired,
}

/// One order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Order {
    /// It has one once it is placed.
    pub status: Option<Status>,
    wanted: Place,
}

impl Actor for Order {
    type Key = String;
}

impl Order {
    /// The new status shows only when the handler ends, and by then the seats are free.
    async fn give_up(&mut self, status: Status, cx: &Cx<Self>) -> Result<(), Refusal> {
        cx.call(&Event::at(self.wanted.event.clone()), Release(self.wanted.seats)).await?;
        self.status = Some(status);
        Ok(())
    }
}

/// Places an order, unless it is placed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs, reason = "the names are the descriptions")]
pub struct Place {
    pub event: String,
    pub seats: u32,
    pub cents: u64,
}

impl Handles<Place> for Order {
    type Answer = Result<Status, Refusal>;

    async fn handle(&mut self, wanted: Place, cx: &Cx<Self>) -> Self::Answer {
        if let Some(status) = self.status {
            return Ok(status);
        }
        let reserved = cx.call(&Event::at(wanted.event.clone()), Reserve(wanted.seats)).await?;
        let status =
            if reserved.inspect_err(|_| cx.delete())? { Status::Held } else { Status::SoldOut };
        if status == Status::Held {
            cx.set_timer("hold", When::After(cx.shared::<Setup>().hold), Expire);
        }
        *self = Self { status: Some(status), wanted };
        Ok(status)
    }
}

/// Charges an order that is held.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pay;

impl Handles<Pay> for Order {
    type Answer = Result<Status, Refusal>;

    async fn handle(&mut self, _: Pay, cx: &Cx<Self>) -> Self::Answer {
        if self.status == Some(Status::Held) {
            let (setup, order, cents) = (cx.shared::<Setup>(), cx.key().clone(), self.wanted.cents);
            if cx
                .effect("charge", move |call| (setup.charge)(order, cents, call.idempotency_key()))
                .await?
            {
                self.status = Some(Status::Confirmed);
            } else {
                self.give_up(Status::Declined, cx).await?;
            }
            cx.cancel_timer("hold");
        }
        self.status.ok_or(Refusal::NoSuchOrder).inspect_err(|_| cx.delete())
    }
}

#[derive(Clone, Serialize, Deserialize)]
struct Expire;

impl Handles<Expire> for Order {
    type Answer = Result<(), Refusal>;

    async fn handle(&mut self, _: Expire, cx: &Cx<Self>) -> Self::Answer {
        self.give_up(Status::Expired, cx).await
    }
}
