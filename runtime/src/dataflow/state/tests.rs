//! Tables with room for a few rows, against maps that have them all.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;
use parking_lot::Mutex;
use standfast_replication::CheckpointId;

use super::owners::ItemTable;
use super::*;
use crate::base::codec;
use crate::base::config::Config;
use crate::base::time::Timestamp;

/// Every store on it shares its blocks, and its counts of bytes.
#[derive(Clone, Default)]
struct TestDisk {
    blocks: Arc<Mutex<Vec<Vec<u8>>>>,
    read: Arc<AtomicUsize>,
    written: Arc<AtomicUsize>,
}

impl StateDisk for TestDisk {
    fn open(&self) -> io::Result<Box<dyn BlockStore>> {
        Ok(Box::new(self.clone()))
    }

    fn locate(&self) -> String {
        String::new()
    }

    fn sizes(&self) -> Sizes {
        Sizes { page_bytes: 24, segment_bytes: 256, rows: 3 }
    }
}

impl BlockStore for TestDisk {
    fn put(&self, bytes: &[u8]) -> io::Result<u64> {
        let mut blocks = self.blocks.lock();
        self.written.fetch_add(bytes.len(), Relaxed);
        blocks.push(bytes.to_vec());
        Ok(blocks.len() as u64 - 1)
    }

    fn read(&self, block: u64, offset: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.read.fetch_add(buffer.len(), Relaxed);
        buffer.copy_from_slice(&self.blocks.lock()[block as usize][offset..][..buffer.len()]);
        Ok(())
    }

    fn remove(&self, block: u64, _: usize) {
        self.blocks.lock()[block as usize] = Vec::new();
    }
}

impl TestDisk {
    fn under_budget<T: AnyTable>(&self, mut table: T, bytes: usize) -> T {
        let budget = Arc::<MemoryBudget>::default();
        budget.mount(Arc::new(self.clone()));
        table.attach(DiskStore::new(&budget, &Config::new().state_memory(bytes)).unwrap());
        table
    }

    fn bytes(&self) -> usize {
        self.blocks.lock().iter().map(Vec::len).sum()
    }

    /// The bytes that `work` reads and writes.
    fn cost(&self, work: impl FnOnce()) -> usize {
        let total = || self.read.load(Relaxed) + self.written.load(Relaxed);
        let before = total();
        work();
        total() - before
    }
}

/// Its order is not that of its encoding.
type Item = Reverse<u16>;
type Maps = ItemTable<u8, Item, u32>;
type Model = BTreeMap<(u8, Item), u32>;

fn maps() -> Maps {
    Maps::by_key("maps", |_| 0)
}

fn contents(table: &Maps) -> Model {
    let mut all = Model::new();
    table.each_row(|(owner, item), &value| assert_eq!(all.insert((**owner, *item), value), None));
    all
}

fn bound(random: &mut Rng) -> Bound<Item> {
    let item = Reverse(random.u16(..300));
    [Included(item), Excluded(item), Unbounded][random.usize(..3)]
}

/// Uses the map of one owner, which has few items or many.
fn visit(table: &mut Maps, model: &mut Model, random: &mut Rng) {
    let owner = random.u8(..6);
    let mut view = MapView::of(table, &owner);
    for _ in 0..random.u8(1..4) {
        let item = Reverse(random.u16(..4 + u16::from(owner).pow(2)) * 10);
        let (key, value) = ((owner, item), random.u32(..));
        let own = model.iter().filter(|it| it.0.0 == owner).map(|(key, value)| (key.1, *value));
        let own = Vec::from_iter(own);
        match random.u8(..12) {
            0..5 => assert_eq!(view.insert(item, value), model.insert(key, value)),
            5 => assert_eq!(view.remove(&item), model.remove(&key)),
            6 => assert_eq!(view.get(&item), model.get(&key)),
            7 => {
                let replace = |old: &mut u32| std::mem::replace(old, value);
                assert_eq!(view.get_mut(&item).map(replace), model.get_mut(&key).map(replace));
            }
            8 => {
                assert_eq!(view.pop_first(), own.first().copied());
                own.first().map(|first| model.remove(&(owner, first.0)));
            }
            9 => assert_eq!((view.len(), view.is_empty()), (own.len(), own.is_empty())),
            _ => {
                let range = (bound(random), bound(random));
                let mut wanted =
                    own.into_iter().filter(|it| std::ops::RangeBounds::contains(&range, &it.0));
                assert!(view.range_cloned(range).eq(wanted.clone()));
                let mut found = view.range(range).map(|(item, value)| (*item, *value));
                for _ in 0..30 {
                    match random.bool() {
                        true => assert_eq!(found.next(), wanted.next()),
                        false => assert_eq!(found.next_back(), wanted.next_back()),
                    }
                }
            }
        }
    }
}

