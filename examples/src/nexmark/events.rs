//! The people, auctions and bids of an online auction.

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use serde::{Deserialize, Serialize};
use standfast::{Batch, Failure, Part, Source, Timestamp};

/// What happens. Times are milliseconds since 1970.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants are plain")]
pub enum Event {
    Person(Person),
    Auction(Auction),
    Bid(Bid),
}

/// Someone who has joined. The fields that no query uses are left out.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Person {
    pub id: i64,
    pub name: String,
    pub city: String,
    pub state: String,
    pub time: i64,
}

/// An item for sale.
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Hash, Serialize, Deserialize)]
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

/// The generator's events, always the same.
#[derive(Debug)]
pub struct Events {
    count: u64,
    generator: EventGenerator,
}

impl Events {
    /// `count` events, `per_second` of them in each second of event time. They begin a minute before
    /// midnight.
    pub fn new(count: u64, per_second: usize) -> Self {
        let (base_time, first_rate, next_rate) = (1_700_006_340_000, per_second, per_second);
        let config = NexmarkConfig { base_time, first_rate, next_rate, ..NexmarkConfig::default() };
        Self { count, generator: EventGenerator::new(config) }
    }

    /// The same events, without a job.
    pub fn iter(&self) -> impl Iterator<Item = Event> {
        self.generator.clone().take(self.count as usize).map(trim)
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
    type Record = Event;
    type Position = u64;
    type Reader = EventGenerator;

    async fn open(&self, offset: u64, _: Part) -> Result<EventGenerator, Failure> {
        Ok(self.generator.clone().with_offset(offset))
    }

    async fn read(
        &self,
        generator: &mut EventGenerator,
        batch: &mut Batch<Event>,
    ) -> Result<u64, Failure> {
        // Making an event takes long, and the thread has other work.
        batch.limit(256);
        while generator.offset() < self.count && !batch.is_full() {
            generator.next().into_iter().for_each(|event| batch.push(trim(event)));
        }
        if generator.offset() >= self.count {
            batch.end();
        }
        Ok(generator.offset())
    }
}
