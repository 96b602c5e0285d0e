//! The 23 queries of the Nexmark benchmark, with built-in operators alone.

mod events;
mod joined;
mod plain;
mod running;
mod total;
mod windowed;

use std::path::Path;
use std::sync::Arc;

use standfast::{Data, Job, Key, Stream, Update, Watermarks, Zone};

pub use self::events::{Auction, Bid, Event, Events, Person};
pub use self::total::Total;

/// Where a query's result goes.
pub trait Results {
    /// Takes rows that never change.
    fn rows<T: Data + Total>(self, rows: Stream<T>);

    /// Takes rows that do.
    fn updates<K: Key + Total, V: Data + Total>(self, updates: Stream<Update<K, V>>);
}

/// A query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Query {
    /// Every bid
    Q0,
    /// Every bid, with its price in euros
    Q1,
    /// The bids on one auction in 123
    Q2,
    /// Who in three states is selling in category 10
    Q3,
    /// The mean winning price in each category
    Q4,
    /// The auctions with most bids in each sliding window
    Q5,
    /// The mean price of each seller's last ten auctions
    Q6,
    /// The highest bids in each window
    Q7,
    /// Who opened an auction in the window in which they joined
    Q8,
    /// The winning bid of each auction
    Q9,
    /// Every bid, into a folder for each day and minute
    Q10,
    /// How many bids each session of a bidder had
    Q11,
    /// How many bids each bidder made in ten seconds of the wall clock
    Q12,
    /// Every bid, with a row of a table
    Q13,
    /// The bids in a range of prices, with their time of day
    Q14,
    /// Bids, bidders and auctions of each day, by price
    Q15,
    /// The same for each channel
    Q16,
    /// The bids and prices of each auction and day
    Q17,
    /// Each bidder's last bid on each auction
    Q18,
    /// The ten highest bids on each auction
    Q19,
    /// The bids in category 10, with their auction
    Q20,
    /// Every bid, with the id of its channel
    Q21,
    /// Every bid, with three parts of its URL
    Q22,
}

impl Query {
    /// Adds the query to `job`. Only q10 writes to `folder`, and not to `results`.
    pub fn run(
        self,
        job: &Job,
        events: Stream<Arc<Event>>,
        folder: &Path,
        results: impl Results,
    ) -> standfast::Result<()> {
        let (events, utc): (_, Zone) = (Feed(events), "UTC".parse()?);
        match self {
            Self::Q0 => results.rows(plain::priced(events, |dollars| dollars)),
            Self::Q1 => results.rows(plain::priced(events, plain::euros)),
            Self::Q2 => results.rows(
                events.some_bids(|it| (it.auction % 123 == 0).then_some((it.auction, it.price))),
            ),
            Self::Q3 => results.rows(joined::local_sellers(events)),
            Self::Q4 => results.updates(joined::category_means(events)),
            Self::Q5 => results.rows(windowed::hot_items(events.timed())),
            Self::Q6 => results.rows(joined::seller_means(events.timed())),
            Self::Q7 => results.rows(windowed::highest_bids(events.timed())),
            Self::Q8 => results.rows(joined::new_sellers(events.timed())),
            Self::Q9 => results.updates(joined::winning_bids(events)),
            Self::Q10 => plain::log(events, folder, utc),
            Self::Q11 => results.rows(windowed::sessions(events.timed())),
            Self::Q12 => results.rows(windowed::by_wall_clock(events)),
            Self::Q13 => results.rows(joined::with_side_input(job, events)),
            Self::Q14 => results.rows(plain::by_time_of_day(events)),
            Self::Q15 => results.updates(running::days(events, utc)),
            Self::Q16 => results.updates(running::channels(events, utc)),
            Self::Q17 => results.updates(running::auctions(events, utc)),
            Self::Q18 => {
                let bids = events.timed().bids(Bid::clone);
                results.updates(bids.key_by(|it| (it.bidder, it.auction)).last("last"))
            }
            Self::Q19 => {
                let bids = events.bids(Bid::clone);
                results.updates(bids.key_by(|it| it.auction).top("top", 10, |it| it.price))
            }
            Self::Q20 => results.rows(joined::with_auction(events)),
            Self::Q21 => results.rows(plain::with_channel_id(events)),
            Self::Q22 => results.rows(plain::with_folders(events)),
        }
        Ok(())
    }
}

/// The events, of which a query copies what it needs.
struct Feed(Stream<Arc<Event>>);

impl Feed {
    fn timed(self) -> Self {
        Self(self.0.event_time(Watermarks::ordered(), |event| event.time()))
    }

    fn bids<U: Data>(&self, pick: impl Fn(&Bid) -> U + Send + Sync + 'static) -> Stream<U> {
        self.some_bids(move |bid| Some(pick(bid)))
    }

    fn some_bids<U: Data>(
        &self,
        pick: impl Fn(&Bid) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.0
            .clone()
            .filter_map_borrowed(move |it| if let Event::Bid(it) = &**it { pick(it) } else { None })
    }

    fn auctions<U: Data>(
        &self,
        pick: impl Fn(&Auction) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.0.clone().filter_map_borrowed(move |it| {
            if let Event::Auction(it) = &**it { pick(it) } else { None }
        })
    }

    fn people<U: Data>(
        &self,
        pick: impl Fn(&Person) -> Option<U> + Send + Sync + 'static,
    ) -> Stream<U> {
        self.0.clone().filter_map_borrowed(move |it| {
            if let Event::Person(it) = &**it { pick(it) } else { None }
        })
    }
}

/// Like `2023-11-14`.
fn day(time: i64, zone: Zone) -> String {
    zone.date(standfast::Timestamp::from_millis(time))
}

/// Like `23:59`, in UTC.
fn minute(time: i64) -> String {
    format!("{:02}:{:02}", time / 3_600_000 % 24, time / 60_000 % 60)
}
