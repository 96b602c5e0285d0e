//! The monitor's web server. It has a thread of its own, so it answers when the job is stuck.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{Html, IntoResponse};
use axum::routing::get;
use axum::{Json, Router};
use futures::channel::oneshot;

use super::threads::{Thread, UnstartedRuntime};
use crate::base::error::{Error, ErrorKind, Result};
use crate::driver::monitor::Board;

const PAGE: &str = include_str!("monitor/page.html");
const SCRIPT: &str = include_str!("monitor/page.js");
/// The page loads nothing from elsewhere, and runs no script but its own.
const POLICY: &str =
    "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'";

pub(super) struct Server {
    stop: oneshot::Sender<()>,
    thread: Thread,
}

impl Server {
    pub(super) fn start(address: Option<&str>, board: &Arc<Board>) -> Result<Option<Self>> {
        let Some(address) = address else { return Ok(None) };
        let runtime = UnstartedRuntime::new("standfast-web")?;
        let listener = std::net::TcpListener::bind(address).and_then(|listener| {
            let handle = runtime.handle();
            let _context = handle.enter();
            listener.set_nonblocking(true)?;
            tokio::net::TcpListener::from_std(listener)
        });
        let listener = listener.map_err(|error| {
            let context = format!("`monitor.listen`: cannot listen on {address}");
            Error::new(ErrorKind::Config, error).within(context)
        })?;
        let routes = Router::new()
            .route("/", get(([(header::CONTENT_SECURITY_POLICY, POLICY)], Html(PAGE))))
            .route("/page.js", get(([(header::CONTENT_TYPE, "text/javascript")], SCRIPT)))
            .route("/page.json", get(page_data))
            .route("/metrics", get(metrics))
            .route("/healthz", get(health))
            .route(
                "/livez",
                get(async |State(board): State<Arc<Board>>| verdict(board.check_live())),
            )
            .route(
                "/readyz",
                get(async |State(board): State<Arc<Board>>| verdict(board.check_ready())),
            )
            .with_state(board.clone());
        let (stop, stopped) = oneshot::channel();
        let thread = Thread::spawn("standfast-web", move || {
            let runtime = runtime.unpack();
            runtime.spawn(axum::serve(listener, routes).into_future());
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Some(Self { stop, thread }))
    }

    pub(super) fn stop(self, deadline: Instant) {
        drop(self.stop);
        self.thread.join(deadline);
    }
}

async fn page_data(State(board): State<Arc<Board>>) -> impl IntoResponse {
    let snapshot = board.open_snapshot();
    let told: Vec<_> = snapshot.timeline.iter().map(|(_, event)| event.to_string()).collect();
    Json(serde_json::json!({ "snapshot": snapshot, "told": told }))
}

async fn metrics(State(board): State<Arc<Board>>) -> impl IntoResponse {
    let kind = [(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")];
    (kind, board.to_prometheus())
}

fn verdict(outcome: Result<(), String>) -> impl IntoResponse {
    let (status, text) = match outcome {
        Ok(()) => (StatusCode::OK, "ok".to_owned()),
        Err(reason) => (StatusCode::SERVICE_UNAVAILABLE, reason),
    };
    (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], text + "\n")
}

async fn health(State(board): State<Arc<Board>>) -> impl IntoResponse {
    let health = board.open_snapshot().health;
    let (status, verdict) = match health.problems.is_empty() {
        true => (StatusCode::OK, "ok"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "stalled"),
    };
    let notes = health.notes.iter().map(|note| format!("note: {note}"));
    let lines = [verdict.to_owned()].into_iter().chain(health.problems).chain(notes);
    let text: String = lines.map(|line| line + "\n").collect();
    (status, [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")], text)
}
