//! A bank over HTTP. Run one process, or several as a cluster; any of them takes any request.
//!
//! ```text
//! curl localhost:8080/accounts/ada/payments -H 'Idempotency-Key: 1' -d '{"amount":50}'
//! curl localhost:8080/accounts/ada
//! curl 'localhost:8080/accounts?prefix=a&limit=10'
//! ```

use std::process::ExitCode;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Result};
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use serde::{Deserialize, Serialize};
use standfast::{Handle, Job, Service};
use standfast_examples::cli;
use standfast_examples::serving::{Server, checked, explain};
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

/// Serves accounts that accept each payment which leaves them at zero or more.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    server: Server,
}

async fn serve(Arguments { server }: Arguments) -> cli::Outcome {
    let job = Job::new("bank");
    let (accounts, _) = job.service("accounts", post_payment);
    let routes = Router::new()
        .route("/accounts", get(list))
        .route("/accounts/{account}", get(show))
        .route("/accounts/{account}/payments", post(pay));
    server.run(job, "bank-store", |job| routes.with_state(App { accounts, job })).await
}

fn main() -> ExitCode {
    cli::main(serve(Arguments::parse()))
}
