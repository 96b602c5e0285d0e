//! A store in an S3 bucket. All fencing rests on create-if-absent, and nothing on replacing.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::OnceCell;

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::failure::Failure;
use crate::engine::store::{Store, StoreFuture, folder_of, matching};

pub(super) struct Bucket {
    client: Arc<AmazonS3>,
    root: Path,
    url: String,
    /// Set once the server has shown that it honours create-if-absent.
    fences: OnceCell<()>,
    /// Transfers run here, where they delay no heartbeat. It is taken only by `drop`.
    runtime: Option<Runtime>,
}

impl Bucket {
    /// The store at `s3://{location}`. Endpoint, region and keys come from the `AWS_` variables.
    pub(super) fn open(location: &str) -> Result<Self> {
        Self::open_with(AmazonS3Builder::from_env(), location)
    }

    fn open_with(builder: AmazonS3Builder, location: &str) -> Result<Self> {
        let url = format!("s3://{}", location.trim_end_matches('/'));
        let bad = |error: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Config, error).within(format_args!("cannot use {url} as a store"))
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
        let builder = builder.with_bucket_name(bucket).with_retry(retry);
        let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint);
        let builder = match endpoint.is_some_and(|url| url.starts_with("http://")) {
            true => builder.with_allow_http(true),
            false => builder,
        };
        let client = Arc::new(builder.build().map_err(|error| bad(&error))?);
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("standfast-s3").enable_all().build();
        let runtime = Some(runtime.map_err(|error| Error::new(ErrorKind::System, error))?);
        Ok(Self { client, root, url, fences: OnceCell::new(), runtime })
    }

    fn path(&self, name: &str) -> io::Result<Path> {
        Path::parse(format!("{}/{name}", self.root)).map_err(io::Error::other)
    }

    async fn run<T: Send + 'static>(
        &self,
        transfer: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> io::Result<T> {
        let runtime = self.runtime.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        let outcome = runtime.spawn(transfer).await?;
        outcome.map_err(|error| io::Error::other(Failure::from(error).to_string()))
    }

    async fn call<T: Send + 'static, F>(
        &self,
        name: &str,
        call: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.run(call(self.client.clone(), self.path(name)?)).await
    }

    async fn create_if_absent(&self, name: &str, bytes: Vec<u8>) -> io::Result<bool> {
        let create = async |client: Arc<AmazonS3>, path| match client
            .put_opts(&path, bytes.into(), PutMode::Create.into())
            .await
        {
            // Writes that overlap can give this answer too, when there is no object yet.
            Err(object_store::Error::AlreadyExists { .. }) => {
                client.head(&path).await.map(|_| false)
            }
            outcome => outcome.map(|_| true),
        };
        self.call(name, create).await
    }

    async fn check_fencing(&self) -> io::Result<()> {
        for _ in 0..2 {
            if !self.create_if_absent("lock", Vec::new()).await? {
                return Ok(());
            }
        }
        Err(io::Error::other("the server ignores `If-None-Match`, so it cannot fence old writers"))
    }
}

impl Store for Bucket {
    fn get<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Option<Vec<u8>>> {
        Box::pin(self.call(name, async |client, path| match client.get(&path).await {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => Ok(Some(found?.bytes().await?.into())),
        }))
    }

    fn put<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(
            self.call(name, async |client, path| client.put(&path, bytes.into()).await.map(drop)),
        )
    }

    fn create<'a>(&'a self, name: &'a str, bytes: Vec<u8>) -> StoreFuture<'a, bool> {
        Box::pin(async move {
            self.fences.get_or_try_init(|| self.check_fencing()).await?;
            self.create_if_absent(name, bytes).await
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> StoreFuture<'a, Vec<String>> {
        Box::pin(async move {
            let folder = folder_of(prefix);
            let list =
                async |client: Arc<AmazonS3>, path| client.list_with_delimiter(Some(&path)).await;
            let objects = self.call(folder, list).await?.objects;
            let names = objects.iter().filter_map(|object| object.location.filename());
            Ok(matching(prefix, names))
        })
    }

    fn delete<'a>(&'a self, names: &'a [String]) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            let paths: Vec<_> = names.iter().map(|it| self.path(it)).collect::<io::Result<_>>()?;
            // A request takes a thousand keys, and one that is absent counts as deleted.
            let deleted = self.client.delete_stream(stream::iter(paths).map(Ok).boxed());
            self.run(deleted.try_for_each(async |_| Ok(()))).await
        })
    }

    fn locate(&self, name: &str) -> String {
        format!("{}/{name}", self.url)
    }
}

impl Drop for Bucket {
    fn drop(&mut self) {
        // The last holder may be inside another runtime, where waiting is not allowed.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    /// Answers a request to delete, and returns its keys.
    fn answer(mut stream: TcpStream) -> Vec<String> {
        let (mut reader, mut request) = (BufReader::new(&stream), Vec::new());
        while !request.ends_with(b"</Delete>") {
            assert!(reader.read_until(b'>', &mut request).unwrap() > 0);
        }
        let request = String::from_utf8(request).unwrap();
        let keys = request.split("<Key>").skip(1).map(|it| it.split_once('<').unwrap().0);
        let keys: Vec<_> = keys.map(String::from).collect();
        let each: String =
            keys.iter().map(|it| format!("<Deleted><Key>{it}</Key></Deleted>")).collect();
        write!(
            stream,
            "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n<DeleteResult>{each}</DeleteResult>"
        )
        .unwrap();
        keys
    }

    #[tokio::test]
    async fn a_request_deletes_a_thousand_objects() {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let builder = AmazonS3Builder::new()
            .with_endpoint(format!("http://{}", server.local_addr().unwrap()))
            .with_access_key_id("dummy")
            .with_secret_access_key("dummy-key");
        let serving = std::thread::spawn(move || {
            server.incoming().take(3).flat_map(|stream| answer(stream.unwrap())).collect::<Vec<_>>()
        });

        let names: Vec<_> = (0..2500).map(|number| format!("journal/1-0-{number:012}")).collect();
        Bucket::open_with(builder, "bucket/job").unwrap().delete(&names).await.unwrap();
        let mut deleted = serving.join().unwrap();
        deleted.sort();
        assert!(deleted.into_iter().eq(names.iter().map(|name| format!("job/{name}"))));
    }
}
