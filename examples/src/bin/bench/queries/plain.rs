//! The queries that keep no state.

use std::path::Path;

use standfast::{FileSink, Stream, Zone};

use super::{Bid, Feed, day, minute};

pub(super) fn euros(dollars: i64) -> i64 {
    dollars * 908 / 1000
}

pub(super) fn priced(events: Feed, price: fn(i64) -> i64) -> Stream<(i64, i64, i64, i64, String)> {
    events.bids(move |it| (it.auction, it.bidder, price(it.price), it.time, it.extra.clone()))
}

pub(super) fn log(events: Feed, folder: &Path, zone: Zone) {
    let files = FileSink::csv(folder).partition_by("dt", move |bid: &Bid| day(bid.time, zone));
    events.bids(Bid::clone).sink("files", files.partition_by("hm", |bid| minute(bid.time)));
}

pub(super) fn by_time_of_day(events: Feed) -> Stream<(i64, i64, i64, String, i64, String, usize)> {
    events.some_bids(|it| {
        let price = Some(euros(it.price)).filter(|it| (1_000_001..50_000_000).contains(it))?;
        let time_of_day = match it.time / 3_600_000 % 24 {
            8..=18 => "dayTime",
            ..=6 | 20.. => "nightTime",
            _ => "otherTime",
        };
        let letters = it.extra.matches('c').count();
        Some((
            it.auction,
            it.bidder,
            price,
            time_of_day.to_owned(),
            it.time,
            it.extra.clone(),
            letters,
        ))
    })
}

pub(super) fn with_channel_id(events: Feed) -> Stream<(i64, i64, i64, String, String)> {
    events.some_bids(|it| {
        let known = ["apple", "google", "facebook", "baidu"]
            .iter()
            .position(|name| it.channel.eq_ignore_ascii_case(name));
        let in_url = || {
            it.url.split('&').find_map(|part| part.strip_prefix("channel_id=")).map(String::from)
        };
        let id = known.map(|id| id.to_string()).or_else(in_url)?;
        Some((it.auction, it.bidder, it.price, it.channel.clone(), id))
    })
}

pub(super) fn with_folders(events: Feed) -> Stream<(i64, i64, i64, String, [String; 3])> {
    events.bids(|it| {
        let mut parts = it.url.split('/').skip(3);
        let folders = [(); 3].map(|()| parts.next().unwrap_or_default().to_owned());
        (it.auction, it.bidder, it.price, it.channel.clone(), folders)
    })
}
