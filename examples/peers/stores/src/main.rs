//! Reads a batch of rows one by one, and then writes them back, or deletes one in ten. The keys are
//! uniform, the store has 64 MiB, and nothing is synced that need not be.

use std::error::Error;
use std::path::Path;
use std::time::Instant;

use fjall::config::{
    BloomConstructionPolicy, FilterPolicy, FilterPolicyEntry, HashRatioPolicy, PartitioningPolicy,
    PinningPolicy,
};
use redb::{ReadableDatabase, ReadableTable};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;
type Writes = Vec<([u8; 8], Option<[u8; 8]>)>;

const MEMORY: usize = 64 << 20;
const KEYS: u64 = 10_000_000;
const BATCH: u64 = 2048;

/// `round` reads and writes the keys of one batch, and returns how many it found.
fn measure(
    name: &str,
    operations: u64,
    mut round: impl FnMut(&[[u8; 8]]) -> Outcome<u64>,
) -> Outcome {
    let key = |i: u64| {
        let z = i.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (((z ^ z >> 32).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 16) % KEYS).to_be_bytes()
    };
    let (start, mut found, mut slowest) = (Instant::now(), 0, 0);
    for first in (0..operations).step_by(BATCH as usize) {
        let (began, mut keys) = (Instant::now(), Vec::from_iter((first..first + BATCH).map(key)));
        keys.sort();
        keys.dedup();
        keys.sort_by_key(|key| key[7]);
        found += round(&keys)?;
        slowest = slowest.max(began.elapsed().as_millis());
    }
    let rate = (operations as f64 / start.elapsed().as_secs_f64()) as u64;
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<u64>().ok()
    });
    let peak = peak.unwrap_or(0) / 1024;
    println!(
        r#"{{"store":"{name}","rows_per_s":{rate},"slowest_batch_ms":{slowest},"found":{found},"peak_rss_mib":{peak}}}"#
    );
    Ok(())
}

/// The writes that follow from reading `keys`, in order, and how many were there.
fn read(
    keys: &[[u8; 8]],
    get: impl Fn(&[u8]) -> Outcome<Option<Vec<u8>>>,
) -> Outcome<(Writes, u64)> {
    let (mut writes, mut found) = (Writes::new(), 0);
    for key in keys {
        let old = get(key)?.map(|bytes| bytes.try_into().map_or(0, u64::from_be_bytes));
        let new = old.unwrap_or(0) + u64::from(key[7]) + 1;
        found += u64::from(old.is_some());
        writes.push((*key, (new % 10 != 0).then_some(new.to_be_bytes())));
    }
    writes.sort();
    Ok((writes, found))
}

fn fjall(folder: &Path, operations: u64) -> Outcome {
    let database = fjall::Database::builder(folder).cache_size(MEMORY as u64 / 2).worker_threads(1);
    let database = database.manual_journal_persist(true).open()?;
    // With its own defaults, filters that are too large for the cache are read anew for each key.
    let bloom = FilterPolicyEntry::Bloom(BloomConstructionPolicy::BitsPerKey(10.0));
    let options = || {
        fjall::KeyspaceCreateOptions::default()
            .manual_journal_persist(true)
            .max_memtable_size(MEMORY as u64 / 4)
            .filter_policy(FilterPolicy::all(bloom))
            .data_block_hash_ratio_policy(HashRatioPolicy::all(1.0))
            .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
            .filter_block_pinning_policy(PinningPolicy::new([true, false]))
            .index_block_pinning_policy(PinningPolicy::new([true, false]))
    };
    let rows = database.keyspace("rows", options)?;
    measure("fjall", operations, |keys| {
        let (writes, found) = read(keys, |key| Ok(rows.get(key)?.map(|it| it.to_vec())))?;
        let mut batch = database.batch().durability(None);
        for (key, value) in writes {
            match value {
                Some(value) => batch.insert(&rows, key, value),
                None => batch.remove(&rows, key),
            }
        }
        batch.commit()?;
        Ok(found)
    })
}

fn redb(folder: &Path, operations: u64) -> Outcome {
    const ROWS: redb::TableDefinition<&[u8], &[u8]> = redb::TableDefinition::new("rows");
    let database = redb::Database::builder().set_cache_size(MEMORY).create(folder.join("rows"))?;
    let write = |writes: Writes| -> Outcome {
        let mut transaction = database.begin_write()?;
        transaction.set_durability(redb::Durability::None)?;
        let mut rows = transaction.open_table(ROWS)?;
        for (key, value) in writes {
            match value {
                Some(value) => rows.insert(&key[..], &value[..])?,
                None => rows.remove(&key[..])?,
            };
        }
        drop(rows);
        Ok(transaction.commit()?)
    };
    write(Writes::new())?;
    measure("redb", operations, |keys| {
        let rows = database.begin_read()?.open_table(ROWS)?;
        let (writes, found) = read(keys, |key| Ok(rows.get(key)?.map(|it| it.value().to_vec())))?;
        drop(rows);
        write(writes).map(|()| found)
    })
}

fn rocksdb(folder: &Path, operations: u64) -> Outcome {
    let (mut options, mut blocks) =
        (rocksdb::Options::default(), rocksdb::BlockBasedOptions::default());
    blocks.set_block_cache(&rocksdb::Cache::new_lru_cache(MEMORY / 2));
    blocks.set_bloom_filter(10.0, false);
    options.set_block_based_table_factory(&blocks);
    options.set_compression_type(rocksdb::DBCompressionType::None);
    options.set_write_buffer_size(MEMORY / 4);
    options.create_if_missing(true);
    let (rows, mut unlogged) =
        (rocksdb::DB::open(&options, folder)?, rocksdb::WriteOptions::default());
    unlogged.disable_wal(true);
    measure("rocksdb", operations, |keys| {
        let (writes, found) = read(keys, |key| Ok(rows.get(key)?))?;
        let mut batch = rocksdb::WriteBatch::default();
        for (key, value) in writes {
            match value {
                Some(value) => batch.put(key, value),
                None => batch.delete(key),
            }
        }
        rows.write_opt(batch, &unlogged)?;
        Ok(found)
    })
}

fn main() -> Outcome {
    let (arguments, folder) = (Vec::from_iter(std::env::args().skip(1)), tempfile::tempdir()?);
    let operations = arguments.get(1).map_or(Ok(6_000_000), |it| it.parse())?;
    match arguments.first().map(String::as_str) {
        Some("fjall") => fjall(folder.path(), operations),
        Some("redb") => redb(folder.path(), operations),
        Some("rocksdb") => rocksdb(folder.path(), operations),
        _ => Err("name fjall, redb or rocksdb".into()),
    }
}
