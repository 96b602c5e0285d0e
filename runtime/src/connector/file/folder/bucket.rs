//! A folder in an S3 bucket. An object is uploaded whole, and renamed by a copy within the server.

use std::io::{self, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use super::{Bytes, Folder, Stamp, Tail, is_hidden};
use crate::base::failure::Failure;
use crate::base::s3::{S3, create_if_absent};

/// What one request reads.
const BLOCK_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub(super) struct Bucket(Arc<S3>);

impl Bucket {
    pub(super) fn open(location: &str) -> Result<Self, Failure> {
        let bucket = crate::base::s3::from_env().and_then(|settings| S3::open(settings, location));
        Ok(Self(Arc::new(bucket.map_err(Failure::fatal)?)))
    }

    fn object(&self, file: &Path) -> io::Result<(Object, Stamp)> {
        let meta = self.0.wait(self.0.client.head(&self.key(file)?))?;
        let stamp = (meta.size, meta.last_modified.into());
        Ok((Object { s3: self.0.clone(), meta, offset: 0 }, stamp))
    }

    fn key(&self, file: &Path) -> io::Result<object_store::path::Path> {
        self.0.path(&file.to_string_lossy())
    }
}

impl Folder for Bucket {
    fn locate(&self, file: &Path) -> PathBuf {
        Path::new(&self.0.url).join(file)
    }

    fn list(&self, levels: usize) -> io::Result<Vec<(PathBuf, Stamp)>> {
        let (mut files, mut folders) = (Vec::new(), vec![(PathBuf::new(), 1)]);
        while let Some((folder, level)) = folders.pop() {
            let key = self.key(&folder)?;
            let found = self.0.wait(self.0.client.list_with_delimiter(Some(&key)))?;
            // Consoles make an empty object that stands for the folder itself.
            let objects = found.objects.iter().filter(|it| it.location != key);
            files.extend(objects.filter_map(|it| {
                Some((folder.join(it.location.filename()?), (it.size, it.last_modified.into())))
            }));
            let names = found.common_prefixes.iter().filter_map(|it| it.filename());
            let names = names.filter(|name| level < levels && !is_hidden(name.as_ref()));
            folders.extend(names.map(|name| (folder.join(name), level + 1)));
        }
        Ok(files)
    }

    fn has_file(&self, file: &Path) -> io::Result<bool> {
        let key = self.key(file)?;
        // That would ask about the bucket.
        if key.as_ref().is_empty() {
            return Ok(false);
        }
        match self.0.wait(self.0.client.head(&key)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    fn open(&self, file: &Path) -> io::Result<(Box<dyn Bytes>, Stamp)> {
        let (object, stamp) = self.object(file)?;
        Ok((Box::new(BufReader::with_capacity(BLOCK_BYTES, object)), stamp))
    }

    #[cfg(feature = "parquet")]
    fn open_unbuffered(&self, file: &Path) -> io::Result<(Box<dyn Bytes>, Stamp)> {
        self.object(file).map(|(object, stamp)| (Box::new(object) as _, stamp))
    }

    fn create_once(&self, file: &Path, bytes: &[u8]) -> io::Result<()> {
        self.0.wait(create_if_absent(&self.0.client, &self.key(file)?, bytes.to_vec())).map(drop)
    }

    fn append(
        &self,
        file: &Path,
        _: &mut Tail,
        bytes: &mut Vec<u8>,
        is_last: bool,
    ) -> io::Result<()> {
        if is_last {
            self.0.wait(self.0.client.put(&self.key(file)?, std::mem::take(bytes).into()))?;
        }
        Ok(())
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        let (client, from, to) = (&self.0.client, self.key(from)?, self.key(to)?);
        let bytes = self.0.wait(client.head(&from))?.size;
        self.0.wait(client.copy(&from, &to))?;
        // A copy that fails after it has begun is answered with 200 too.
        match self.0.wait(client.head(&to)) {
            Ok(copy) if copy.size == bytes => self.0.wait(client.delete(&from)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Err(io::Error::other(
                "the server said that it had copied it, but the copy is not there",
            )),
        }
    }

    fn remove(&self, file: &Path) -> io::Result<()> {
        self.0.wait(self.0.client.delete(&self.key(file)?))
    }

    fn sync(&self, _: &Path) -> io::Result<()> {
        Ok(())
    }
}

/// One version of an object. Reading fails if it has been replaced.
struct Object {
    s3: Arc<S3>,
    meta: ObjectMeta,
    offset: u64,
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let range = self.offset..self.meta.size.min(self.offset + buffer.len() as u64);
        if range.is_empty() {
            return Ok(0);
        }
        let (range, if_match) = (Some(range.into()), self.meta.e_tag.clone());
        let getting = self
            .s3
            .client
            .get_opts(&self.meta.location, GetOptions { range, if_match, ..GetOptions::default() });
        let bytes = self.s3.wait(async { getting.await?.bytes().await })?;
        (&*bytes).read(buffer).inspect(|&read| self.offset += read as u64)
    }
}

impl Seek for Object {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let offset = match to {
            SeekFrom::Start(offset) => Some(offset),
            SeekFrom::Current(step) => self.offset.checked_add_signed(step),
            SeekFrom::End(step) => self.meta.size.checked_add_signed(step),
        };
        self.offset = offset.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.offset)
    }
}
