//! A bank over HTTP. Run one process, or several as a cluster; any of them takes any request.
//!
//! ```text
//! curl localhost:8080/accounts/ada/payments -H 'Idempotency-Key: 1' -d '{"amount":50}'
//! curl localhost:8080/accounts/ada
//! curl 'localhost:8080/accounts?prefix=a&limit=10'
//! ```

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Result};
use axum::routing::{get, post};
use axum::serve::Listener as _;
use axum::{Json, Router};
use clap::Parser;
use futures::FutureExt;
use serde::{Deserialize, Serialize};
use standfast::{Config, ErrorKind, Handle, Job, Service};
use standfast_examples::cli;
use standfast_examples::listener::Listener;
use tokio::sync::{Semaphore, SemaphorePermit};

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Book {
    n: u64,
    balance: i64,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Payment {
    amount: i64,
}

/// The bank's rule: whether it accepts a payment, and the book after it. `None` is an overflow.
fn post_payment(
    Payment { amount }: Payment,
    mut book: standfast::State<Book>,
) -> Option<(bool, Book)> {
    let balance = book.balance.checked_add(amount)?;
    *book = Book { n: book.n + 1, balance: if balance >= 0 { balance } else { book.balance } };
    Some((balance >= 0, *book))
}

#[derive(Clone)]
struct App {
    accounts: Service<String, Payment, Option<(bool, Book)>>,
    job: Handle,
}

#[derive(Serialize)]
struct Receipt {
    accepted: bool,
    n: u64,
    balance: i64,
}

async fn pay(
    State(app): State<App>,
    Path(account): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Json<Receipt>> {
    let Json(payment) = Json::<Payment>::from_bytes(&body)?;
    let missing = (StatusCode::BAD_REQUEST, "a payment needs the header `Idempotency-Key`");
    let key = headers.get("idempotency-key").ok_or(missing)?;
    let answer = app.accounts.ask(checked(account)?, payment).once(key).await.map_err(explain)?;
    let overflow = (StatusCode::UNPROCESSABLE_ENTITY, "the balance would overflow 64 bits");
    let (accepted, Book { n, balance }) = answer.ok_or(overflow)?;
    Ok(Json(Receipt { accepted, n, balance }))
}

async fn show(State(app): State<App>, Path(account): Path<String>) -> Result<Json<Book>> {
    let book = app.job.get("accounts", checked(account)?).await.map_err(explain)?;
    Ok(Json(book.ok_or((StatusCode::NOT_FOUND, "this account has had no payment"))?))
}

#[derive(Deserialize)]
struct Page {
    prefix: Option<String>,
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Serialize)]
struct Listed {
    account: String,
    #[serde(flatten)]
    book: Book,
}

/// A page is in memory until its client has taken it, so only so many are made at a time.
static PAGES: Semaphore = Semaphore::const_new(16);

struct Sending {
    json: Vec<u8>,
    _turn: SemaphorePermit<'static>,
}

impl AsRef<[u8]> for Sending {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}

async fn list(State(app): State<App>, Query(page): Query<Page>) -> Result<impl IntoResponse> {
    let turn = tokio::time::timeout(Duration::from_secs(5), PAGES.acquire()).await;
    let busy = (StatusCode::SERVICE_UNAVAILABLE, "too many clients are listing accounts");
    let _turn = turn.ok().and_then(Result::ok).ok_or(busy)?;
    let (prefix, limit) = (page.prefix.unwrap_or_default(), page.limit.unwrap_or(100));
    let books = app.job.scan_prefix("accounts", &prefix, page.after.as_deref(), limit).await;
    let listed = |(account, book)| Listed { account, book };
    let json = serde_json::to_vec(&Vec::from_iter(books.map_err(explain)?.into_iter().map(listed)));
    let json = json.map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)?;
    Ok(([("content-type", "application/json")], Bytes::from_owner(Sending { json, _turn })))
}

fn checked(account: String) -> Result<String, (StatusCode, &'static str)> {
    let too_long = (StatusCode::BAD_REQUEST, "an account's name may have at most 256 bytes");
    if account.len() <= 256 { Ok(account) } else { Err(too_long) }
}

fn explain(error: standfast::Error) -> (StatusCode, String) {
    let status = match error.kind() {
        ErrorKind::Request => StatusCode::BAD_REQUEST,
        ErrorKind::Conflict => StatusCode::UNPROCESSABLE_ENTITY,
        // The caller retries with the same key, on any node.
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}

/// Serves accounts that accept each payment which leaves them at zero or more.
#[derive(Parser)]
struct Arguments {
    /// Where to listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    listen: String,
    /// A TOML file of settings, read again on SIGHUP. Without a store there, the bank keeps one
    /// in ./bank-store
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The version that this program claims to be, for trying a rolling upgrade
    #[arg(long, value_name = "N", default_value_t = 0)]
    program_version: u32,
}

fn settings(file: Option<&std::path::Path>) -> standfast::Result<Config> {
    let config = cli::settings(file)?;
    Ok(if config.has_store() { config } else { config.store("bank-store") })
}

async fn serve(Arguments { listen, config, program_version }: Arguments) -> cli::Outcome {
    let (stop, file) = (cli::stop_signal()?.shared(), config.clone());
    let reload = cli::reloading(move || settings(file.as_deref()))?;
    let job = Job::new("bank").version(program_version);
    let (accounts, _) = job.service("accounts", post_payment);
    job.on_event(cli::narrate);
    let listener = Listener::bind(&listen).await.map_err(|it| format!("{listen}: {it}"))?;
    let running = tokio::select! {
        running = job.start(settings(config.as_deref())?) => running?,
        () = stop.clone() => return Ok(()),
    };
    println!("listening on {}", listener.local_addr()?);

    let routes = Router::new()
        .route("/accounts", get(list))
        .route("/accounts/{account}", get(show))
        .route("/accounts/{account}/payments", post(pay))
        .layer(DefaultBodyLimit::max(4096))
        .with_state(App { accounts, job: running.handle() });
    tokio::spawn(reload(running.handle()));
    tokio::select! {
        served = axum::serve(listener, routes).with_graceful_shutdown(stop.clone()) => served?,
        () = stop.then(|()| tokio::time::sleep(Duration::from_secs(3))) => {}
        ended = running.wait() => ended.map(drop)?,
    }
    Ok(running.stop().await.map(drop)?)
}

fn main() -> ExitCode {
    cli::main(serve(Arguments::parse()))
}
