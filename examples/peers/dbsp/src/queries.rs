//! The queries of `examples/src/bin/bench/queries`, with the same columns. Left out are q6, q10, q11 and q12, for
//! which dbsp has no operator: it has no sink, sessions or clock.
//!
//! Input is only ever added, so what can uses `chain_aggregate`, which keeps no history. A window is a
//! group like any other: its row is updated, and its state stays.

use std::cmp::Ordering;
use std::sync::Arc;

use dbsp::operator::{CmpFunc, Max};
use dbsp::utils::{Tup2, Tup3, Tup4, Tup5, Tup7};
use dbsp::{DBData, OrdIndexedZSet, OrdZSet, RootCircuit, Stream};

use crate::answer::Answer;
use crate::{Auction, Bid, Person};

type Rows<T> = Stream<RootCircuit, OrdZSet<T>>;
type Keyed<K, V> = Stream<RootCircuit, OrdIndexedZSet<K, V>>;
/// Of all bids, and of the cheap, the middling and the dear.
type Counts = Tup4<i64, i64, i64, i64>;

pub struct Inputs {
    pub people: Rows<Person>,
    pub auctions: Rows<Auction>,
    pub bids: Rows<Bid>,
    pub side: Rows<Tup2<i64, String>>,
}

type Query = fn(&Inputs, &Arc<Answer>);

pub const ALL: [(&str, Query); 19] = [
    ("q0", |it, out| out.rows(it.bids.map(|b| Tup5(b.1, b.2, b.3, b.6, b.7.clone())))),
    ("q1", |it, out| out.rows(it.bids.map(|b| Tup5(b.1, b.2, euros(b), b.6, b.7.clone())))),
    ("q2", |it, out| out.rows(it.bids.flat_map(|b| (b.1 % 123 == 0).then_some(Tup2(b.1, b.3))))),
    ("q3", local_sellers),
    ("q4", category_means),
    ("q5", hot_items),
    ("q7", highest_bids),
    ("q8", new_sellers),
    ("q9", winning_bids),
    ("q13", with_side_input),
    ("q14", by_time_of_day),
    ("q15", |it, out| out.keyed(activity(it, |b| day(b.6)))),
    ("q16", channels),
    ("q17", auction_prices),
    ("q18", |it, out| out.keyed(greatest(&it.bids.map_index(|b| (Tup2(b.2, b.1), b.clone()))))),
    ("q19", top_bids),
    ("q20", with_auction),
    ("q21", with_channel_id),
    ("q22", with_folders),
];

fn euros(bid: &Bid) -> i64 {
    bid.3 * 908 / 1000
}

/// All events fall within November 2023.
fn day(time: i64) -> String {
    format!("2023-11-{:02}", time / 86_400_000 - 19_661)
}

fn greatest<K: DBData, V: DBData>(rows: &Keyed<K, V>) -> Keyed<K, V> {
    rows.chain_aggregate(
        |row, _| row.clone(),
        |best, row, _| if *row > best { row.clone() } else { best },
    )
}

fn local_sellers(it: &Inputs, out: &Arc<Answer>) {
    let sellers = it.people.flat_map_index(|p| {
        ["or", "id", "ca"]
            .contains(&&*p.3)
            .then(|| (p.0, Tup3(p.1.clone(), p.2.clone(), p.3.clone())))
    });
    let auctions = it.auctions.flat_map_index(|a| (a.8 == 10).then_some((a.7, a.0)));
    out.rows(sellers.join(&auctions, |_, seller, id| Tup2(seller.clone(), *id)));
}

fn category_means(it: &Inputs, out: &Arc<Answer>) {
    let (open, offers) = (
        it.auctions.map_index(|a| (a.0, Tup3(a.5, a.6, a.8))),
        it.bids.map_index(|b| (b.1, Tup2(b.6, b.3))),
    );
    let valid = open.join_index(&offers, |&id, a, b| {
        (a.0..=a.1).contains(&b.0).then_some((Tup2(id, a.2), b.1))
    });
    let prices = greatest(&valid).map_index(|(auction, price)| (auction.1, *price));
    out.keyed(
        prices.aggregate_linear_postprocess(
            |price| Tup2(1i64, *price),
            |Tup2(count, sum)| sum / count,
        ),
    );
}