#[test]
fn maps_on_disk_equal_a_model_in_deltas_checkpoints_and_copies() {
    for seed in 0..60 {
        let (mut random, disk, mut model) =
            (Rng::with_seed(seed), TestDisk::default(), Model::new());
        let budget = random.usize(1000..12_000);
        let fresh = || disk.under_budget(maps(), budget);
        let (mut table, mut standby) = (fresh(), fresh());
        let (mut files, mut completed) = (Vec::new(), CheckpointId(0));
        for id in (1..12).map(CheckpointId) {
            table.begin_entry(id, true);
            standby.begin_entry(id, false);
            let mut step = |table: &mut Maps, others: &mut [&mut Maps], model: &mut Model| {
                visit(table, model, &mut random);
                table.drop_unseen();
                if let Some(delta) = table.take_delta() {
                    others.iter_mut().for_each(|it| it.apply(&delta).unwrap());
                }
                table.tidy(completed);
                others.iter_mut().for_each(|it| _ = it.tidy(completed));
            };
            let (at_cut, mut pieces) = (model.clone(), Vec::new());
            table.begin_capture(Some(completed));
            while let Some(piece) = table.capture(2) {
                pieces.extend(piece);
                step(&mut table, &mut [&mut standby], &mut model);
            }

            // A new standby starts from the last checkpoint, and then takes over from the old one.
            let mut joiner = fresh();
            joiner.tidy(completed);
            files.iter().for_each(|rows| joiner.apply(rows).unwrap());
            joiner.begin_entry(id, false);
            let mut scan = table.begin_copy(completed);
            while !scan.is_done() {
                step(&mut table, &mut [&mut standby, &mut joiner], &mut model);
                table.copy(&mut scan, 4).iter().for_each(|rows| joiner.apply(rows).unwrap());
            }
            for _ in 0..20 {
                step(&mut table, &mut [&mut standby, &mut joiner], &mut model);
            }
            for it in [&table, &standby, &joiner] {
                assert_eq!(contents(it), model, "seed {seed}");
            }
            let owners =
                Vec::from_iter((2..6).filter(|owner| model.keys().any(|it| it.0 == *owner)));
            assert_eq!(table.first_owners(&((Included(2), Unbounded), 0), 9), owners);

            // Some checkpoints are aborted, and the next must make up for them.
            if (seed + id.0) % 3 > 0 {
                files.extend(pieces);
                completed = id;
                let mut restored = fresh();
                files.iter().for_each(|rows| restored.apply(rows).unwrap());
                assert_eq!(contents(&restored), at_cut, "seed {seed}");
            }
            (table, standby) = (standby, joiner);
        }
        assert!(disk.read.load(Relaxed) > 0, "seed {seed}");
        drop((table, standby));
        assert_eq!(disk.bytes(), 0);
    }
}

#[test]
fn an_item_of_a_list_larger_than_memory_costs_about_the_same_however_long_that_is() {
    let cost = |length: u64| {
        let disk = TestDisk::default();
        let mut table = disk.under_budget(ItemTable::<u8, u64, u64>::by_key("list", |_| 0), 16_000);
        let mut turn = |value: u64, pops: bool| {
            let checkpoint = CheckpointId(value / 50);
            table.begin_entry(checkpoint, false);
            let mut list = ListView(MapView::of(&mut table, &0));
            list.push(value);
            assert!(!pops || list.pop_front() == Some(value - length));
            table.tidy(checkpoint);
            assert!(table.slots_in_use() < 200);
        };
        (0..length).for_each(|value| turn(value, false));
        disk.cost(|| (length..2 * length).for_each(|value| turn(value, true))) / length as usize
    };
    let (short, long) = (cost(500), cost(5000));
    assert!(0 < short && long < 2 * short, "{short} and {long}");
}

