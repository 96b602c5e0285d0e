//! SmallBank, as Alomari, Cahill, Fekete and Röhm describe it, with H-Store's sixth transaction and its mix.
//! Each customer has a savings and a checking balance, which are one instance here.

use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::value_parser;
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use standfast::{Actor, Addr, Config, Job, States, Transaction, Transactions, Tx};
use standfast_examples::cli::Outcome;

const OPENING_CENTS: i64 = 1_000_000;

#[derive(clap::Args)]
pub struct SmallBank {
    #[arg(long, default_value_t = 100_000, value_parser = value_parser!(u64).range(2..=100_000_000))]
    customers: u64,
    /// The exponent of the Zipf distribution of customers. 0 is uniform
    #[arg(long, default_value_t = 0.0)]
    skew: f64,
    /// How many transactions are under way at a time
    #[arg(long, default_value_t = 1024, value_parser = value_parser!(u64).range(1..=100_000))]
    clients: u64,
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u64).range(1..=3600))]
    seconds: u64,
    /// Run only the payment between two customers
    #[arg(long)]
    only_payments: bool,
}

#[derive(Clone, Serialize, Deserialize)]
struct Customer {
    savings: i64,
    checking: i64,
}

impl Default for Customer {
    fn default() -> Self {
        Self { savings: OPENING_CENTS, checking: OPENING_CENTS }
    }
}

impl Actor for Customer {
    type Key = u64;
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Kind {
    Balance,
    DepositChecking,
    TransactSavings,
    WriteCheck,
    Amalgamate,
    SendPayment,
}

#[derive(Clone, Serialize, Deserialize)]
struct Banking {
    kind: Kind,
    customer: u64,
    other: u64,
    cents: i64,
}

impl Transaction for Banking {
    type Instances = (Addr<Customer>, Option<Addr<Customer>>);
    /// The customer's total, and the money that has come into the bank.
    type Answer = (i64, i64);
    /// There was too little.
    type Error = ();

    fn instances(&self) -> Self::Instances {
        let has_two = matches!(self.kind, Kind::Amalgamate | Kind::SendPayment);
        (Customer::at(self.customer), has_two.then(|| Customer::at(self.other)))
    }

    fn run(self, (one, other): States<Self>, _: &mut Tx) -> Result<(i64, i64), ()> {
        let (cents, total) = (self.cents, one.savings + one.checking);
        let (savings, checking, sent) = match self.kind {
            Kind::Balance => (0, 0, 0),
            Kind::DepositChecking => (0, cents, 0),
            Kind::TransactSavings if one.savings + cents - 250 < 0 => return Err(()),
            Kind::TransactSavings => (cents - 250, 0, 0),
            // An overdraft costs a dollar.
            Kind::WriteCheck => (0, -cents - if total < cents { 100 } else { 0 }, 0),
            Kind::Amalgamate => (-one.savings, -one.checking, total),
            Kind::SendPayment if one.checking < cents => return Err(()),
            Kind::SendPayment => (0, -cents, cents),
        };
        (one.savings, one.checking) = (one.savings + savings, one.checking + checking);
        if let Some(other) = other {
            other.checking += sent;
        }
        Ok((total, savings + checking + sent))
    }
}

/// Returns how many transactions committed and were declined, and the money that came in.
async fn client(
    bank: Transactions<Banking>,
    (shares, only_payments): (Arc<[f64]>, bool),
    (seed, end): (u64, Instant),
) -> standfast::Result<[i64; 3]> {
    let (mut random, mut tally) = (fastrand::Rng::with_seed(seed), [0; 3]);
    let pick = |random: &mut fastrand::Rng| {
        let point = random.f64() * shares[shares.len() - 1];
        shares.partition_point(|&share| share < point) as u64
    };
    while Instant::now() < end {
        let kind = match random.u8(..100) {
            _ if only_payments => Kind::SendPayment,
            0..15 => Kind::Balance,
            15..30 => Kind::DepositChecking,
            30..45 => Kind::TransactSavings,
            45..60 => Kind::WriteCheck,
            60..75 => Kind::Amalgamate,
            _ => Kind::SendPayment,
        };
        let (customer, other) = (pick(&mut random), pick(&mut random));
        let other = if other == customer { (other + 1) % shares.len() as u64 } else { other };
        match bank.run(Banking { kind, customer, other, cents: random.i64(1..500) }).await? {
            Ok((_, came_in)) => (tally[0], tally[2]) = (tally[0] + 1, tally[2] + came_in),
            Err(()) => tally[1] += 1,
        }
    }
    Ok(tally)
}

pub async fn run(config: Config, options: SmallBank) -> Outcome<Value> {
    let SmallBank { customers, skew, clients, seconds, only_payments } = options;
    if !(0.0..=10.0).contains(&skew) {
        return Err("the skew must be between 0 and 10".into());
    }
    let job = Job::new("smallbank");
    job.actor::<Customer>("customers").add();
    let bank = job.transaction::<Banking>();
    let running = job.start(config).await?;
    let shares = (1..=customers).scan(0.0, |sum, rank| {
        *sum += (rank as f64).powf(-skew);
        Some(*sum)
    });
    let (shares, start) = (Arc::from_iter(shares), Instant::now());
    let end = start + Duration::from_secs(seconds);
    let spawn =
        |seed| tokio::spawn(client(bank.clone(), (shares.clone(), only_payments), (seed, end)));
    let tallies = try_join_all((0..clients).map(spawn)).await?;
    let (took, tallies) = (start.elapsed(), tallies.into_iter().collect::<Result<Vec<_>, _>>()?);
    let [committed, declined, came_in] =
        [0, 1, 2].map(|it| tallies.iter().map(|tally| tally[it]).sum::<i64>());

    let (mut gained, mut next) = (0, Some(0));
    while let Some(first) = next {
        let page = running.scan::<u64, Customer>("customers", first.., 10_000).await?;
        gained +=
            page.iter().map(|(_, it)| it.savings + it.checking - 2 * OPENING_CENTS).sum::<i64>();
        next = page.last().map(|(last, _)| last + 1);
    }
    if gained != came_in {
        return Err(format!(
            "{came_in} cents came in, but the customers have gained {gained}; is the store new?"
        )
        .into());
    }
    let rate = ((committed + declined) as f64 / took.as_secs_f64()) as u64;
    Ok(
        json!({ "bench": "smallbank", "skew": skew, "clients": clients, "transactions_per_s": rate, "declined": declined, "conserved": true }),
    )
}