fn hot_items(it: &Inputs, out: &Arc<Answer>) {
    let slices = it.bids.map_index(|b| (Tup2(b.6 / 2000, b.1), ()));
    let windows = slices.flat_map_index(|(&Tup2(slice, auction), _)| {
        (1..=5).map(move |n| (Tup2((slice + n) * 2000, auction), ()))
    });
    let counts = windows.aggregate_linear_postprocess(|_| 1i64, |count| count);
    let most = counts
        .map_index(|(key, count)| (key.0, *count))
        .aggregate(Max)
        .map_index(|(end, count)| (Tup2(*end, *count), ()));
    let counts = counts.map_index(|(key, count)| (Tup2(key.0, *count), key.1));
    out.rows(most.join(&counts, |key, _, auction| Tup3(*auction, key.1, key.0)));
}

fn highest_bids(it: &Inputs, out: &Arc<Answer>) {
    let row = |b: &Bid| Tup5(b.3, b.1, b.2, b.6, b.7.clone());
    let best = it.bids.map_index(move |b| (b.6 / 10_000, row(b))).chain_aggregate(
        |bid, _| vec![bid.clone()],
        |mut best, bid, _| {
            best.retain(|other| other.0 >= bid.0);
            best.extend(best.first().is_none_or(|other| other.0 == bid.0).then(|| bid.clone()));
            best
        },
    );
    out.rows(best.flat_map(|(_, best)| best.clone()));
}

fn new_sellers(it: &Inputs, out: &Arc<Answer>) {
    let people = it.people.map_index(|p| (Tup2(p.0, p.4 / 10_000), p.1.clone()));
    let sellers = it.auctions.map_index(|a| (Tup2(a.7, a.5 / 10_000), ())).distinct();
    out.rows(people.join(&sellers, |key, name, _| Tup3(key.0, name.clone(), key.1 * 10_000)));
}

fn winning_bids(it: &Inputs, out: &Arc<Answer>) {
    let (open, offers) =
        (it.auctions.map_index(|a| (a.0, a.clone())), it.bids.map_index(|b| (b.1, b.clone())));
    let valid = open.join_index(&offers, |&id, a, b| {
        (a.5..=a.6).contains(&b.6).then(|| (Tup2(id, 1i64), Tup2(b.clone(), a.clone())))
    });
    let rank = |pair: &Tup2<Bid, Auction>| (-pair.0.3, pair.0.0);
    out.keyed(valid.chain_aggregate(
        |pair, _| pair.clone(),
        move |best, pair, _| if rank(pair) < rank(&best) { pair.clone() } else { best },
    ));
}

fn with_side_input(it: &Inputs, out: &Arc<Answer>) {
    let (bids, side) = (
        it.bids.map_index(|b| (b.1 % 10_000, Tup4(b.1, b.2, b.3, b.6))),
        it.side.map_index(|row| (row.0, row.1.clone())),
    );
    out.rows(bids.join(&side, |_, bid, text| Tup2(*bid, text.clone())));
}

fn by_time_of_day(it: &Inputs, out: &Arc<Answer>) {
    out.rows(it.bids.flat_map(|b| {
        (1_000_001..50_000_000).contains(&euros(b)).then(|| {
            let time_of_day = match b.6 / 3_600_000 % 24 {
                8..=18 => "dayTime",
                ..=6 | 20.. => "nightTime",
                _ => "otherTime",
            };
            Tup7(
                b.1,
                b.2,
                euros(b),
                time_of_day.to_owned(),
                b.6,
                b.7.clone(),
                b.7.matches('c').count() as i64,
            )
        })
    }));
}

fn class(price: i64) -> i64 {
    1 + i64::from(price >= 10_000) + i64::from(price >= 1_000_000)
}

fn one_at(place: i64) -> Counts {
    let [a, b, c, d] = [0, 1, 2, 3].map(|it| i64::from(it == place));
    Tup4(a, b, c, d)
}

