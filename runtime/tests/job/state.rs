//! Maps, lists, expiry, broadcast state and queries.

use standfast::{
    BroadcastState, Commit, Context, Declare, Either, Expiry, Job, ListState, MapState, Mode,
    Operator, Timestamp, Watermarks,
};

use crate::support::*;

const ITEMS: MapState<u64, String> = MapState::new("items");
const RECENT: ListState<u64> = ListState::new("recent");

/// Number 0 fills a large map. Any other changes one item, and says what the map and list hold.
struct Catalogue;

impl Operator for Catalogue {
    type Key = u8;
    type In = u64;
    type Out = (usize, Option<String>, Vec<u64>);
    type State = ();

    fn declare(&self, state: &mut Declare<u8>) {
        state.map(&ITEMS).list(&RECENT);
    }

    fn process(&self, number: u64, cx: &mut Context<'_, Self>) {
        let mut items = cx.map(&ITEMS);
        if number == 0 {
            (0..100_000).for_each(|item| drop(items.insert(item, format!("item {item}"))));
        }
        items.get_mut(&7).into_iter().for_each(|item| item.push('!'));
        items.remove(&(1000 + number));
        assert_eq!([(5, 8), (5, 5), (8, 5)].map(|(a, b)| items.range(a..b).count()), [3, 0, 0]);
        assert_eq!([(5, 5), (8, 5)].map(|(a, b)| items.range(a..=b).count()), [1, 0]);
        let (count, seventh) = (items.len(), items.get(&7).cloned());
        let mut recent = cx.list(&RECENT);
        recent.push(number);
        if recent.len() > 2 {
            recent.pop_front();
        }
        let recent = recent.iter().copied().collect();
        cx.emit((count, seventh, recent));
    }
}

#[tokio::test]
async fn changing_one_item_of_a_large_map_ships_that_item() {
    let (tap, vault, disk, job) = (Tap::default(), Vault::new(), Disk::default(), Job::new("test"));
    job.source("numbers", tap.clone())
        .key_by(|_| 0)
        .process("catalogue", Catalogue)
        .sink("vault", vault.sink());
    // A journal holds exactly the deltas that a passive standby is sent.
    let config = config(Mode::Changelog)
        .commit(Commit::Replicated)
        .checkpoint_interval(ms(600_000))
        .hang_timeout(ms(600_000));
    let running = disk.start(job, config.clone()).await.unwrap();
    let shipped = async |numbers: u64| {
        let before = disk.journal_bytes.get();
        tap.open_to(numbers);
        vault.holds(numbers as usize).await;
        disk.journal_bytes.get() - before
    };
    assert!(shipped(1).await > 1_000_000);
    let one_item = shipped(2).await;
    // How many entries that takes depends on timing, and each has a few hundred bytes of positions.
    assert!(one_item < 20_000, "{one_item} bytes for all three tasks");

    kill_each_task(&running).await;
    shipped(3).await;
    running.reconfigure(config.mode(Mode::Passive).parallelism(2)).await.unwrap();
    kill_each_task(&running).await;
    shipped(4).await;
    assert_eq!(vault.visible()[3], (99_996, Some("item 7!!!!".into()), vec![2, 3]));
}

#[tokio::test]
async fn ids_are_deduplicated_until_they_expire_in_event_time() {
    for &mode in Mode::ALL {
        let (vault, job) = (Vault::new(), Job::new("test"));
        let (input, events) = job.input::<(char, i64)>("events");
        events
            .event_time(Watermarks::ordered(), |event| Timestamp::from_millis(event.1))
            .key_by(|event| event.0)
            .expire(Expiry::event_time(ms(100)))
            .deduplicate("once")
            .sink("vault", vault.sink());
        let running = job.start(config(mode)).await.unwrap();
        let rounds = [[('a', 0), ('b', 10)], [('a', 60), ('c', 120)], [('a', 130), ('b', 131)]];
        for (parallelism, events) in (1..).zip(rounds) {
            for event in events {
                input.send(event).await.unwrap();
            }
            input.durable().await.unwrap();
            kill_each_task(&running).await;
            running.reconfigure(config(mode).parallelism(parallelism)).await.unwrap();
        }
        input.close();
        within(running.wait()).await.unwrap();
        assert_eq!(
            sorted(vault.visible()),
            [('a', 0), ('b', 10), ('b', 131), ('c', 120)],
            "{mode}"
        );
    }
}

