//! A web service with a job inside it. Requests push events and read live totals.
//!
//! ```text
//! curl -X POST localhost:8080/totals/ada -H 'content-type: application/json' -d 40
//! curl localhost:8080/totals/ada
//! ```

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use clap::Parser;
use standfast::{Handle, Input, Job};
use standfast_examples::cli;

/// Serves POST /totals/NAME, which adds the number in its body, and GET /totals/NAME.
#[derive(Parser)]
struct Arguments {
    /// Where to listen
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// A TOML file of settings; STANDFAST_ variables override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Kill every task's primary in turn, this often (for example 200ms)
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    kill_every: Option<Duration>,
}

#[derive(Clone)]
struct App {
    events: Input<(String, i32)>,
    job: Handle,
}

type Response<T> = Result<T, (StatusCode, String)>;

fn unavailable(error: impl ToString) -> (StatusCode, String) {
    (StatusCode::SERVICE_UNAVAILABLE, error.to_string())
}

async fn add(
    State(app): State<App>,
    Path(name): Path<String>,
    Json(amount): Json<i32>,
) -> Response<StatusCode> {
    app.events.send((name, amount)).await.map_err(unavailable)?;
    Ok(StatusCode::ACCEPTED)
}

async fn total(State(app): State<App>, Path(name): Path<String>) -> Response<Json<i64>> {
    let total = app.job.query("totals", name).await.map_err(unavailable)?;
    Ok(Json(total.unwrap_or(0)))
}

async fn serve(arguments: Arguments) -> cli::Outcome {
    let stop = cli::stop_signal()?;
    let job = Job::new("web");
    let (events, stream) = job.input::<(String, i32)>("events");
    stream
        .keyed()
        .stateful_map("totals", |amount, mut total: standfast::State<i64>| {
            *total += i64::from(amount)
        })
        .discard();
    job.on_event(cli::narrate);
    let running = job.start(cli::settings(arguments.config.as_deref())?).await?;
    if let Some(period) = arguments.kill_every {
        tokio::spawn(cli::kill_in_turn(running.handle(), period));
    }

    let app = App { events: events.clone(), job: running.handle() };
    let routes = Router::new().route("/totals/{name}", get(total).post(add)).with_state(app);
    let listener = tokio::net::TcpListener::bind(arguments.listen).await?;
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, routes).with_graceful_shutdown(stop).await?;

    // Every request that was accepted is in the last checkpoint.
    events.durable().await?;
    running.stop().await?;
    Ok(())
}

fn main() -> ExitCode {
    cli::main(serve(Arguments::parse()))
}