#[test]
fn a_map_that_is_emptied_again_and_again_does_not_read_its_deleted_items_each_time() {
    let cost = |turns: u64| {
        let disk = TestDisk::default();
        let mut table =
            disk.under_budget(ItemTable::<u64, u64, u64>::by_key("maps", |_| 0), 16_000);
        for cold in 1..500 {
            MapView::of(&mut table, &cold).insert(0, 0);
            table.tidy(CheckpointId(0));
        }
        let turn = |item| {
            assert!(MapView::of(&mut table, &0).is_empty());
            MapView::of(&mut table, &0).insert(item, 7);
            assert_eq!(MapView::of(&mut table, &0).remove(&item), Some(7));
            table.tidy(CheckpointId(0));
        };
        disk.cost(|| (0..turns).for_each(turn)) / turns as usize
    };
    let (few, many) = (cost(500), cost(5000));
    assert!(0 < few && many < 3 * few, "{few} and {many}");
}

#[test]
fn the_items_of_a_key_share_one_copy_of_it_in_each_process() {
    let key = Arc::new(7u8);
    let [mut table, mut near, mut far] =
        [(); 3].map(|()| ItemTable::<Arc<u8>, u8, u8>::new("maps"));
    table.begin_entry(CheckpointId(0), true);
    for item in 0..20 {
        MapView::of(&mut table, &key).insert(item, item);
    }
    let delta = table.take_delta().unwrap();
    near.apply(&delta).unwrap();
    far.apply(&codec::decode(&codec::encode(&delta).unwrap()).unwrap()).unwrap();
    assert_eq!([&mut near, &mut far].map(|it| MapView::of(it, &key).len()), [20, 20]);
    assert_eq!(Arc::strong_count(&key), 2);
    let copies = Vec::from_iter(far.iter().map(|((owner, _), _)| Arc::as_ptr(owner)));
    assert_eq!(copies, [copies[0]; 20]);
}

#[test]
fn a_set_that_nobody_has_read_is_whole_and_in_order_in_memory_and_once_it_spills() {
    type Sets = ItemTable<u8, Item, ()>;
    for (seed, budget, spills) in [(1, 1 << 30, false), (2, 120_000, true), (3, 200_000, true)] {
        let (mut random, disk) = (Rng::with_seed(seed), TestDisk::default());
        let [mut table, mut standby] =
            [(); 2].map(|()| disk.under_budget(Sets::by_key("sets", |_| 0), budget));
        let mut model = BTreeMap::<u8, std::collections::BTreeSet<Item>>::new();
        table.begin_entry(CheckpointId(1), true);
        for step in 0..6000 {
            // Owners have from a few items to many hundreds.
            let owner = random.u8(1..12);
            let (item, own) = (
                Reverse(random.u16(..u16::from(owner).pow(3) + 3)),
                model.entry(owner).or_default(),
            );
            match random.u16(..500) {
                0 => assert_eq!(
                    MapView::of(&mut table, &owner).pop_first().map(|it| it.0),
                    own.pop_first()
                ),
                _ => assert_eq!(SetView::of(&mut table, &owner).add(item), own.insert(item)),
            }
            if step % 50 == 49 {
                table.take_delta().iter().for_each(|delta| standby.apply(delta).unwrap());
                table.tidy(CheckpointId(0));
            }
        }
        for replica in [&mut table, &mut standby] {
            assert_eq!(replica.is_on_disk, spills, "seed {seed}");
            let owners = model.iter().filter(|it| !it.1.is_empty()).map(|it| *it.0);
            assert_eq!(
                replica.first_owners(&((Unbounded, Unbounded), 0), 99),
                Vec::from_iter(owners)
            );
            for (owner, own) in &model {
                let view = MapView::of(replica, owner);
                assert!(
                    view.len() == own.len() && view.iter().map(|it| it.0).eq(own),
                    "seed {seed}"
                );
            }
        }
    }
}

fn numbers(disk: &TestDisk, keys: impl Iterator<Item = u32>) -> Table<u32, u64, ByKey> {
    let mut table = disk.under_budget(Table::by_key("numbers", |_| 0).aging(|&it| it), 4000);
    for key in keys {
        table.insert(&key, key.into());
        table.tidy(CheckpointId(0));
    }
    table
}

