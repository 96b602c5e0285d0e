//! Actors: how fast they tell each other, what a timer costs, and a server for `wrk` to call.

use std::time::{Duration, Instant};

use axum::extract::{Path, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::Result;
use axum::routing::post;
use axum::{Json, Router};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use standfast::{Actor, Actors, Addr, Config, Cx, Handles, IterSource, Job, When};
use standfast_examples::cli::Outcome;
use standfast_examples::serving::{Server, explain};

use crate::endurance::idle_percent;
use crate::workload::memory_mib;

const PLAYERS: u64 = 1000;
const BALLS: u64 = 10_000;

/// One of two teams. It passes each ball to a player of the other.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Player<const TEAM: bool>(u64);

impl<const TEAM: bool> Actor for Player<TEAM> {
    type Key = u64;
}

/// With the passes that it has left.
#[derive(Clone, Serialize, Deserialize)]
struct Ball(u64);

impl<const TEAM: bool> Handles<Ball> for Player<TEAM> {
    type Answer = ();

    async fn handle(&mut self, Ball(left): Ball, cx: &Cx<Self>) {
        self.0 += 1;
        let next = (cx.key() + left) % PLAYERS;
        match TEAM {
            _ if left == 0 => {}
            true => cx.tell(&Player::<false>::at(next), Ball(left - 1)),
            false => cx.tell(&Player::<true>::at(next), Ball(left - 1)),
        }
    }
}

/// Messages a second between instances of two actors, and between as many plain actix actors.
pub async fn tell(config: Config, messages: u64) -> Outcome<Value> {
    let (job, passes) = (Job::new("tell"), messages / BALLS);
    let balls =
        job.source("balls", IterSource::new((0..BALLS).map(move |n| (n % PLAYERS, Ball(passes)))));
    let home = job.actor::<Player<true>>("home").takes(balls.keyed()).add();
    let away = job.actor::<Player<false>>("away").handles::<Ball>().add();
    let start = Instant::now();
    let _running = job.start(config).await?;
    home.idle().await?;
    let (took, mut handled) = (start.elapsed(), 0);
    for key in 0..PLAYERS {
        handled +=
            home.get(key).await?.map_or(0, |it| it.0) + away.get(key).await?.map_or(0, |it| it.0);
    }
    if handled != BALLS * (passes + 1) {
        return Err(format!("{handled} messages were handled; is the store new?").into());
    }
    let rate = |took: Duration| ((BALLS * passes) as f64 / took.as_secs_f64()) as u64;
    let [one, two] = [1, 2].map(|threads| {
        std::thread::spawn(move || plain::tell(passes, threads)).join().map(rate).ok()
    });
    Ok(
        json!({ "bench": "tell", "messages_per_s": rate(took), "actix_one_thread_per_s": one, "actix_two_threads_per_s": two }),
    )
}

mod plain {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    use std::sync::{Arc, OnceLock};

    use actix::prelude::*;

    use super::{BALLS, Duration, Instant, PLAYERS};

    #[derive(Default)]
    struct Game {
        teams: OnceLock<[Vec<Addr<Player>>; 2]>,
        balls_out: AtomicU64,
    }

    struct Player {
        game: Arc<Game>,
        place: (usize, u64),
        handled: u64,
    }

    impl Actor for Player {
        type Context = Context<Self>;
    }

    struct Ball(u64);

    impl Message for Ball {
        type Result = ();
    }

    impl Handler<Ball> for Player {
        type Result = ();

        fn handle(&mut self, Ball(left): Ball, _: &mut Context<Self>) {
            self.handled += 1;
            let (team, key) = self.place;
            if let Some(teams) = self.game.teams.get().filter(|_| left > 0) {
                teams[1 - team][((key + left) % PLAYERS) as usize].do_send(Ball(left - 1));
            } else if self.game.balls_out.fetch_add(1, Relaxed) + 1 == BALLS {
                System::current().stop();
            }
        }
    }

    /// With two threads, each team has one.
    pub fn tell(passes: u64, threads: usize) -> Duration {
        let (system, game, start) = (System::new(), Arc::<Game>::default(), Instant::now());
        let arbiters = Vec::from_iter((0..threads).map(|_| Arbiter::new()));
        let player = |place: (usize, u64)| {
            let game = game.clone();
            Player::start_in_arbiter(&arbiters[place.0 % threads].handle(), move |_| Player {
                game,
                place,
                handled: 0,
            })
        };
        let teams = game.teams.get_or_init(|| {
            [0, 1].map(|team| (0..PLAYERS).map(|key| player((team, key))).collect())
        });
        for ball in 0..BALLS {
            teams[0][(ball % PLAYERS) as usize].do_send(Ball(passes));
        }
        let _ = system.run();
        start.elapsed()
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Sleeper(u64);

impl Actor for Sleeper {
    type Key = u64;
}

/// With `true`, it sets a timer.
impl Handles<bool> for Sleeper {
    type Answer = ();

    async fn handle(&mut self, sets: bool, cx: &Cx<Self>) {
        if sets {
            cx.set_timer("wake", When::After(Duration::from_secs(86_400)), false);
        }
    }
}

/// Makes the instances that it is told of, a few at a time, so that little mail is in memory.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Maker;

impl Actor for Maker {
    type Key = ();
}

impl Handles<(u64, bool)> for Maker {
    type Answer = standfast::Result<()>;

    async fn handle(&mut self, (first, sets): (u64, bool), cx: &Cx<Self>) -> Self::Answer {
        for key in first..first + 999 {
            cx.tell(&Sleeper::at(key), sets);
        }
        cx.call(&Sleeper::at(first + 999), sets).await
    }
}

/// What a timer adds to each of so many thousand instances, and the processor time while they wait.
pub async fn timers(config: Config, thousands: u64) -> Outcome<Value> {
    let job = Job::new("timers");
    let _sleepers = job.actor::<Sleeper>("sleepers").handles::<bool>().add();
    let maker = job.actor::<Maker>("maker").handles::<(u64, bool)>().add();
    let running = job.start(config).await?;
    let mut resident_mib = Vec::new();
    for sets in [false, true] {
        try_join_all(
            (0..thousands)
                .map(|it| maker.ask((), (it * 1000, sets)).timeout(Duration::from_secs(600))),
        )
        .await?;
        running.checkpoint().await?;
        resident_mib.push(json!(memory_mib("VmRSS:")).as_f64().unwrap_or_default());
    }
    let replicas = 1 + running.snapshot().tasks[0].standbys.len() as u64;
    let added =
        ((resident_mib[1] - resident_mib[0]) * f64::from(1 << 20)) as u64 / (thousands * 1000);
    Ok(json!({
        "bench": "timers",
        "replicas": replicas,
        "bytes_each_per_replica": added / replicas,
        "idle_percent_of_a_core": idle_percent().await?,
    }))
}

/// The bank's rule, as an actor.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    n: u64,
    balance: i64,
}

impl Actor for Account {
    type Key = String;
}

#[derive(Clone, Serialize, Deserialize)]
struct Payment {
    amount: i64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Receipt {
    accepted: bool,
    n: u64,
    balance: i64,
}

impl Handles<Payment> for Account {
    type Answer = Option<Receipt>;

    async fn handle(&mut self, Payment { amount }: Payment, _: &Cx<Self>) -> Option<Receipt> {
        let balance = self.balance.checked_add(amount)?;
        *self = Self { n: self.n + 1, balance: if balance >= 0 { balance } else { self.balance } };
        Some(Receipt { accepted: balance >= 0, n: self.n, balance: self.balance })
    }
}

/// Passes each payment on to the account of its name, and counts them.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Teller(u64);

impl Actor for Teller {
    type Key = String;
}

impl Handles<Payment> for Teller {
    type Answer = Option<Receipt>;

    async fn handle(&mut self, payment: Payment, cx: &Cx<Self>) -> Option<Receipt> {
        self.0 += 1;
        let account: Addr<Account> = Account::at(cx.key().clone());
        cx.call(&account, payment).await.ok()?
    }
}

async fn pay<A: Handles<Payment, Key = String, Answer = Option<Receipt>>>(
    State(actors): State<Actors<A>>,
    Path(name): Path<String>,
    headers: HeaderMap,
    Json(payment): Json<Payment>,
) -> Result<Json<Receipt>> {
    let key = headers.get("idempotency-key").ok_or(StatusCode::BAD_REQUEST)?;
    let receipt = actors.ask(name, payment).once(key).await.map_err(explain)?;
    Ok(Json(receipt.ok_or(StatusCode::UNPROCESSABLE_ENTITY)?))
}

/// Serves payments as `bank` does, and below `/tellers` through one call more.
pub async fn serve(server: Server) -> Outcome {
    let job = Job::new("tellers");
    let accounts = job.actor::<Account>("accounts").handles::<Payment>().add();
    let tellers = job.actor::<Teller>("tellers").handles::<Payment>().add();
    let routes = Router::new()
        .route("/accounts/{name}/payments", post(pay::<Account>).with_state(accounts))
        .route("/tellers/{name}/payments", post(pay::<Teller>).with_state(tellers));
    server.run(job, "tellers-store", |_| routes).await
}
