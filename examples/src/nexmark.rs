//! Seven queries of the Nexmark benchmark, over the events of an online auction.

use std::time::Duration;

use nexmark::EventGenerator;
use nexmark::config::NexmarkConfig;
use serde::{Deserialize, Serialize};
use standfast::{
    Batch, Context, Declare, Either, Failure, ListState, Operator, Part, Source, Stream, Timestamp,
    Watermarks, Window,
};

const TEN_SECONDS: Duration = Duration::from_secs(10);

/// The fields of the generator's events that the queries use.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub enum Event {
    Person { id: i64, name: String, city: String, state: String, time: i64 },
    Auction { id: i64, seller: i64, category: i64, time: i64 },
    Bid(Bid),
}

/// An offer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are plain")]
pub struct Bid {
    pub auction: i64,
    pub bidder: i64,
    pub price: i64,
    pub time: i64,
}

/// A row of a query's result: its numbers, and its text.
pub type Row = (Vec<i64>, String);

/// The generator's events, always the same.
#[derive(Debug)]
pub struct Events {
    count: u64,
    generator: EventGenerator,
}

impl Events {
    /// `count` events, `per_second` of them in each second of event time.
    pub fn new(count: u64, per_second: usize) -> Self {
        let (base_time, first_rate, next_rate) = (1_700_000_000_000, per_second, per_second);
        let config = NexmarkConfig { base_time, first_rate, next_rate, ..NexmarkConfig::default() };
        Self { count, generator: EventGenerator::new(config) }
    }

    /// The same events, without a job.
    pub fn iter(&self) -> impl Iterator<Item = Event> {
        self.generator.clone().take(self.count as usize).map(trim)
    }
}

