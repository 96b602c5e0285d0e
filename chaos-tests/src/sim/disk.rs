//! A disk that is slow or full at times, and that in a crash tears or forgets what was not synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::internal::{Disk, StoreFuture};

use crate::conditions::{SharedConditions, pause};

#[derive(Default)]
struct Contents {
    bytes: Vec<u8>,
    synced: bool,
}

type File = Arc<Mutex<Contents>>;

#[derive(Default)]
struct Names {
    visible: BTreeMap<String, File>,
    durable: BTreeMap<String, File>,
    /// The names on which the two may differ.
    unsynced: BTreeSet<String>,
}

impl Names {
    fn set(&mut self, path: &str, file: Option<File>) {
        match file {
            Some(file) => self.visible.insert(path.to_owned(), file),
            None => self.visible.remove(path),
        };
        if self.visible.contains_key(path) || self.durable.contains_key(path) {
            self.unsynced.insert(path.to_owned());
        } else {
            self.unsynced.remove(path);
        }
    }

    fn persist(&mut self, path: &str) {
        match self.visible.get(path) {
            Some(file) => self.durable.insert(path.to_owned(), file.clone()),
            None => self.durable.remove(path),
        };
    }

    fn get(&self, path: &str) -> io::Result<File> {
        self.visible.get(path).cloned().ok_or(ErrorKind::NotFound.into())
    }
}

#[derive(Clone)]
pub(super) struct SimDisk {
    names: Arc<Mutex<Names>>,
    conditions: SharedConditions,
}

impl SimDisk {
    pub(super) fn new(conditions: SharedConditions) -> Self {
        Self { names: Arc::default(), conditions }
    }

    pub(super) fn crash(&self) {
        let (mut names, mut now) = (self.names.lock(), self.conditions.now());
        for path in std::mem::take(&mut names.unsynced) {
            if now.random.bool() {
                names.persist(&path);
            }
        }
        for file in names.durable.values() {
            let mut file = file.lock();
            if !std::mem::replace(&mut file.synced, true) {
                let torn = now.random.usize(..=file.bytes.len());
                file.bytes.truncate(torn);
            }
        }
        names.visible = names.durable.clone();
    }

    pub(super) fn is_durable(&self, path: &str) -> bool {
        self.names.lock().durable.get(path).is_some_and(|file| file.lock().synced)
    }

    fn operate<'a, T: 'a>(
        &'a self,
        operation: impl FnOnce(&mut Names) -> io::Result<T> + Send + 'a,
    ) -> StoreFuture<'a, T> {
        Box::pin(async move {
            let slow = self.conditions.now().slow_disk > 0;
            if slow {
                self.conditions.linger(8).await
            } else {
                pause().await
            }
            operation(&mut self.names.lock())
        })
    }

    fn unless_full(&self) -> io::Result<()> {
        let mut now = self.conditions.now();
        if now.full_disk > 0 && now.random.bool() {
            Err(ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }
}

fn is_in(folder: &str, path: &str) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
}

impl Disk for SimDisk {
    fn read<'a>(&'a self, path: &'a str) -> StoreFuture<'a, Vec<u8>> {
        self.operate(|names| Ok(names.get(path)?.lock().bytes.clone()))
    }

    fn write<'a>(&'a self, path: &'a str, mut bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            self.operate(move |names| {
                let room = self.unless_full().inspect_err(|_| bytes.truncate(bytes.len() / 2));
                names.set(path, Some(Arc::new(Mutex::new(Contents { bytes, synced: false }))));
                room
            })
            .await?;
            self.sync(path).await
        })
    }

    fn sync<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()> {
        self.operate(|names| {
            self.unless_full()?;
            if let Ok(file) = names.get(path) {
                file.lock().synced = true;
                return Ok(());
            }
            let inside: Vec<_> = names.unsynced.extract_if(.., |name| is_in(path, name)).collect();
            for name in &inside {
                names.persist(name);
            }
            Ok(())
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        self.operate(|names| {
            names.set(to, Some(names.get(from)?));
            names.set(from, None);
            Ok(())
        })
    }

    fn link<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        self.operate(|names| {
            if names.visible.contains_key(to) {
                return Err(ErrorKind::AlreadyExists.into());
            }
            names.get(from).map(|file| names.set(to, Some(file)))
        })
    }

    fn remove<'a>(&'a self, path: &'a str) -> StoreFuture<'a, ()> {
        self.operate(|names| names.get(path).map(|_| names.set(path, None)))
    }

    fn names<'a>(&'a self, folder: &'a str) -> StoreFuture<'a, Vec<String>> {
        self.operate(|names| {
            let inside = names.visible.keys().filter(|name| is_in(folder, name));
            Ok(inside.map(|name| name[folder.len() + 1..].to_owned()).collect())
        })
    }

    fn locate(&self, path: &str) -> String {
        path.to_owned()
    }
}
