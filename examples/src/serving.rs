//! What `bank` and `shop` share: their flags, and running a job behind HTTP until a signal.

use std::path::{Path, PathBuf};
use std::time::Duration;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::serve::Listener as _;
use futures::FutureExt;
use standfast::{Config, ErrorKind, Handle, Job};

use crate::cli::{self, Outcome};
use crate::listener::Listener;

/// Where and how to serve.
#[derive(Debug, clap::Args)]
pub struct Server {
    /// Where to listen
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8080")]
    listen: String,
    /// A TOML file of settings, read again on SIGHUP. Without a store there, the program keeps one in the
    /// working folder
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The version that this program claims to be, for trying a rolling upgrade
    #[arg(long, value_name = "N", default_value_t = 0)]
    program_version: u32,
}

fn settings(file: Option<&Path>, store: &str) -> standfast::Result<Config> {
    let config = cli::settings(file)?;
    Ok(if config.has_store() { config } else { config.store(store) })
}

impl Server {
    /// Runs `job`, by default with the folder `store`, and serves `routes` until SIGINT or SIGTERM.
    pub async fn run(
        self,
        job: Job,
        store: &'static str,
        routes: impl FnOnce(Handle) -> Router,
    ) -> Outcome {
        let Self { listen, config, program_version } = self;
        let (stop, file) = (cli::stop_signal()?.shared(), config.clone());
        let reload = cli::reloading(move || settings(file.as_deref(), store))?;
        job.on_event(cli::narrate);
        let listener = Listener::bind(&listen).await.map_err(|it| format!("{listen}: {it}"))?;
        let running = tokio::select! {
            running = job.version(program_version).start(settings(config.as_deref(), store)?) => running?,
            () = stop.clone() => return Ok(()),
        };
        println!("listening on {}", listener.local_addr()?);

        let routes = routes(running.handle()).layer(DefaultBodyLimit::max(4096));
        tokio::spawn(reload(running.handle()));
        // `standfast drain` ends the job with no signal.
        let leaving = async {
            tokio::select! {
                () = stop.then(|()| running.withdraw()) => {}
                _ = running.wait() => {}
            }
        };
        let (close, closed) = futures::channel::oneshot::channel::<()>();
        let server = axum::serve(listener, routes).with_graceful_shutdown(closed.map(drop));
        let server = tokio::spawn(server.into_future());
        leaving.await;
        drop(close);
        // A client that follows an order would keep its connection for ever.
        let _ = tokio::time::timeout(Duration::from_secs(3), server).await;
        Ok(running.stop().await.map(drop)?)
    }
}

/// `name`, unless it is too long for a key.
pub fn checked(name: String) -> Result<String, (StatusCode, &'static str)> {
    if name.len() <= 256 {
        Ok(name)
    } else {
        Err((StatusCode::BAD_REQUEST, "a name may have at most 256 bytes"))
    }
}

/// The response for a request that the job has not answered.
pub fn explain(error: standfast::Error) -> (StatusCode, String) {
    let status = match error.kind() {
        ErrorKind::Request => StatusCode::BAD_REQUEST,
        ErrorKind::Conflict => StatusCode::UNPROCESSABLE_ENTITY,
        // The caller retries, on any node.
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    (status, error.to_string())
}
