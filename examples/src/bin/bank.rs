//! A bank over HTTP. Run one process, or several as a cluster; any of them takes any request.
//!
//! ```text
//! curl localhost:8080/accounts/ada/payments -H 'Idempotency-Key: 1' -d '{"amount":50}'
//! curl localhost:8080/accounts/ada
//! curl localhost:8080/transfers -H 'Idempotency-Key: 2' -d '{"from":"ada","to":"bob","amount":30}'
//! curl 'localhost:8080/balances?accounts=ada,bob'
//! curl 'localhost:8080/accounts?prefix=a&limit=10'
//! ```

use std::collections::BTreeMap;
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
use standfast::{
    Actor, Actors, Addr, Cx, Handle, Handles, Job, States, Transaction, Transactions, Tx,
};
use standfast_examples::cli;
use standfast_examples::serving::{Server, checked, explain};
use tokio::sync::{Semaphore, SemaphorePermit};

/// An account: how many payments and transfers it has had, refused ones too, and what it holds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Book {
    n: u64,
    balance: i64,
}

impl Actor for Book {
    type Key = String;
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Payment {
    amount: i64,
}

impl Handles<Payment> for Book {
    /// Whether it is accepted, and the book after it. `None` is an overflow.
    type Answer = Option<(bool, Book)>;

    async fn handle(&mut self, Payment { amount }: Payment, _: &Cx<Self>) -> Self::Answer {
        let balance = self.balance.checked_add(amount)?;
        *self = Book { n: self.n + 1, balance: if balance >= 0 { balance } else { self.balance } };
        Some((balance >= 0, *self))
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Transfer {
    from: String,
    to: String,
    amount: i64,
}

#[derive(Clone, Serialize, Deserialize)]
struct Transferred {
    accepted: bool,
    from: Book,
    to: Book,
}

#[derive(Clone, Serialize, Deserialize)]
struct Overflow;

impl Transaction for Transfer {
    type Instances = (Addr<Book>, Addr<Book>);
    type Answer = Transferred;
    type Error = Overflow;

    fn instances(&self) -> Self::Instances {
        (Book::at(self.from.clone()), Book::at(self.to.clone()))
    }

    fn run(self, (from, to): States<Self>, _: &mut Tx) -> Result<Transferred, Overflow> {
        let accepted = from.balance >= self.amount;
        let moved = if accepted { self.amount } else { 0 };
        *from = Book { n: from.n + 1, balance: from.balance - moved };
        *to = Book { n: to.n + 1, balance: to.balance.checked_add(moved).ok_or(Overflow)? };
        Ok(Transferred { accepted, from: *from, to: *to })
    }
}

#[derive(Clone)]
struct App {
    accounts: Actors<Book>,
    transfers: Transactions<Transfer>,
    job: Handle,
}

type Refusal = (StatusCode, &'static str);

const NO_KEY: Refusal = (StatusCode::BAD_REQUEST, "it needs the header `Idempotency-Key`");
const NOT_POSITIVE: Refusal = (StatusCode::UNPROCESSABLE_ENTITY, "the amount must be positive");
const OVERFLOW: Refusal = (StatusCode::UNPROCESSABLE_ENTITY, "the balance would overflow 64 bits");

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
    let key = headers.get("idempotency-key").ok_or(NO_KEY)?;
    let answer = app.accounts.ask(checked(account)?, payment).once(key).await.map_err(explain)?;
    let (accepted, Book { n, balance }) = answer.ok_or(OVERFLOW)?;
    Ok(Json(Receipt { accepted, n, balance }))
}

async fn transfer(
    State(app): State<App>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Json<Transferred>> {
    let Json(Transfer { from, to, amount }) = Json::from_bytes(&body)?;
    let key = headers.get("idempotency-key").ok_or(NO_KEY)?;
    let amount = Some(amount).filter(|&it| it > 0).ok_or(NOT_POSITIVE)?;
    let transfer = Transfer { from: checked(from)?, to: checked(to)?, amount };
    let answer = app.transfers.run(transfer).once(key).await.map_err(explain)?;
    Ok(Json(answer.or(Err(OVERFLOW))?))
}

#[derive(Deserialize)]
struct Names {
    accounts: String,
}

async fn balances(
    State(app): State<App>,
    Query(names): Query<Names>,
) -> Result<Json<BTreeMap<String, Book>>> {
    let names = names.accounts.split(',').filter(|name| !name.is_empty());
    let empty = names.map(|name| Ok((checked(name.to_owned())?, Book::default())));
    let mut books = empty.collect::<Result<BTreeMap<_, _>, Refusal>>()?;
    books.extend(
        app.accounts.get_many(Vec::from_iter(books.keys().cloned())).await.map_err(explain)?,
    );
    Ok(Json(books))
}

async fn show(State(app): State<App>, Path(account): Path<String>) -> Result<Json<Book>> {
    let book = app.accounts.get(checked(account)?).await.map_err(explain)?;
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

/// Serves accounts that accept each payment and transfer which leaves them at zero or more.
#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    server: Server,
}

async fn serve(Arguments { server }: Arguments) -> cli::Outcome {
    let job = Job::new("bank");
    let accounts = job.actor::<Book>("accounts").handles::<Payment>().add();
    let transfers = job.transaction::<Transfer>();
    let routes = Router::new()
        .route("/accounts", get(list))
        .route("/accounts/{account}", get(show))
        .route("/accounts/{account}/payments", post(pay))
        .route("/transfers", post(transfer))
        .route("/balances", get(balances));
    server.run(job, "bank-store", |job| routes.with_state(App { accounts, transfers, job })).await
}

fn main() -> ExitCode {
    cli::main(serve(Arguments::parse()))
}