fn trim(event: nexmark::event::Event) -> Event {
    use nexmark::event::Event::{Auction, Bid as Offer, Person};
    let time = event.timestamp() as i64;
    match event {
        Person(it) => {
            Event::Person { id: it.id as i64, name: it.name, city: it.city, state: it.state, time }
        }
        Auction(it) => Event::Auction {
            id: it.id as i64,
            seller: it.seller as i64,
            category: it.category as i64,
            time,
        },
        Offer(it) => {
            let (auction, bidder, price) = (it.auction as i64, it.bidder as i64, it.price as i64);
            Event::Bid(Bid { auction, bidder, price, time })
        }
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

/// A query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Query {
    /// Every bid, with its price in euros
    Q1,
    /// The bids on one auction in 123
    Q2,
    /// Who in three states is selling in category 10
    Q3,
    /// The auctions with most bids in each sliding window
    Q5,
    /// The highest bids in each window
    Q7,
    /// Who opened an auction in the window in which they joined
    Q8,
    /// How many bids each session of a bidder had
    Q11,
}

impl Query {
    /// The query's rows.
    pub fn run(self, events: Stream<Event>) -> Stream<Row> {
        let numbers = |numbers: &[i64]| (numbers.to_vec(), String::new());
        match self {
            Self::Q1 => bids(events)
                .map(move |it| numbers(&[it.auction, it.bidder, it.price * 908 / 1000, it.time])),
            Self::Q2 => bids(events)
                .filter(|it| it.auction % 123 == 0)
                .map(move |it| numbers(&[it.auction, it.price])),
            Self::Q3 => local_sellers(events),
            Self::Q5 => hot_items(timed(events)),
            Self::Q7 => highest_bids(timed(events)),
            Self::Q8 => new_sellers(timed(events)),
            Self::Q11 => bids(timed(events))
                .key_by(|bid| bid.bidder)
                .sessions(TEN_SECONDS)
                .aggregate(
                    "sessions",
                    |count: &mut i64, _| *count += 1,
                    |count, more| *count += more,
                )
                .map(move |it| {
                    numbers(&[it.key, it.value, it.start.as_millis(), it.end.as_millis()])
                }),
        }
    }
}

fn timed(events: Stream<Event>) -> Stream<Event> {
    events.event_time(Watermarks::ordered(), |event| {
        let (Event::Person { time, .. }
        | Event::Auction { time, .. }
        | Event::Bid(Bid { time, .. })) = event;
        Timestamp::from_millis(*time)
    })
}

fn bids(events: Stream<Event>) -> Stream<Bid> {
    events.filter_map(|event| if let Event::Bid(bid) = event { Some(bid) } else { None })
}

/// Joins sellers to their auctions, whichever comes first.
struct Sellers;

const UNCLAIMED: ListState<i64> = ListState::new("unclaimed");

impl Operator for Sellers {
    type Key = i64;
    type In = Either<String, i64>;
    type Out = Row;
    type State = Option<String>;

    fn declare(&self, state: &mut Declare<i64>) {
        state.list(&UNCLAIMED);
    }

    fn process(&self, record: Self::In, cx: &mut Context<'_, Self>) {
        match record {
            Either::Left(seller) => *cx.state() = Some(seller),
            Either::Right(auction) => cx.list(&UNCLAIMED).push(auction),
        }
        let Some(seller) = cx.state().clone() else { return };
        while let Some(auction) = cx.list(&UNCLAIMED).pop_front() {
            cx.emit((vec![auction], seller.clone()));
        }
    }
}

fn local_sellers(events: Stream<Event>) -> Stream<Row> {
    let sellers = events.clone().filter_map(|event| match event {
        Event::Person { id, name, city, state, .. } if ["or", "id", "ca"].contains(&&*state) => {
            Some((id, format!("{name},{city},{state}")))
        }
        _ => None,
    });
    let auctions = events.filter_map(|event| match event {
        Event::Auction { id, seller, category: 10, .. } => Some((seller, id)),
        _ => None,
    });
    sellers.keyed().connect(auctions.keyed()).process("sellers", Sellers)
}

/// The greatest score so far, and all that have it.
#[derive(Clone, Serialize, Deserialize)]
struct Best<T>(i64, Vec<T>);

impl<T> Default for Best<T> {
    fn default() -> Self {
        Self(i64::MIN, Vec::new())
    }
}

impl<T> Best<T> {
    fn offer(&mut self, score: i64, item: T) {
        if score > self.0 {
            *self = Self(score, Vec::new());
        }
        if score == self.0 {
            self.1.push(item);
        }
    }
}

fn hot_items(events: Stream<Event>) -> Stream<Row> {
    let slide = Duration::from_secs(2);
    bids(events)
        .key_by(|bid| bid.auction)
        .window(Window::sliding(TEN_SECONDS, slide))
        .aggregate("counts", |count: &mut i64, _| *count += 1)
        .key_by(|count| count.end)
        .window(Window::tumbling(slide))
        .aggregate("hottest", |best: &mut Best<i64>, count| best.offer(count.value, count.key))
        .flat_map(|window| {
            let (end, Best(count, auctions)) = (window.key.as_millis(), window.value);
            auctions.into_iter().map(move |auction| (vec![auction, count, end], String::new()))
        })
}

fn highest_bids(events: Stream<Event>) -> Stream<Row> {
    bids(events)
        .key_by(|bid| bid.time / TEN_SECONDS.as_millis() as i64)
        .window(Window::tumbling(TEN_SECONDS))
        .aggregate("highest", |best: &mut Best<Bid>, bid| best.offer(bid.price, *bid))
        .flat_map(|window| window.value.1)
        .map(|bid| (vec![bid.auction, bid.price, bid.bidder, bid.time], String::new()))
}

fn new_sellers(events: Stream<Event>) -> Stream<Row> {
    let people = events.clone().filter_map(|event| match event {
        Event::Person { id, name, time, .. } => Some((id, (id, name, time))),
        _ => None,
    });
    let sellers = events.filter_map(|event| match event {
        Event::Auction { seller, .. } => Some((seller, ())),
        _ => None,
    });
    let size = TEN_SECONDS.as_millis() as i64;
    people
        .keyed()
        .window_join("joined", sellers.keyed(), Window::tumbling(TEN_SECONDS))
        .map(move |((id, name, time), ())| (vec![id, time / size * size], name))
        .key_by(|row| row.0.clone())
        .expire(standfast::Expiry::event_time(TEN_SECONDS))
        .deduplicate("once")
}
