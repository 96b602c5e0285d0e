//! NATS JetStream as a source and a sink. A message's payload is its record, as JSON.

mod sink;
mod source;

use std::fmt;
use std::path::PathBuf;

use async_nats::jetstream::stream::Stream;
use async_nats::jetstream::{self, Context};
use async_nats::{ConnectErrorKind, ConnectOptions};

pub use self::sink::JetStreamSink;
pub use self::source::JetStreamSource;
use crate::base::config::Tls;
use crate::base::failure::Failure;

/// How to reach a NATS server.
///
/// ```
/// use standfast::{Job, Nats};
///
/// let nats = Nats::new("nats://localhost:4222").login("app", "secret");
/// let job = Job::new("double");
/// job.source("in", nats.source::<i64>("NUMBERS"))
///     .map(|number| 2 * number)
///     .sink("out", nats.sink("DOUBLES", "doubles"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Nats {
    urls: String,
    login: Option<(String, String)>,
    token: Option<String>,
    credentials: Option<PathBuf>,
    tls: Option<Tls>,
}

impl Nats {
    /// The server at this URL, or any of several with commas between them.
    pub fn new(urls: &str) -> Self {
        Self { urls: urls.to_owned(), login: None, token: None, credentials: None, tls: None }
    }

    /// Logs in as a user.
    pub fn login(self, user: &str, password: &str) -> Self {
        Self { login: Some((user.to_owned(), password.to_owned())), ..self }
    }

    /// Logs in with a token.
    pub fn token(self, token: &str) -> Self {
        Self { token: Some(token.to_owned()), ..self }
    }

    /// Logs in with a `.creds` file.
    pub fn credentials(self, file: impl Into<PathBuf>) -> Self {
        Self { credentials: Some(file.into()), ..self }
    }

    /// Requires TLS. With `Tls::default()` the system's authorities are trusted.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// A source of every message of `stream`.
    pub fn source<T>(&self, stream: &str) -> JetStreamSource<T> {
        JetStreamSource::new(self.clone(), stream)
    }

    /// A sink that publishes to `subject`, which `stream` must take. If the sink has several
    /// tasks, the subject must hold `{task}`, which stands for the task's number.
    pub fn sink(&self, stream: &str, subject: &str) -> JetStreamSink {
        JetStreamSink::new(self.clone(), stream, subject)
    }

    async fn options(&self) -> Result<ConnectOptions, Failure> {
        // The job does the reconnecting, since it has to find its place again.
        let mut options = ConnectOptions::new().max_reconnects(1);
        if let Some((user, password)) = self.login.clone() {
            options = options.user_and_password(user, password);
        }
        if let Some(token) = self.token.clone() {
            options = options.token(token);
        }
        if let Some(file) = &self.credentials {
            let unusable = |error| Failure::fatal(error).context(file.display());
            options = options.credentials_file(file).await.map_err(unusable)?;
        }
        let Some(Tls { ca, certificate, key }) = self.tls.clone() else { return Ok(options) };
        options =
            ca.into_iter().fold(options.require_tls(true), ConnectOptions::add_root_certificates);
        Ok(certificate
            .zip(key)
            .into_iter()
            .fold(options, |it, (chain, key)| it.add_client_certificate(chain, key)))
    }

    async fn open(&self, stream: &str) -> Result<(Context, Stream), Failure> {
        let urls: Vec<_> = self.urls.split(',').map(str::trim).collect();
        let client = self.options().await?.connect(urls).await.map_err(|error| {
            use ConnectErrorKind::{Authentication, AuthorizationViolation, ServerParse};
            match error.kind() {
                ServerParse | Authentication | AuthorizationViolation => Failure::fatal(error),
                _ => error.into(),
            }
        })?;
        let context = jetstream::new(client);
        let stream = context.get_stream(stream).await?;
        Ok((context, stream))
    }
}

impl fmt::Debug for Nats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nats").finish_non_exhaustive()
    }
}
