//! A store in an S3 bucket. All fencing rests on create-if-absent, and nothing on replacing.

use std::io;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use tokio::sync::OnceCell;

use crate::base::error::Result;
use crate::base::s3::{S3, create_if_absent};
use crate::engine::store::{Store, StoreFuture, folder_of, matching};

pub(super) struct Bucket {
    s3: S3,
    /// Set once the server has shown that it honours create-if-absent.
    fences: OnceCell<()>,
}

impl Bucket {
    /// The store at `s3://{location}`. Endpoint, region and keys come from the `AWS_` variables.
    pub(super) fn open(location: &str) -> Result<Self> {
        Self::open_with(crate::base::s3::from_env()?, location)
    }

    fn open_with(builder: AmazonS3Builder, location: &str) -> Result<Self> {
        let s3 = S3::open(builder, location).map_err(|error| error.within("the store"))?;
        Ok(Self { s3, fences: OnceCell::new() })
    }

    async fn call<T: Send + 'static, F>(
        &self,
        name: &str,
        call: impl FnOnce(Arc<AmazonS3>, Path) -> F,
    ) -> io::Result<T>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.s3.run(call(self.s3.client.clone(), self.s3.path(name)?)).await
    }

    async fn create_if_absent(&self, name: &str, bytes: Vec<u8>) -> io::Result<bool> {
        let create =
            async |client: Arc<AmazonS3>, path| create_if_absent(&client, &path, bytes).await;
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
    /// Each write is paid for, however little it holds.
    fn journal_pace(&self) -> std::time::Duration {
        std::time::Duration::from_millis(100)
    }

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
            let paths: Vec<_> =
                names.iter().map(|it| self.s3.path(it)).collect::<io::Result<_>>()?;
            // A request takes a thousand keys, and one that is absent counts as deleted.
            let deleted = self.s3.client.delete_stream(stream::iter(paths).map(Ok).boxed());
            self.s3.run(deleted.try_for_each(async |_| Ok(()))).await
        })
    }

    fn locate(&self, name: &str) -> String {
        format!("{}/{name}", self.s3.url)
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
