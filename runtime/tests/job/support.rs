//! What the tests share: an order-sensitive job, its independent answer, and things that stall.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use standfast::internal::{Memory, Store, StoreFuture};
use standfast::{
    Batch, BatchId, Commit, Config, Data, Event, Events, Failure, Guarantee, Handle, Job, Mode,
    Part, Records, Source, State, Stream, Transactional, TransactionalTarget,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(120);
pub const KEYS: u64 = 13;

pub async fn within<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(CALL_TIMEOUT, future).await.expect("the test is stuck")
}

pub async fn until(mut holds: impl FnMut() -> bool) {
    within(async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    })
    .await;
}

/// Waits until `count` has risen above 0 and then stopped rising, and returns it.
pub async fn plateau(count: impl Fn() -> u64) -> u64 {
    let (mut last, mut steady) = (0, 0);
    until(|| {
        steady = if count() == std::mem::replace(&mut last, count()) { steady + 1 } else { 0 };
        last > 0 && steady > 60
    })
    .await;
    last
}

pub async fn next_event<T>(events: &mut Events, pick: impl Fn(Event) -> Option<T>) -> T {
    loop {
        if let Some(found) = pick(within(events.next()).await.expect("the job ended first")) {
            return found;
        }
    }
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Settings under which any failure can be survived.
pub fn config(mode: Mode) -> Config {
    Config::new().mode(mode).commit(Commit::Checkpoint).checkpoint_interval(ms(20))
}

pub async fn kill_each_task(job: &Handle) {
    // A job that has resumed from its journals may have yet to take its new parallelism.
    within(job.protected()).await.unwrap();
    for task in job.tasks().await.unwrap() {
        within(job.protected()).await.unwrap();
        job.faults().kill_primary(task).await.unwrap();
    }
    within(job.protected()).await.unwrap();
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// A number, and the hash of all numbers of its key up to it.
pub type Link = (u64, u64);

pub fn fold(hash: u64, number: u64) -> u64 {
    hash.wrapping_mul(1_000_003).wrapping_add(number + 1)
}

pub fn chain(numbers: Stream<u64>) -> Stream<Link> {
    numbers.key_by(|number| number % KEYS).stateful_map("chain", |number, mut hash: State<u64>| {
        *hash = fold(*hash, number);
        (number, *hash)
    })
}

pub fn expected_chain(numbers: impl IntoIterator<Item = u64>) -> Vec<Link> {
    let mut hashes = HashMap::new();
    let link = |number| {
        let hash = hashes.entry(number % KEYS).or_insert(0);
        *hash = fold(*hash, number);
        (number, *hash)
    };
    numbers.into_iter().map(link).collect()
}

/// Numbers from a tap, through `chain`, into a vault.
pub fn chain_job(tap: &Tap, vault: &Vault<Link>) -> Job {
    let job = Job::new("test");
    chain(job.source("numbers", tap.clone())).sink("vault", vault.sink());
    job
}

#[derive(Clone, Default)]
pub struct Flag(Arc<AtomicBool>);

impl Flag {
    pub fn set(&self, on: bool) {
        self.0.store(on, SeqCst);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(SeqCst)
    }

    /// Sets it, and returns whether this was the first time.
    pub fn first(&self) -> bool {
        !self.0.swap(true, SeqCst)
    }

    pub fn block_while_set(&self) {
        while self.is_set() {
            std::thread::sleep(ms(1));
        }
    }

    pub async fn cleared(&self) {
        while self.is_set() {
            tokio::time::sleep(ms(1)).await;
        }
    }
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, SeqCst) + amount
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }

    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

/// A source of 0, 1, 2 and so on, as far as the test has let it go.
#[derive(Clone, Default)]
pub struct Tap {
    limit: Counter,
    ended: Flag,
    pub read: Counter,
}

impl Tap {
    pub fn open_to(&self, limit: u64) -> &Self {
        self.limit.raise_to(limit);
        self
    }

    pub fn end(&self) {
        self.ended.set(true);
    }
}

impl Source for Tap {
    type Record = u64;
    type Position = u64;
    type Reader = u64;

    async fn open(&self, next: u64, _: Part) -> Result<u64, Failure> {
        Ok(next)
    }

    async fn read(&self, next: &mut u64, batch: &mut Batch<u64>) -> Result<u64, Failure> {
        while !self.ended.is_set() && *next >= self.limit.get() {
            tokio::time::sleep(ms(1)).await;
        }
        let ended = self.ended.is_set();
        batch.limit(100);
        while *next < self.limit.get() && !batch.is_full() {
            batch.push(*next);
            *next += 1;
        }
        self.read.raise_to(*next);
        if ended && *next >= self.limit.get() {
            batch.end();
        }
        Ok(*next)
    }

    fn guarantee(&self) -> Guarantee {
        Guarantee::ExactlyOnce
    }
}

struct Books<T> {
    open: BTreeMap<BatchId, Vec<T>>,
    committed: BTreeSet<BatchId>,
    visible: Vec<T>,
}

/// A transactional destination.
#[derive(Clone)]
pub struct Vault<T> {
    books: Arc<Mutex<Books<T>>>,
    /// Writes wait while this is set.
    pub stalled: Flag,
    /// Commits fail while this is set, before they take effect.
    pub refusing: Flag,
    /// Commits report an error while this is set, after they have taken effect.
    pub lying: Flag,
    pub errors: Counter,
}

impl<T: Data> Vault<T> {
    pub fn new() -> Self {
        let books =
            Books { open: BTreeMap::new(), committed: BTreeSet::new(), visible: Vec::new() };
        let (stalled, refusing, lying, errors) = Default::default();
        Self { books: Arc::new(Mutex::new(books)), stalled, refusing, lying, errors }
    }

    pub fn sink(&self) -> Transactional<Self> {
        Transactional::new(self.clone())
    }

    pub fn visible(&self) -> Vec<T> {
        self.books.lock().visible.clone()
    }

    pub fn count(&self) -> usize {
        self.books.lock().visible.len()
    }

    pub async fn holds(&self, count: usize) {
        until(|| self.count() >= count).await;
    }

    fn fail_if(&self, flag: &Flag) -> Result<(), Failure> {
        if flag.is_set() {
            self.errors.add(1);
            return Err(Failure::transient("the vault is down"));
        }
        Ok(())
    }
}

impl<T: Data> TransactionalTarget<T> for Vault<T> {
    type Transaction = (BatchId, Vec<T>);

    async fn begin(&self, id: BatchId) -> Result<Self::Transaction, Failure> {
        Ok((id, Vec::new()))
    }

    async fn write(
        &self,
        open: &mut Self::Transaction,
        records: Records<T>,
    ) -> Result<(), Failure> {
        self.stalled.cleared().await;
        open.1.extend(records.iter().cloned());
        Ok(())
    }

    async fn prepare(&self, (id, records): Self::Transaction) -> Result<(), Failure> {
        self.books.lock().open.insert(id, records);
        Ok(())
    }

    async fn commit(&self, id: BatchId) -> Result<(), Failure> {
        self.fail_if(&self.refusing)?;
        let mut books = self.books.lock();
        if !books.committed.contains(&id) {
            let records = books.open.remove(&id).ok_or(Failure::fatal("the batch was aborted"))?;
            books.committed.insert(id);
            books.visible.extend(records);
        }
        self.fail_if(&self.lying)
    }

    async fn in_doubt(&self) -> Result<Vec<BatchId>, Failure> {
        Ok(self.books.lock().open.keys().copied().collect())
    }

    async fn abort(&self, id: BatchId) -> Result<(), Failure> {
        self.books.lock().open.remove(&id);
        Ok(())
    }
}

/// A store that stalls, or is full, when told to. It outlives the jobs that use it.
#[derive(Clone, Default)]
pub struct Disk {
    objects: Arc<Memory>,
    pub stalled: Flag,
    /// Reads of rows wait while this is set.
    pub reads_stalled: Flag,
    /// Each write of rows takes 200 ms while this is set.
    pub slow_state: Flag,
    pub full: Flag,
    /// As `full`, but the small files of the supervisor still fit.
    pub full_of_state: Flag,
    pub refused: Counter,
    pub journal_bytes: Counter,
    pub journal_reads: Counter,
    /// While this is set, a savepoint is stored and then said to have been there before.
    pub repeats_savepoints: Flag,
}

impl Disk {
    pub async fn start(&self, job: Job, config: Config) -> standfast::Result<standfast::Running> {
        let graph = standfast::internal::graph(job);
        standfast::internal::start(graph, config, Some(Arc::new(self.clone()))).await
    }

    fn admit(&self, name: &str, bytes: &[u8]) -> std::io::Result<()> {
        self.stalled.block_while_set();
        if self.slow_state.is_set() && name.starts_with("state/") {
            std::thread::sleep(ms(200));
        }
        if self.full.is_set() || (self.full_of_state.is_set() && name.starts_with("state/")) {
            self.refused.add(1);
            return Err(std::io::ErrorKind::StorageFull.into());
        }
        self.journal_bytes.add(if name.starts_with("journal/") { bytes.len() as u64 } else { 0 });
        Ok(())
    }
}

impl Store for Disk {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        self.journal_reads.add(name.starts_with("journal/").into());
        if name.starts_with("state/") {
            self.reads_stalled.block_while_set();
        }
        self.objects.get(name)
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            self.admit(name, &bytes)?;
            self.objects.put(name, bytes).await
        })
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            self.admit(name, &bytes)?;
            let is_repeated = name.starts_with("savepoints/") && self.repeats_savepoints.is_set();
            Ok(self.objects.create(name, bytes).await? && !is_repeated)
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        self.objects.list(prefix)
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        self.objects.delete(names)
    }

    fn locate(&self, name: &str) -> String {
        name.to_owned()
    }
}