/// Counts bids, bidders and auctions.
fn activity<K: DBData>(
    it: &Inputs,
    key_of: fn(&Bid) -> K,
) -> Keyed<K, Tup3<Counts, Counts, Counts>> {
    let bids = it.bids.map_index(move |b| (key_of(b), Tup3(class(b.3), b.2, b.1)));
    let seen = bids.flat_map_index(|(key, &Tup3(class, bidder, auction))| {
        [(4, bidder), (4 + class, bidder), (8, auction), (8 + class, auction)]
            .map(|(place, id)| (Tup2(id, key.clone()), place))
    });
    let firsts = seen.distinct().map_index(|(key, place)| (key.1.clone(), *place));
    let all = bids.flat_map_index(|(key, bid)| [0, bid.0].map(|place| (key.clone(), place)));
    all.plus(&firsts).aggregate_linear_postprocess(
        |&place| Tup3(one_at(place), one_at(place - 4), one_at(place - 8)),
        |counts| counts,
    )
}

fn channels(it: &Inputs, out: &Arc<Answer>) {
    let key_of = |b: &Bid| Tup2(b.4.clone(), day(b.6));
    let last = greatest(&it.bids.map_index(move |b| (key_of(b), b.6 / 60_000)));
    out.rows(activity(it, key_of).join(&last, |key, counts, minute| {
        Tup3(key.clone(), format!("{:02}:{:02}", minute / 60 % 24, minute % 60), *counts)
    }));
}

fn auction_prices(it: &Inputs, out: &Arc<Answer>) {
    let add = |Tup2(counts, prices): Tup2<Counts, Counts>, &price: &i64, times: i64| {
        let (one, sum) = (one_at(class(price)), prices.3 + price * times);
        let counts = Tup4(
            counts.0 + times,
            counts.1 + one.1 * times,
            counts.2 + one.2 * times,
            counts.3 + one.3 * times,
        );
        Tup2(counts, Tup4(prices.0.min(price), prices.1.max(price), sum / counts.0, sum))
    };
    let first = move |price: &i64, times| {
        add(Tup2(Counts::default(), Tup4(i64::MAX, 0, 0, 0)), price, times)
    };
    out.keyed(it.bids.map_index(|b| (Tup2(b.1, day(b.6)), b.3)).chain_aggregate(first, add));
}

struct Dearest;

impl CmpFunc<Bid> for Dearest {
    fn cmp(left: &Bid, right: &Bid) -> Ordering {
        (-left.3, left.0).cmp(&(-right.3, right.0))
    }
}

fn top_bids(it: &Inputs, out: &Arc<Answer>) {
    let bids = it.bids.map_index(|b| (b.1, b.clone()));
    out.keyed(
        bids.topk_row_number_custom_order::<Dearest, _, _>(10, |rank, bid| Tup2(rank, bid.clone())),
    );
}

fn with_auction(it: &Inputs, out: &Arc<Answer>) {
    let chosen = it.auctions.flat_map_index(|a| (a.8 == 10).then(|| (a.0, a.clone())));
    out.rows(
        it.bids.map_index(|b| (b.1, b.clone())).join(&chosen, |_, b, a| Tup2(b.clone(), a.clone())),
    );
}

fn with_channel_id(it: &Inputs, out: &Arc<Answer>) {
    out.rows(it.bids.flat_map(|b| {
        let known = ["apple", "google", "facebook", "baidu"]
            .iter()
            .position(|name| b.4.eq_ignore_ascii_case(name));
        let in_url =
            || b.5.split('&').find_map(|part| part.strip_prefix("channel_id=")).map(String::from);
        Some(Tup5(b.1, b.2, b.3, b.4.clone(), known.map(|id| id.to_string()).or_else(in_url)?))
    }));
}

fn with_folders(it: &Inputs, out: &Arc<Answer>) {
    out.rows(it.bids.map(|bid| {
        let mut parts = bid.5.split('/').skip(3);
        let [a, b, c] = [(); 3].map(|()| parts.next().unwrap_or_default().to_owned());
        Tup7(bid.1, bid.2, bid.3, bid.4.clone(), a, b, c)
    }));
}
