//! The ticket shop of `examples/src/shop.rs` over HTTP. Run one process, or several as a cluster.
//!
//! ```text
//! curl -X PUT localhost:8080/events/hamlet -d '{"seats":400}'
//! curl -X PUT localhost:8080/orders/1 -d '{"event":"hamlet","seats":3,"cents":500}'
//! curl -X POST localhost:8080/orders/1/pay
//! ```

use std::process::ExitCode;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{Request, StatusCode, Uri};
use axum::response::{IntoResponse, Result, Sse, sse};
use axum::routing::{get, post, put};
use axum::{Json, Router};
use clap::Parser;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde::Deserialize;
use serde_json::{Value, json};
use standfast::{Failure, Job};
use standfast_examples::cli;
use standfast_examples::serving::{Server, checked, explain};
use standfast_examples::shop::{Charge, Open, Pay, Place, Refusal, Setup, Shop, Status, shop};

type Answer = Result<Json<Value>>;

fn answer(outcome: Result<Status, Refusal>) -> Answer {
    match outcome {
        Ok(status) => Ok(Json(json!({ "state": status }))),
        Err(Refusal::NoSuchEvent) => Err((StatusCode::NOT_FOUND, "there is no such event").into()),
        Err(Refusal::NoSuchOrder) => Err((StatusCode::NOT_FOUND, "there is no such order").into()),
        Err(Refusal::Failed(error)) => Err(explain(error).into()),
    }
}

/// A read does not wait behind a payment, as a message would.
async fn status(shop: &Shop, order: &str) -> Result<Option<Status>> {
    Ok(shop
        .orders
        .get(checked(order.to_owned())?)
        .await
        .map_err(explain)?
        .and_then(|order| order.status))
}

async fn open(State(shop): State<Shop>, Path(event): Path<String>, body: Bytes) -> Result<()> {
    let Json(open) = Json::<Open>::from_bytes(&body)?;
    Ok(shop.events.ask(checked(event)?, open).await.map_err(explain)?)
}

async fn seats(State(shop): State<Shop>, Path(event): Path<String>) -> Answer {
    let free =
        shop.events.get(checked(event)?).await.map_err(explain)?.and_then(|event| event.free);
    free.map_or(answer(Err(Refusal::NoSuchEvent)), |free| Ok(Json(json!({ "free": free }))))
}

async fn place(State(shop): State<Shop>, Path(order): Path<String>, body: Bytes) -> Answer {
    let Json(wanted) = Json::<Place>::from_bytes(&body)?;
    match status(&shop, &order).await? {
        Some(status) => answer(Ok(status)),
        None if wanted.seats == 0 => {
            Err((StatusCode::UNPROCESSABLE_ENTITY, "an order needs a seat").into())
        }
        None => answer(shop.orders.ask(order, wanted).await.map_err(explain)?),
    }
}

async fn pay(State(shop): State<Shop>, Path(order): Path<String>) -> Answer {
    match status(&shop, &order).await? {
        // With the request key, a retry waits for the payment that is under way.
        Some(Status::Held) => {
            answer(shop.orders.ask(order, Pay).once("pay").await.map_err(explain)?)
        }
        status => answer(status.ok_or(Refusal::NoSuchOrder)),
    }
}

#[derive(Deserialize)]
struct Patience {
    wait: Option<String>,
}

async fn show(
    State(shop): State<Shop>,
    Path(order): Path<String>,
    Query(query): Query<Patience>,
) -> Answer {
    let wait = query.wait.map_or(Ok(Duration::ZERO), |wait| humantime::parse_duration(&wait));
    let wait =
        wait.map_err(|_| (StatusCode::BAD_REQUEST, "`wait` must be a time with a unit, like 5s"))?;
    let (mut status, mut changes) = (status(&shop, &order).await?, shop.orders.watch(order));
    let until_final = async {
        while status == Some(Status::Held) && !wait.is_zero() {
            status = changes.next().await?.and_then(|order| order.status);
        }
        Ok(())
    };
    tokio::time::timeout(wait, until_final).await.unwrap_or(Ok(())).map_err(explain)?;
    answer(status.ok_or(Refusal::NoSuchOrder))
}

/// The events end after a final state. For an order that is not placed yet, they begin when it is.
async fn changes(State(shop): State<Shop>, Path(order): Path<String>) -> Result<impl IntoResponse> {
    let states =
        futures::stream::unfold(Some(shop.orders.watch(checked(order)?)), async |changes| {
            let mut changes = changes?;
            loop {
                if let Some(status) = changes.next().await.ok()?.and_then(|order| order.status) {
                    let event = sse::Event::default().json_data(json!({ "state": status }));
                    return Some((event, (status == Status::Held).then_some(changes)));
                }
            }
        });
    Ok(Sse::new(states).keep_alive(sse::KeepAlive::new()))
}

fn charge_at(url: Uri) -> Box<Charge> {
    let client = Client::builder(TokioExecutor::new()).build_http();
    Box::new(move |order, cents, key| {
        let request = Request::post(&url)
            .header("idempotency-key", key)
            .header("content-type", "application/json");
        let request =
            request.body(Body::from(json!({ "order": order, "cents": cents }).to_string()));
        let client = client.clone();
        Box::pin(async move {
            match tokio::time::timeout(Duration::from_secs(5), client.request(request?))
                .await??
                .status()
            {
                StatusCode::OK => Ok(true),
                StatusCode::PAYMENT_REQUIRED => Ok(false),
                status => {
                    Err(Failure::transient(format_args!("the payment service answered {status}")))
                }
            }
        })
    })
}

/// Sells seats, and holds them until they are paid for.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    server: Server,
    /// The http:// URL to which each charge is posted [default: a stand-in that accepts them all]
    #[arg(long, value_name = "URL")]
    payments: Option<Uri>,
    /// How long an order may take to pay
    #[arg(long, value_name = "TIME", default_value = "3s", value_parser = humantime::parse_duration)]
    hold: Duration,
}

async fn serve(Arguments { server, payments, hold }: Arguments) -> cli::Outcome {
    let charge = match payments {
        Some(url) if url.scheme_str() == Some("http") => charge_at(url),
        Some(_) => {
            return Err("--payments must begin with http://, as this example has no TLS".into());
        }
        None => {
            cli::say("without --payments, a built-in stand-in accepts every charge");
            Box::new(|_, _, _| Box::pin(async { Ok(true) }) as _)
        }
    };
    let job = Job::new("shop");
    let routes = Router::new()
        .route("/events/{event}", put(open).get(seats))
        .route("/orders/{order}", put(place).get(show))
        .route("/orders/{order}/pay", post(pay))
        .route("/orders/{order}/changes", get(changes))
        .with_state(shop(&job, Setup { charge, hold }));
    server.run(job, "shop-store", |_| routes).await
}

fn main() -> ExitCode {
    cli::main(serve(Arguments::parse()))
}
