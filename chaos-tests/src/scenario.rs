//! One run: its settings and its faults. A seed makes one up, or a person writes one.

use std::fmt;

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};
use standfast::internal::Plan;
use standfast::{Mode, Placement};
use toml::{Table, toml};

/// Settings, and a list of faults to strike in turn. Its text is TOML.
///
/// ```
/// let scenario: standfast_chaos::Scenario = r#"
///     settings = { replication = { mode = "active", standbys = 2 } }
///
///     [[fault]]
///     do = "kill"
///     task = "balance"
///     after = "20ms"
///
///     [[fault]]
///     do = "kill"
///     during = "promotion"
/// "#.parse()?;
/// # Ok::<(), standfast_chaos::Violation>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    /// Decides all that the rest leaves open: delays, victims, and the built-in workload.
    #[serde(default)]
    pub(crate) seed: u64,
    /// Whether the built-in workload is one with clients.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) clients: bool,
    /// Whether it is that of actors.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) actors: bool,
    /// Whether it is that of transactions.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) transactions: bool,
    /// Whether each process has a disk of its own for journals.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) disks: bool,
    /// Without it, the hosts are the threads of one process.
    pub(crate) cluster: Option<Nodes>,
    #[serde(default)]
    pub(crate) settings: Table,
    #[serde(default, rename = "fault")]
    pub(crate) faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Nodes {
    pub(crate) nodes: usize,
    pub(crate) placement: Option<Placement>,
    #[serde(default, with = "humantime_serde")]
    pub(crate) failure_timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fault {
    #[serde(rename = "do")]
    pub(crate) kind: Kind,
    /// The moment to wait for, once the fault before has struck.
    pub(crate) during: Option<Moment>,
    /// How long to wait, after that.
    #[serde(default, with = "humantime_serde")]
    pub(crate) after: Duration,
    #[serde(default = "usual_span", with = "humantime_serde")]
    pub(crate) lasts: Duration,
    /// The operator to strike. By default it is the one that the moment is about, or any.
    pub(crate) task: Option<String>,
    /// The settings to go on under, for the kinds that start the job again.
    pub(crate) settings: Option<Table>,
}

fn usual_span() -> Duration {
    Duration::from_millis(20)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Kind {
    Kill,
    KillStandby,
    Panic,
    /// A host stops with all on it, is given up, and comes back.
    Hang,
    /// A primary is thought dead, is not told, and works on.
    Suspect,
    Switchover,
    ResetLink,
    Delay,
    Duplicate,
    Partition,
    SkewClock,
    LoseSupervisor,
    LoseEverything,
    Restart,
    Reconfigure,
    /// The program gets a higher version. In a cluster, nodes are replaced one by one.
    Upgrade,
    SlowDisk,
    FullDisk,
    StallSinks,
    FailConnectors,
    /// A node dies with all on it, and later another joins.
    LoseNode,
    /// A node hands over and leaves, and later another joins.
    DrainNode,
    AddNode,
    /// One node, or all, cannot reach the registry.
    FailRegistry,
    /// All machines lose power, and one's disk comes back empty, old, damaged or swapped.
    LoseDisk,
    /// One node's disk is full for a while, or fails a sync.
    FailJournal,
    /// A node without a disk joins for a while, so that the journals move to the store and back.
    MoveJournals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Moment {
    Join,
    Promotion,
    Cut,
    /// Every task has reported, and the checkpoint is being named.
    Naming,
    Commit,
    /// A change of settings or program takes a step.
    Change,
}

/// What a suite's seeds have more often than they would by chance.
#[derive(Clone, Copy, Default)]
pub(crate) struct Leanings {
    /// A budget for state, in every seed and not one in three.
    pub(crate) spills: bool,
    /// Several changes, in every seed and not one in four.
    pub(crate) changes: bool,
    /// An upgrade in every seed.
    pub(crate) upgrades: bool,
    /// Journals on the processes' own disks, in every seed that can have them.
    pub(crate) disks: bool,
}

const KINDS: [(Kind, u32); 19] = [
    (Kind::Kill, 22),
    (Kind::KillStandby, 5),
    (Kind::Panic, 4),
    (Kind::Hang, 4),
    (Kind::Suspect, 10),
    (Kind::Switchover, 2),
    (Kind::ResetLink, 7),
    (Kind::Delay, 6),
    (Kind::Duplicate, 2),
    (Kind::Partition, 5),
    (Kind::SkewClock, 1),
    (Kind::LoseSupervisor, 4),
    (Kind::LoseEverything, 7),
    (Kind::Restart, 2),
    (Kind::Reconfigure, 4),
    (Kind::SlowDisk, 3),
    (Kind::FullDisk, 2),
    (Kind::StallSinks, 4),
    (Kind::FailConnectors, 3),
];

const NODE_KINDS: [(Kind, u32); 6] = [
    (Kind::LoseNode, 14),
    (Kind::DrainNode, 14),
    (Kind::AddNode, 8),
    (Kind::FailRegistry, 8),
    (Kind::LoseSupervisor, 6),
    (Kind::Partition, 8),
];

const DISK_KINDS: [(Kind, u32); 3] =
    [(Kind::LoseDisk, 24), (Kind::FailJournal, 8), (Kind::MoveJournals, 3)];

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl Scenario {
    /// The scenario of `seed`, for the job that `plan` is a plan of.
    pub(crate) fn generate(seed: u64, plan: &Plan, modes: &[Mode], leanings: Leanings) -> Self {
        let mut random = Rng::with_seed(seed ^ 0x5ce7_a210);
        let can_protect = modes.iter().any(|&mode| mode != Mode::None);
        let replicated = random.u8(..5) < 2 && can_protect;
        let mut dice = Rng::with_seed(seed ^ 0x10a2);
        let journal =
            (dice.u8(..6) < if plan.answers() { 3 } else { 1 } || leanings.disks) && can_protect;
        let disks = journal && (dice.u8(..3) > 0 || leanings.disks);
        let spares_none = can_protect && (replicated || journal || plan.answers());
        let modes =
            &Vec::from_iter(modes.iter().copied().filter(|&it| it != Mode::None || !spares_none));
        let mut maker = Maker { replicated, journal, random: random.fork(), plan, modes };
        // Each run leaves some kinds out, so that the others come in combinations.
        let nodes = Nodes {
            nodes: random.usize(2..=5),
            placement: Some(pick(&mut random, Placement::ALL)),
            failure_timeout: None,
        };
        let cluster = (random.u8(..3) <= u8::from(plan.answers())).then_some(nodes);
        let kinds = KINDS.iter().chain(NODE_KINDS.iter().filter(|_| cluster.is_some()));
        let kinds = kinds.chain(DISK_KINDS.iter().filter(|_| disks));
        let kinds: Vec<_> = kinds.filter(|_| random.u8(..4) > 0).collect();
        let weighted: Vec<_> =
            kinds.iter().flat_map(|&&(kind, n)| (0..n).map(move |_| kind)).collect();
        let count = if weighted.is_empty() { 0 } else { random.usize(1..=10) };
        let faults = (0..count).map(|_| maker.fault(pick(&mut random, &weighted))).collect();
        let mut scenario = Self {
            seed,
            clients: false,
            actors: false,
            transactions: false,
            disks,
            cluster,
            faults,
            settings: maker.settings(),
        };
        if random.u8(..8) == 0 {
            scenario.aim_at_uneven_cuts(&mut maker);
        }
        let has_changes = maker.random.u8(..4) == 0 || leanings.changes;
        if has_changes {
            scenario.add_changes(&mut maker);
        }
        if leanings.upgrades {
            let place = maker.random.usize(..=scenario.faults.len().min(2));
            scenario.faults.insert(place, maker.fault(Kind::Upgrade));
        }
        let mut random = Rng::with_seed(seed ^ 0xd15c);
        if random.u8(..3) == 0 || leanings.spills {
            scenario.set_budgets(&mut random);
        }
        scenario.let_some_changes_shift(&mut maker.random);
        if journal && plan.answers() && dice.u8(..3) == 0 {
            scenario.aim_at_journals(&mut maker);
        }
        if disks && dice.u8(..4) == 0 {
            let later = scenario.faults.iter_mut().filter_map(|fault| fault.settings.as_mut());
            for settings in later.chain([&mut scenario.settings]) {
                settings.insert("journal".to_owned(), toml! { limit = "256KiB" }.into());
            }
        }
        scenario
    }

    /// Puts changes before some of the faults, and aims those at them.
    fn add_changes(&mut self, maker: &mut Maker) {
        for _ in 0..maker.random.usize(1..=4) {
            let place = maker.random.usize(..=self.faults.len().min(6));
            if let Some(next) = self.faults.get_mut(place).filter(|_| maker.random.u8(..4) > 0) {
                next.during = Some(pick(
                    &mut maker.random,
                    &[Moment::Change, Moment::Change, Moment::Naming, Moment::Join],
                ));
                next.after = Duration::from_micros(maker.random.u64(..6000));
            }
            let kind = if maker.random.u8(..4) == 0 { Kind::Upgrade } else { Kind::Reconfigure };
            self.faults.insert(place, maker.fault(kind));
        }
    }

    /// Has half of the changes differ from the settings before them in protection alone.
    fn let_some_changes_shift(&mut self, random: &mut Rng) {
        let mut before = self.settings.clone();
        for fault in &mut self.faults {
            let Some(settings) = &mut fault.settings else { continue };
            if fault.kind == Kind::Reconfigure && random.bool() {
                let mut shifted = before.clone();
                for key in ["mode", "standbys", "journal"] {
                    shifted["replication"][key] = settings["replication"][key].clone();
                }
                let operators = shifted.get_mut("operators").and_then(|it| it.as_table_mut());
                for (name, overrides) in operators.into_iter().flatten() {
                    let theirs = settings.get("operators").and_then(|it| it.get(name));
                    overrides["mode"] = theirs.unwrap_or(&settings["replication"])["mode"].clone();
                }
                *settings = shifted;
            }
            before = settings.clone();
        }
    }

    /// Leaves the replicas room for a few rows each. Now and then a later start has no budget.
    fn set_budgets(&mut self, random: &mut Rng) {
        let later = self.faults.iter_mut().filter_map(|fault| fault.settings.as_mut());
        let later: Vec<_> = later.filter(|_| random.u8(..5) > 0).collect();
        for settings in later.into_iter().chain([&mut self.settings]) {
            let memory = pick(random, &[1024, 1024, 4096, 16_384]);
            settings.insert("state".to_owned(), toml! { memory = memory }.into());
        }
    }

    /// Makes tasks cut at different times, and restores from what they stored. A flaw in an
    /// unaligned checkpoint shows only if the job starts from that very checkpoint.
    fn aim_at_uneven_cuts(&mut self, maker: &mut Maker) {
        let checkpoint = toml! {
            interval = "5ms"
            alignment = "unaligned"
        };
        self.settings.insert("checkpoint".to_owned(), checkpoint.into());
        let pair = [(Kind::Delay, Moment::Cut, 0), (Kind::LoseEverything, Moment::Naming, 3)];
        let aimed = pair.repeat(3).into_iter().map(|(kind, moment, after_ms)| Fault {
            during: Some(moment),
            after: Duration::from_millis(after_ms),
            lasts: Duration::from_millis(5),
            settings: None,
            ..maker.fault(kind)
        });
        self.faults.splice(..0, aimed);
    }

    /// A flaw in a journal shows only if the job goes on from that very journal, and not from a later checkpoint.
    fn aim_at_journals(&mut self, maker: &mut Maker) {
        self.settings["checkpoint"]["interval"] = "1h".into();
        let round: &[_] = match self.disks {
            // The copy from which a disk may be put back is made at the fault before.
            true => &[(Kind::Duplicate, 15), (Kind::LoseDisk, 10)],
            false => &[(Kind::Delay, 10), (Kind::Kill, 4), (Kind::LoseEverything, 12)],
        };
        let aimed = round.repeat(3).into_iter().map(|(kind, after_ms)| Fault {
            during: None,
            after: Duration::from_millis(after_ms),
            lasts: Duration::from_millis(5),
            settings: None,
            ..maker.fault(kind)
        });
        self.faults.splice(..0, aimed);
    }

    /// The seed that decides what it leaves open.
    pub fn seed(&self) -> u64 {
        self.seed
    }
}

struct Maker<'a> {
    random: Rng,
    plan: &'a Plan,
    modes: &'a [Mode],
    replicated: bool,
    /// Whether most of its settings have a journal beside the standbys.
    journal: bool,
}

impl Maker<'_> {
    fn mode(&mut self) -> String {
        pick(&mut self.random, self.modes).to_string()
    }

    fn settings(&mut self) -> Table {
        let mode = self.mode();
        let random = &mut self.random;
        let ms = |count: u64| format!("{count}ms");
        let standbys = pick(random, &[1, 1, 2]);
        let (parallelism, min_in_sync) =
            (pick(random, &[1, 1, 2, 2, 3]), i64::from(random.u8(..8) == 0));
        let catch_up = pick(random, &["primary", "checkpoint"]);
        let interval = ms(pick(random, &[5, 15, 15, 40, 3_600_000]));
        let (alignment, timeout) =
            (pick(random, &["aligned", "unaligned", "auto"]), ms(random.u64(1..5)));
        let (retain, commit) =
            (random.i64(1..=2), if self.replicated { "replicated" } else { "checkpoint" });
        let (channel, outbox) =
            (pick(random, &[256, 2048, 1 << 20]), pick(random, &[4096, 1 << 15, 1 << 25]));
        let journal = self.journal && random.u8(..5) > 0;
        let mut settings = toml! {
            parallelism = parallelism
            replication = { mode = mode, standbys = standbys, min_in_sync = min_in_sync, catch_up = catch_up, journal = journal }
            checkpoint = { interval = interval, alignment = alignment, alignment_timeout = timeout, retain = retain }
            output = { commit = commit }
            limits = { channel_bytes = channel, outbox_bytes = outbox }
        };
        if self.random.u8(..3) == 0 {
            settings.insert("operators".to_owned(), self.overrides().into());
        }
        settings
    }

    fn overrides(&mut self) -> Table {
        let (mut operators, scalable) = (Table::new(), self.plan.scalable());
        for task in self.plan.names().iter().filter(|task| task.index() == 0) {
            let mode = self.mode();
            let mut overrides = toml! { mode = mode };
            if scalable.iter().any(|name| name == task.operator()) && self.random.bool() {
                overrides.insert("parallelism".to_owned(), self.random.i64(1..=3).into());
            }
            operators.insert(task.operator().to_owned(), overrides.into());
        }
        operators
    }

    fn fault(&mut self, kind: Kind) -> Fault {
        let restarts = matches!(kind, Kind::LoseEverything | Kind::Restart) && self.random.bool();
        let settings = (restarts || kind == Kind::Reconfigure).then(|| self.settings());
        let moments =
            [Moment::Join, Moment::Promotion, Moment::Cut, Moment::Naming, Moment::Commit];
        let during = (self.random.u8(..5) < 3).then(|| pick(&mut self.random, &moments));
        let latest_us =
            if during.is_some() { pick(&mut self.random, &[1, 300, 1500]) } else { 25_000 };
        let after = Duration::from_micros(self.random.u64(..latest_us));
        let lasts = Duration::from_millis(pick(&mut self.random, &[1, 5, 20, 60]));
        Fault { kind, during, after, lasts, task: None, settings }
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&toml::to_string(self).map_err(|_| fmt::Error)?)
    }
}