#[tokio::test]
async fn state_expires_on_the_wall_clock_through_a_failover() {
    for &mode in Mode::ALL {
        let (vault, job) = (Vault::new(), Job::new("test"));
        let (input, ids) = job.input::<u8>("ids");
        ids.key_by(|id| *id)
            .expire(Expiry::processing_time(ms(100)))
            .deduplicate("once")
            .sink("vault", vault.sink());
        let running = job.start(config(mode)).await.unwrap();
        input.send(1).await.unwrap();
        vault.holds(1).await;
        running.faults().kill_primary("once").await.unwrap();
        while within(running.query::<u8, bool>("once", 1)).await.unwrap().is_some() {
            tokio::time::sleep(ms(5)).await;
        }
        input.send(1).await.unwrap();
        input.close();
        within(running.wait()).await.unwrap();
        assert_eq!(vault.visible(), [1, 1], "{mode}");
    }
}

const RATES: BroadcastState<String, u64> = BroadcastState::new("rates");

/// Prices an amount at every rate, or sends it to the side if there is none.
struct Price;

impl Operator for Price {
    type Key = u64;
    type In = u64;
    type Out = Either<(u64, Vec<u64>), u64>;
    type State = ();

    fn process(&self, amount: u64, cx: &mut Context<'_, Self>) {
        let prices: Vec<_> = cx.broadcast(&RATES).map(|(_, rate)| rate * amount).collect();
        assert_eq!(cx.broadcast_item(&RATES, &"b".to_owned()).is_some(), !prices.is_empty());
        cx.emit(if prices.is_empty() {
            Either::Right(amount)
        } else {
            Either::Left((amount, prices))
        });
    }
}

#[tokio::test]
async fn broadcast_state_reaches_every_task_through_failover_and_rescale() {
    for &mode in Mode::ALL {
        let (priced, unpriced, job) = (Vault::new(), Vault::new(), Job::new("test"));
        let ((amounts, stream), (rates, updates)) = (job.input("amounts"), job.input("rates"));
        let (main, side) =
            stream.key_by(|n| *n).process_with("price", Price, &RATES, updates).split();
        main.sink("priced", priced.sink());
        side.sink("unpriced", unpriced.sink());
        // Once an aligned checkpoint holds a record, every task has seen it.
        let config = config(mode).alignment(standfast::Alignment::Aligned);
        let running = job.start(config.clone().parallelism(2)).await.unwrap();
        amounts.send(100).await.unwrap();
        amounts.durable().await.unwrap();
        unpriced.holds(1).await;
        for (name, rate) in [("b", Some(3)), ("a", Some(2)), ("c", Some(9)), ("c", None)] {
            rates.send((name.to_owned(), rate)).await.unwrap();
        }
        rates.durable().await.unwrap();
        running.checkpoint().await.unwrap();
        kill_each_task(&running).await;
        running.reconfigure(config.parallelism(3)).await.unwrap();
        for amount in 0..20 {
            amounts.send(amount).await.unwrap();
        }
        amounts.close();
        rates.close();
        within(running.wait()).await.unwrap();
        let expected: Vec<_> = (0..20).map(|n| (n, vec![2 * n, 3 * n])).collect();
        assert_eq!((sorted(priced.visible()), unpriced.visible()), (expected, vec![100]), "{mode}");
    }
}

#[tokio::test]
async fn a_query_sees_only_what_no_failover_undoes_and_is_retried_across_one() {
    for mode in [Mode::Passive, Mode::Active, Mode::Changelog, Mode::UpstreamBackup] {
        let (tap, job) = (Tap::default(), Job::new("test"));
        job.source("numbers", tap.open_to(u64::MAX).clone())
            .key_by(|number| number % KEYS)
            .stateful_map("count", |_, mut count: standfast::State<u64>| *count += 1)
            .discard();
        let running = job.start(config(mode).parallelism(2).channel_bytes(4096)).await.unwrap();
        let (done, mut answers, mut last) = (Flag::default(), 0, None);
        let kill = async {
            for _ in 0..4 {
                kill_each_task(&running).await;
            }
            done.set(true);
        };
        let ask = async {
            while !done.is_set() || last.is_none() {
                let count = running.query::<u64, u64>("count", 3).await.unwrap();
                assert!(
                    count >= std::mem::replace(&mut last, count),
                    "{mode}: the count went back"
                );
                answers += 1;
            }
        };
        within(async { tokio::join!(kill, ask) }).await;
        assert!(answers > 1 && running.report().failovers == 12);
        assert_eq!(running.query::<u64, u64>("count", 99).await.unwrap(), None);
        assert_says(
            running.query::<u8, u64>("count", 3).await.unwrap_err(),
            &["`count`", "type of key"],
        );
        assert_says(
            running.query::<u64, u8>("count", 3).await.unwrap_err(),
            &["`count`", "type of state"],
        );
        assert_says(
            running.query::<u64, u64>("numbers", 3).await.unwrap_err(),
            &["no keyed state"],
        );
    }
}