fn shuffled(count: u32) -> impl Iterator<Item = u32> {
    (0..count).map(move |number| number * 7919 % count)
}

#[test]
fn a_page_reads_little_more_than_itself() {
    let disk = TestDisk::default();
    let mut table = numbers(&disk, shuffled(10_000));
    table.remove(&5003);
    let cost = disk.cost(|| {
        let page = std::iter::repeat_with(|| table.page(((Excluded(5000), Unbounded), 0), 4));
        let page = page.flatten().next().unwrap().unwrap();
        assert_eq!(page, [5001, 5002, 5004, 5005].map(|key| (key, key.into())));
    });
    assert!(0 < cost && cost < disk.bytes() / 20, "{cost}");
}

#[test]
fn a_renewal_ends_though_keys_are_added_as_fast_as_it_goes() {
    let mut table = numbers(&TestDisk::default(), 0..1000);
    table.begin_entry(CheckpointId(1), false);
    let (mut scan, mut next, mut bytes) = (table.begin_renewal(), 1000, 0);
    while !scan.is_done() {
        assert!(next < 10_000);
        let renewed = table.renew(&mut scan, 8);
        for _ in 0..renewed / 6 {
            table.insert(&next, 1);
            next += 1;
        }
        bytes += renewed;
        table.tidy(CheckpointId(0));
    }
    assert!(bytes > 5000);
}

#[test]
fn a_restore_writes_each_row_once() {
    let (disk, own) = (TestDisk::default(), TestDisk::default());
    let (mut table, mut restored) = (numbers(&disk, shuffled(10_000)), numbers(&own, 0..0));
    table.begin_entry(CheckpointId(1), false);
    table.begin_capture(Some(CheckpointId(0)));
    let cost = own.cost(|| {
        while let Some(piece) = table.capture(16) {
            piece.iter().for_each(|rows| restored.apply(rows).unwrap());
        }
    });
    assert!(cost < own.bytes() * 5 / 4, "{cost} for {}", own.bytes());
    assert!((0..10_000).all(|key| restored.peek(&key) == Some(key.into())));
}

#[test]
fn a_row_that_is_written_again_and_again_takes_no_more_room_while_checkpoints_fail() {
    let [few, many] = [(); 2].map(|()| TestDisk::default());
    let _tables = [(&few, 1), (&many, 30)]
        .map(|(disk, rounds)| numbers(disk, (0..rounds).flat_map(|_| shuffled(500))));
    assert!(many.bytes() < 4 * few.bytes(), "{} and {}", few.bytes(), many.bytes());
}

#[test]
fn expired_rows_go_without_a_delta_and_bring_no_older_one_back() {
    let disk = TestDisk::default();
    // None of these ages, as a request that is still running does not.
    let mut table = numbers(&disk, 0..0);
    for (key, value) in
        shuffled(1000).map(|key| (key, 0)).chain(shuffled(1000).skip(1).map(|key| (key, 5)))
    {
        table.insert(&key, value);
        table.tidy(CheckpointId(0));
    }
    let before = disk.bytes();
    table.begin_entry(CheckpointId(1), true);
    table.expire(6, 0);
    while table.tidy(CheckpointId(1)) {}
    assert!(table.take_delta().is_none() && disk.bytes() < before / 5);
    assert!((1..1000).all(|key| table.peek(&key) != Some(0)) && table.peek(&0) == Some(0));
}

#[test]
fn timers_that_a_key_group_has_reached_stay_in_memory_over_the_budget() {
    let timers = Table::<(Timestamp, (), ()), (), Queue<_>>::by_key("timers", |_| 0);
    let mut timers = TestDisk::default().under_budget(timers, 16);
    for time in 0..100 {
        timers.put(&(Timestamp::from_millis(time), (), ()), ());
    }
    timers.tidy(CheckpointId(0));
    assert_eq!(timers.held().len(), 1);
    timers.reach(Timestamp::from_millis(49));
    timers.tidy(CheckpointId(0));
    assert!(timers.held().iter().map(|timer| timer.0.as_millis()).eq(0..50));
}
