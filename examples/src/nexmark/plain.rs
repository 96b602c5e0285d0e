//! The queries that keep no state.

use std::path::Path;

use standfast::{FileSink, Stream, Zone};

use super::{Bid, day, minute};

fn euros(dollars: i64) -> i64 {
    dollars * 908 / 1000
}

pub(super) fn in_euros(bids: Stream<Bid>) -> Stream<(i64, i64, i64, i64, String)> {
    bids.map(|it| (it.auction, it.bidder, euros(it.price), it.time, it.extra))
}

pub(super) fn log(bids: Stream<Bid>, folder: &Path, zone: Zone) {
    let files = FileSink::csv(folder).partition_by("dt", move |bid: &Bid| day(bid.time, zone));
    bids.sink("files", files.partition_by("hm", |bid| minute(bid.time)));
}

pub(super) fn by_time_of_day(
    bids: Stream<Bid>,
) -> Stream<(i64, i64, i64, String, i64, String, usize)> {
    bids.filter(|it| (1_000_001..50_000_000).contains(&euros(it.price))).map(|it| {
        let time_of_day = match it.time / 3_600_000 % 24 {
            8..=18 => "dayTime",
            ..=6 | 20.. => "nightTime",
            _ => "otherTime",
        };
        let letters = it.extra.matches('c').count();
        (it.auction, it.bidder, euros(it.price), time_of_day.to_owned(), it.time, it.extra, letters)
    })
}

pub(super) fn with_channel_id(bids: Stream<Bid>) -> Stream<(i64, i64, i64, String, String)> {
    bids.filter_map(|it| {
        let known = ["apple", "google", "facebook", "baidu"]
            .iter()
            .position(|name| it.channel.eq_ignore_ascii_case(name));
        let in_url = || {
            it.url.split('&').find_map(|part| part.strip_prefix("channel_id=")).map(String::from)
        };
        let id = known.map(|id| id.to_string()).or_else(in_url)?;
        Some((it.auction, it.bidder, it.price, it.channel, id))
    })
}

pub(super) fn with_folders(bids: Stream<Bid>) -> Stream<(i64, i64, i64, String, [String; 3])> {
    bids.map(|it| {
        let mut parts = it.url.split('/').skip(3);
        let folders = [(); 3].map(|()| parts.next().unwrap_or_default().to_owned());
        (it.auction, it.bidder, it.price, it.channel, folders)
    })
}