/// Why `job` does not start, or does not finish.
pub async fn failure(job: Job, config: Config) -> standfast::Error {
    match job.start(config).await {
        Ok(running) => within(running.wait()).await.expect_err("the job should fail"),
        Err(error) => error,
    }
}

#[track_caller]
pub fn assert_says(error: impl std::fmt::Display, parts: &[&str]) {
    let text = error.to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "{text:?} lacks one of {parts:?}");
}

pub fn copy_folder(from: &std::path::Path, to: &std::path::Path) {
    std::fs::create_dir_all(to).unwrap();
    for entry in std::fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.file_type().unwrap().is_dir() {
            true => copy_folder(&entry.path(), &to.join(entry.file_name())),
            false => _ = std::fs::copy(entry.path(), to.join(entry.file_name())).unwrap(),
        }
    }
}

pub const HOUR: Duration = Duration::from_secs(3600);

/// A store in `folder`, and no checkpoint but those that the test asks for.
pub fn stored(folder: &std::path::Path) -> Config {
    Config::new().store(folder).checkpoint_interval(HOUR)
}

pub async fn bank(
    config: Config,
) -> standfast::Result<(standfast::Service<u8, i64, i64>, standfast::Running)> {
    let job = Job::new("bank");
    let (accounts, _) = job.service("accounts", |amount: i64, mut balance: State<i64>| {
        *balance += amount;
        *balance
    });
    Ok((accounts, within(job.start(config)).await?))
}
