//! The queries whose aggregates run on.

use serde::{Deserialize, Serialize};
use standfast::{Distinct, Stream, Update, Zone};

use super::{Feed, Total, day, minute};

/// Of all bids, and of the cheap, the middling and the dear.
type Counts = [i64; 4];

/// The places in [`Counts`] that a bid has, the narrower first.
fn classes(price: i64) -> [usize; 2] {
    [1 + usize::from(price >= 10_000) + usize::from(price >= 1_000_000), 0]
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Activity(Counts, Counts, Counts);

impl Total for Activity {
    fn total(&self) -> i64 {
        [self.0, self.1, self.2].total()
    }
}

impl Activity {
    fn add(
        &mut self,
        &[auction, bidder, price]: &[i64; 3],
        seen: &mut Distinct<'_, (bool, u8, i64)>,
    ) {
        let Self(bids, bidders, auctions) = self;
        for class in classes(price) {
            bids[class] += 1;
        }
        for (counts, is_auction, id) in [(bidders, false, bidder), (auctions, true, auction)] {
            // What its own class has had, the class of all has had too.
            let new = classes(price)
                .into_iter()
                .take_while(|&it| seen.insert((is_auction, it as u8, id)));
            for class in new {
                counts[class] += 1;
            }
        }
    }
}

pub(super) fn days(events: Feed, zone: Zone) -> Stream<Update<String, Activity>> {
    events
        .bids(move |it| (day(it.time, zone), [it.auction, it.bidder, it.price]))
        .keyed()
        .aggregate_distinct("days", Activity::add)
}

pub(super) fn channels(
    events: Feed,
    zone: Zone,
) -> Stream<Update<(String, String), (String, Activity)>> {
    events
        .bids(move |it| {
            ((it.channel.clone(), day(it.time, zone)), (it.time, [it.auction, it.bidder, it.price]))
        })
        .keyed()
        .aggregate_distinct(
            "channels",
            |(last, activity): &mut (i64, Activity), (time, bid), seen| {
                *last = *time.max(last);
                activity.add(bid, seen);
            },
        )
        .map(|update| update.map(|(last, activity)| (minute(last), activity)))
}

/// The counts, and the least, the greatest, the mean and the sum of the prices.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Prices(Counts, [i64; 4]);

impl Total for Prices {
    fn total(&self) -> i64 {
        [self.0, self.1].total()
    }
}

pub(super) fn auctions(events: Feed, zone: Zone) -> Stream<Update<(i64, String), Prices>> {
    let add = |Prices(counts, [least, greatest, mean, sum]): &mut Prices, &price: &i64| {
        for class in classes(price) {
            counts[class] += 1;
        }
        *least = if counts[0] == 1 { price } else { price.min(*least) };
        (*greatest, *sum) = (price.max(*greatest), *sum + price);
        *mean = *sum / counts[0];
    };
    events
        .bids(move |it| ((it.auction, day(it.time, zone)), it.price))
        .keyed()
        .aggregate("auctions", add)
}
