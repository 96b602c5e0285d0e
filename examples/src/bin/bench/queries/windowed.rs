//! The queries over windows.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use standfast::{Stream, Window, Windowed};

use super::Feed;

pub(super) const TEN_SECONDS: Duration = Duration::from_secs(10);

/// The greatest score so far, and all that have it.
#[derive(Clone, Serialize, Deserialize)]
struct Best<T>(i64, Vec<T>);

impl<T> Default for Best<T> {
    fn default() -> Self {
        Self(i64::MIN, Vec::new())
    }
}

impl<T: Clone> Best<T> {
    fn offer(&mut self, score: i64, item: &T) {
        if score > self.0 {
            *self = Self(score, Vec::new());
        }
        if score == self.0 {
            self.1.push(item.clone());
        }
    }
}

fn count(count: &mut i64, (): &()) {
    *count += 1;
}

fn row(it: Windowed<i64, i64>) -> [i64; 4] {
    [it.key, it.value, it.start.as_millis(), it.end.as_millis()]
}

pub(super) fn hot_items(events: Feed) -> Stream<[i64; 3]> {
    let slide = Duration::from_secs(2);
    events
        .bids(|bid| (bid.auction, ()))
        .keyed()
        .window(Window::sliding(TEN_SECONDS, slide))
        .combine("counts", count, |count, more| *count += more)
        .key_by(|count| count.end)
        .window(Window::tumbling(slide))
        .aggregate("hottest", |best: &mut Best<i64>, count| best.offer(count.value, &count.key))
        .flat_map(|window| {
            let (end, Best(count, auctions)) = (window.key.as_millis(), window.value);
            auctions.into_iter().map(move |auction| [auction, count, end])
        })
}

pub(super) fn highest_bids(events: Feed) -> Stream<(i64, i64, i64, i64, String)> {
    events
        .bids(|bid| (bid.auction, bid.price, bid.bidder, bid.time, bid.extra.clone()))
        .key_by(|(.., time, _)| time / TEN_SECONDS.as_millis() as i64)
        .window(Window::tumbling(TEN_SECONDS))
        .aggregate("highest", |best: &mut Best<_>, bid @ &(_, price, ..)| best.offer(price, bid))
        .flat_map(|window| window.value.1)
}

pub(super) fn sessions(events: Feed) -> Stream<[i64; 4]> {
    let sessions = events.bids(|bid| (bid.bidder, ())).keyed().sessions(TEN_SECONDS);
    sessions.aggregate("sessions", count, |count, more| *count += more).map(row)
}

pub(super) fn by_wall_clock(events: Feed) -> Stream<[i64; 4]> {
    let windows = events.bids(|bid| (bid.bidder, ())).keyed().window(Window::tumbling(TEN_SECONDS));
    windows.on_wall_clock().aggregate("counts", count).map(row)
}
