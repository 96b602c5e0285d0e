//! The people, auctions and bids of an online auction.

use std::sync::Arc;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use serde::{Deserialize, Serialize};
use standfast::{Batch, Failure, Guarantee, Part, Source, Timestamp};

/// What happens. Times are milliseconds since 1970.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants are plain")]
pub enum Event {
    Person(Person),
    Auction(Auction),
    Bid(Bid),
}

/// Someone who has joined. The fields that no query uses are left out.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Person {
    pub id: i64,
    pub name: String,
    pub city: String,
    pub state: String,
    pub time: i64,
}

/// An item for sale.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Auction {
    pub id: i64,
    pub item: String,
    pub description: String,
    pub initial_bid: i64,
    pub reserve: i64,
    pub time: i64,
    pub expires: i64,
    pub seller: i64,
    pub category: i64,
    pub extra: String,
}

/// An offer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Bid {
    pub auction: i64,
    pub bidder: i64,
    pub price: i64,
    pub channel: String,
    pub url: String,
    pub time: i64,
    pub extra: String,
}

impl Event {
    pub(super) fn time(&self) -> Timestamp {
        let (Self::Person(Person { time, .. })
        | Self::Auction(Auction { time, .. })
        | Self::Bid(Bid { time, .. })) = self;
        Timestamp::from_millis(*time)
    }
}

/// The generator's events, always the same, and all made beforehand. It gives them without a copy.
#[derive(Clone, Debug)]
pub struct Events(Arc<[Arc<Event>]>);

impl Events {
    /// `count` events, `per_second` of them in each second of event time. They begin a minute before
    /// midnight.
    pub fn new(count: usize, per_second: usize) -> Self {
        let (base_time, first_rate, next_rate) = (1_700_006_340_000, per_second, per_second);
        let config = NexmarkConfig { base_time, first_rate, next_rate, ..NexmarkConfig::default() };
        // In two steps, so that they lie side by side as the peers' do.
        let events: Vec<_> = EventGenerator::new(config).take(count).map(trim).collect();
        Self(events.iter().map(|event| Arc::new(event.clone())).collect())
    }

    /// The same events, without a job.
    pub fn iter(&self) -> impl Iterator<Item = &Event> {
        self.0.iter().map(Arc::as_ref)
    }
}

fn trim(event: nexmark::event::Event) -> Event {
    let time = event.timestamp() as i64;
    match event {
        nexmark::event::Event::Person(it) => Event::Person(Person {
            id: it.id as i64,
            name: it.name,
            city: it.city,
            state: it.state,
            time,
        }),
        nexmark::event::Event::Auction(it) => Event::Auction(Auction {
            id: it.id as i64,
            item: it.item_name,
            description: it.description,
            initial_bid: it.initial_bid as i64,
            reserve: it.reserve as i64,
            time,
            expires: it.expires as i64,
            seller: it.seller as i64,
            category: it.category as i64,
            extra: it.extra,
        }),
        nexmark::event::Event::Bid(it) => Event::Bid(Bid {
            auction: it.auction as i64,
            bidder: it.bidder as i64,
            price: it.price as i64,
            channel: it.channel,
            url: it.url,
            time,
            extra: it.extra,
        }),
    }
}

impl Source for Events {
    type Record = Arc<Event>;
    type Position = usize;
    type Reader = usize;

    async fn open(&self, next: usize, _: Part) -> Result<usize, Failure> {
        Ok(next)
    }

    async fn read(
        &self,
        next: &mut usize,
        batch: &mut Batch<Arc<Event>>,
    ) -> Result<usize, Failure> {
        while let Some(event) = self.0.get(*next).filter(|_| !batch.is_full()) {
            batch.push(event.clone());
            *next += 1;
        }
        if *next >= self.0.len() {
            batch.end();
        }
        Ok(*next)
    }

    fn is_bounded(&self) -> bool {
        true
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}
