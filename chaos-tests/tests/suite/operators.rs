//! One operator, worked by hand.

use standfast::{
    BroadcastState, Context, Declare, ListState, MapState, Operator, Timer, Timestamp,
};
use standfast_chaos::Harness;

use crate::reference::ms;

/// Reports a key that has been silent for 10 ms of event time, or a second of wall-clock time.
struct Silence;

impl Operator for Silence {
    type Key = char;
    type In = ();
    type Out = (char, bool);
    type State = Timestamp;

    fn process(&self, (): (), cx: &mut Context<'_, Self>) {
        if cx.time() < cx.watermark() {
            return cx.count_late();
        }
        let until = cx.time() + ms(10);
        let before = std::mem::replace(&mut *cx.state(), until);
        cx.cancel_timer(Timer::event(before));
        cx.set_timer(Timer::event(until));
        cx.set_timer(Timer::processing(cx.now() + ms(1000)));
    }

    fn on_timer(&self, timer: Timer, cx: &mut Context<'_, Self>) {
        cx.emit((*cx.key(), timer.is_event_time()));
    }
}

#[test]
fn the_harness_fires_timers_by_hand_and_through_a_restore() -> standfast::Result<()> {
    let (mut harness, at) = (Harness::new(Silence)?, Timestamp::from_millis);
    for (key, time) in [('b', 1), ('a', 2), ('b', 8)] {
        assert_eq!(harness.push_at(key, (), at(time))?, []);
    }
    assert_eq!(harness.advance_watermark(at(11))?, []);
    harness.restore()?;
    assert_eq!((harness.push_at('a', (), at(3))?, harness.late()), (vec![], 1));
    assert_eq!(harness.advance_watermark(at(18))?, [('a', true), ('b', true)]);
    assert_eq!(harness.advance_clock(ms(999))?, []);
    assert_eq!(harness.advance_clock(ms(1))?, [('a', false), ('b', false)]);
    assert_eq!((harness.state('b')?, harness.state('c')?), (Some(at(18)), None));
    Ok(())
}

struct Till;

const PRICES: BroadcastState<char, u32> = BroadcastState::new("prices");
const COUNTS: MapState<char, u32> = MapState::new("counts");
const RECEIPT: ListState<u32> = ListState::new("receipt");

impl Operator for Till {
    type Key = u8;
    type In = char;
    type Out = Option<u32>;
    type State = ();

    fn declare(&self, state: &mut Declare<u8>) {
        state.map(&COUNTS).list(&RECEIPT);
    }

    fn process(&self, item: char, cx: &mut Context<'_, Self>) {
        let price = cx.broadcast_item(&PRICES, &item).copied();
        let count = cx.map(&COUNTS).get(&item).map_or(1, |count| count + 1);
        cx.map(&COUNTS).insert(item, count);
        price.into_iter().for_each(|price| cx.list(&RECEIPT).push(price));
        cx.emit(price);
    }
}

#[test]
fn the_harness_works_with_every_kind_of_state() -> standfast::Result<()> {
    let mut till = Harness::new(Till)?;
    assert_eq!(till.push(1, 'a')?, [None]);
    till.broadcast(&PRICES, 'a', Some(5))?;
    till.broadcast(&PRICES, 'b', Some(7))?;
    assert_eq!(till.push(1, 'b')?, [Some(7)]);
    till.restore()?;
    till.broadcast(&PRICES, 'b', None)?;
    assert_eq!([till.push(1, 'a')?, till.push(1, 'b')?], [[Some(5)], [None]]);
    assert_eq!(
        (till.map(&COUNTS, 1)?, till.list(&RECEIPT, 1)?),
        (vec![('a', 2), ('b', 2)], vec![7, 5])
    );
    assert!(till.list(&RECEIPT, 2)?.is_empty());
    assert!(till.list(&ListState::<i8>::new("receipt"), 1).is_err());
    assert!(till.broadcast(&BroadcastState::new("prices"), 1u8, Some(())).is_err());
    Ok(())
}
