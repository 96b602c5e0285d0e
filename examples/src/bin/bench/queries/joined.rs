//! The queries that join.

use std::cmp::Reverse;
use std::time::Duration;

use standfast::{Expiry, IterSource, Job, Stream, Timestamp, Update, Window};

use super::windowed::TEN_SECONDS;
use super::{Auction, Bid, Feed};

pub(super) fn local_sellers(events: Feed) -> Stream<(String, String, String, i64)> {
    let sellers = events.people(|it| ["or", "id", "ca"].contains(&&*it.state).then(|| it.clone()));
    let auctions = events.auctions(|it| (it.category == 10).then_some((it.seller, it.id)));
    let pairs = sellers.key_by(|it| it.id).join(auctions.keyed()).inner("sellers");
    pairs.map(|(seller, auction)| (seller.name, seller.city, seller.state, auction))
}

/// The price of each bid that came while its auction was open, after what `about` says of that.
fn valid_prices(events: Feed, about: fn(&Auction) -> i64) -> Stream<([i64; 3], i64)> {
    let open = events.auctions(move |it| Some((it.id, (it.time, [it.id, about(it), it.expires]))));
    let offers = events.bids(|it| (it.auction, (it.time, it.price)));
    open.keyed().join(offers.keyed()).inner("offers").filter_map(
        |((opens, auction @ [.., expires]), (time, price))| {
            (opens..=expires).contains(&time).then_some((auction, price))
        },
    )
}

fn raise(greatest: &mut i64, price: &i64) {
    *greatest = *price.max(greatest);
}

fn add((count, sum): &mut (i64, i64), price: &i64) {
    (*count, *sum) = (*count + 1, *sum + price);
}

pub(super) fn category_means(events: Feed) -> Stream<Update<i64, i64>> {
    valid_prices(events, |auction| auction.category)
        .keyed()
        .aggregate("winners", raise)
        .regroup("auctions", |&[_, category, _], _| category)
        .aggregate("means", add, |(count, sum), price| (*count, *sum) = (*count - 1, *sum - price))
        .map(|update| update.map(|(count, sum)| sum / count))
}

/// A row for each auction that had a bid, when it closes: its seller, itself and the mean.
pub(super) fn seller_means(events: Feed) -> Stream<[i64; 3]> {
    valid_prices(events, |auction| auction.seller)
        .postpone(|&([.., expires], _)| Timestamp::from_millis(expires))
        .keyed()
        .window(Window::tumbling(Duration::from_millis(1)))
        .aggregate("winners", raise)
        .key_by(|sold| sold.key[1])
        .sort_by_time("sales", |sold| sold.key[0])
        .key_by(|sold| sold.key[1])
        .over_last("means", 10, |mean, sold| add(mean, &sold.value))
        .map(|(sold, (count, sum))| [sold.key[1], sold.key[0], sum / count])
}

pub(super) fn new_sellers(events: Feed) -> Stream<(i64, String, i64)> {
    let size = TEN_SECONDS.as_millis() as i64;
    let joined =
        events.people(move |it| Some((it.id, (it.id, it.name.clone(), it.time / size * size))));
    let sellers = events.auctions(|it| Some((it.seller, ())));
    joined
        .keyed()
        .window_join("joined", sellers.keyed(), Window::tumbling(TEN_SECONDS))
        .map(|(row, ())| row)
        .key_by(|&(id, _, start)| (id, start))
        .expire(Expiry::event_time(TEN_SECONDS))
        .deduplicate("once")
}

pub(super) fn winning_bids(events: Feed) -> Stream<Update<(i64, u64), (Auction, Bid)>> {
    let open = events.auctions(|it| Some(it.clone())).key_by(|it| it.id);
    open.join(events.bids(Bid::clone).key_by(|it| it.auction))
        .inner("offers")
        .filter(|(auction, bid)| (auction.time..=auction.expires).contains(&bid.time))
        .key_by(|(auction, _)| auction.id)
        .top("winners", 1, |(_, bid)| (bid.price, Reverse(bid.time)))
}

pub(super) fn with_side_input(job: &Job, events: Feed) -> Stream<([i64; 4], String)> {
    let rows = job
        .source("side-input", IterSource::new((0..10_000).map(|key: i64| (key, key.to_string()))));
    events
        .bids(|it| (it.auction % 10_000, [it.auction, it.bidder, it.price, it.time]))
        .keyed()
        .join_table("enriched", rows.table_by(|(key, _)| *key))
        .map(|(bid, (_, value))| (bid, value))
}

pub(super) fn with_auction(events: Feed) -> Stream<(Bid, Auction)> {
    let chosen = events.auctions(|it| (it.category == 10).then(|| it.clone())).key_by(|it| it.id);
    events.bids(Bid::clone).key_by(|it| it.auction).join(chosen).inner("expanded")
}
