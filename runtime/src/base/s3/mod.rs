//! A client of one S3 bucket, for stores, sources and sinks.

mod transport;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig};
use tokio::runtime::{Builder, Runtime};

use self::transport::Transport;
use super::config::read_password;
use super::error::{Error, ErrorKind, Result, fail};
use super::failure::Failure;

#[derive(Debug)]
pub(crate) struct S3 {
    pub(crate) client: Arc<AmazonS3>,
    pub(crate) root: Path,
    pub(crate) url: String,
    /// Transfers run here, where they delay no heartbeat. It is taken only by `drop`.
    runtime: Option<Runtime>,
}

/// The settings in the `AWS_` variables. The secret key may be in a file.
pub(crate) fn from_env() -> Result<AmazonS3Builder> {
    let builder = AmazonS3Builder::from_env();
    Ok(match std::env::var_os("AWS_SECRET_ACCESS_KEY_FILE") {
        Some(path) => builder.with_secret_access_key(read_password(path.as_ref())?),
        None => builder,
    })
}

impl S3 {
    /// The folder at `s3://{location}`.
    pub(crate) fn open(builder: AmazonS3Builder, location: &str) -> Result<Self> {
        // A bucket's name has no colon, and a secret key may have a slash.
        if location.split('/').next().is_some_and(|it| it.contains(':')) && location.contains('@') {
            fail!(Config, "an s3:// URL cannot hold a login; set the `AWS_` variables");
        }
        let url = format!("s3://{}", location.trim_end_matches('/'));
        let bad = |error: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Config, error).within(format_args!("cannot use {url}"))
        };
        let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        if bucket.is_empty() || !bucket.chars().all(is_plain) {
            return Err(bad(&"it does not begin with a bucket's name"));
        }
        let root = Path::parse(prefix).map_err(|error| bad(&error))?;
        // The job does the patient retrying, and tells the application of it.
        let retry_timeout = Duration::from_secs(5);
        let retry = RetryConfig { max_retries: 2, retry_timeout, ..RetryConfig::default() };
        let builder = builder
            .with_bucket_name(bucket)
            .with_retry(retry)
            .with_http_connector(Transport(Duration::from_secs(30)));
        let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint);
        let builder = match endpoint.is_some_and(|url| url.starts_with("http://")) {
            true => builder.with_allow_http(true),
            false => builder,
        };
        let client = Arc::new(builder.build().map_err(|error| bad(&error))?);
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("standfast-s3").enable_all().build();
        let runtime = Some(runtime.map_err(|error| Error::new(ErrorKind::System, error))?);
        Ok(Self { client, root, url, runtime })
    }

    pub(crate) fn path(&self, name: &str) -> io::Result<Path> {
        let path = Path::parse(format!("{}/{name}", self.root));
        path.map_err(|error| io::Error::new(io::ErrorKind::InvalidFilename, error))
    }

    fn runtime(&self) -> io::Result<&Runtime> {
        Ok(self.runtime.as_ref().ok_or(io::ErrorKind::NotConnected)?)
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        transfer: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        self.runtime()?.spawn(transfer).await?.map_err(as_io)
    }

    /// As [`Self::run`], on a thread that may block.
    pub(crate) fn wait<T>(
        &self,
        transfer: impl Future<Output = object_store::Result<T>>,
    ) -> io::Result<T> {
        self.runtime()?.handle().block_on(transfer).map_err(as_io)
    }
}

/// Returns whether there was no such object.
pub(crate) async fn create_if_absent(
    client: &AmazonS3,
    path: &Path,
    bytes: Vec<u8>,
) -> object_store::Result<bool> {
    let (bytes, mut pause) = (PutPayload::from(bytes), Duration::from_millis(10));
    loop {
        let conflict = match client.put_opts(path, bytes.clone(), PutMode::Create.into()).await {
            Err(object_store::Error::AlreadyExists { source, .. }) => source,
            outcome => return outcome.map(|_| true),
        };
        // Writes that overlap get this answer too, as a 409, when there is no object yet.
        match client.head(path).await {
            Err(object_store::Error::NotFound { .. }) if pause < Duration::from_secs(1) => {}
            Err(object_store::Error::NotFound { .. }) => {
                return Err(object_store::Error::Generic { store: "S3", source: conflict });
            }
            found => return found.map(|_| false),
        }
        tokio::time::sleep(pause).await;
        pause *= 2;
    }
}

fn as_io(error: object_store::Error) -> io::Error {
    let is_absent = matches!(error, object_store::Error::NotFound { .. });
    let kind = if is_absent { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
    io::Error::new(kind, Failure::from(error).to_string())
}

impl Drop for S3 {
    fn drop(&mut self) {
        // The last holder may be inside another runtime, where waiting is not allowed.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
