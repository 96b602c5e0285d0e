//! A node's own disk. It tears and forgets what was not synced, and fails when it is told to.

use std::collections::BTreeMap;
use std::future::ready;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use standfast::internal::{LogDisk, StoreFuture};

use crate::conditions::{SharedConditions, pause};

/// A torn write keeps or loses so many bytes at a time.
const SECTOR_BYTES: usize = 64;

pub(super) type Files = BTreeMap<String, Vec<u8>>;

/// A file, a place in it, and the bytes that were there before a write.
type Overwritten = (String, usize, Vec<u8>);

#[derive(Default)]
pub(super) struct Platter {
    pub(super) files: Files,
    unsynced: Vec<Overwritten>,
    /// Writes whose sync failed. They can be read for as long as the process lives, and no later sync saves them.
    dropped: Vec<Overwritten>,
    /// The last two writes that were synced.
    pub(super) last_writes: [Option<(String, Range<usize>)>; 2],
    /// Counts the processes that have used it. Only the last can.
    life: u64,
    pub(super) fails_syncs: bool,
    pub(super) is_full: bool,
}

impl Platter {
    fn take_back(&mut self, writes: Vec<Overwritten>, mut is_lost: impl FnMut() -> bool) {
        for (name, offset, old) in writes.into_iter().rev() {
            let Some(file) = self.files.get_mut(&name) else { continue };
            for (now, before) in
                file[offset..].chunks_mut(SECTOR_BYTES).zip(old.chunks(SECTOR_BYTES))
            {
                if is_lost() {
                    now[..before.len()].copy_from_slice(before);
                }
            }
        }
    }

    /// Its process is gone.
    pub(super) fn end_life(&mut self) {
        (self.life, self.fails_syncs, self.is_full) = (self.life + 1, false, false);
        let dropped = std::mem::take(&mut self.dropped);
        self.take_back(dropped, || true);
    }

    pub(super) fn lose_power(&mut self, random: &mut Rng) {
        let (unsynced, share) = (std::mem::take(&mut self.unsynced), random.u8(..=4));
        self.take_back(unsynced, || random.u8(..4) < share);
    }

    /// Gives it other contents, all of them durable.
    pub(super) fn replace(&mut self, files: Files) -> Files {
        (self.unsynced, self.dropped, self.last_writes) = Default::default();
        std::mem::replace(&mut self.files, files)
    }
}

/// One process's hold on a disk.
pub(super) struct SimLogDisk {
    platter: Arc<Mutex<Platter>>,
    life: u64,
    conditions: SharedConditions,
}

impl SimLogDisk {
    pub(super) fn new(platter: Arc<Mutex<Platter>>, conditions: SharedConditions) -> Self {
        let life = platter.lock().life;
        Self { platter, life, conditions }
    }

    fn platter(&self) -> io::Result<MappedMutexGuard<'_, Platter>> {
        let held =
            MutexGuard::try_map(self.platter.lock(), |it| (it.life == self.life).then_some(it));
        held.map_err(|_| io::Error::other("its process is dead"))
    }

    async fn take_time(&self) {
        let is_slow = self.conditions.now().slow_disk > 0;
        if is_slow { self.conditions.linger(3).await } else { pause().await }
    }
}

impl LogDisk for SimLogDisk {
    fn names(&self) -> StoreFuture<'_, Vec<String>> {
        Box::pin(ready(self.platter().map(|it| it.files.keys().cloned().collect())))
    }

    fn read<'a>(&'a self, name: &'a str) -> StoreFuture<'a, Vec<u8>> {
        Box::pin(ready(
            self.platter()
                .and_then(|it| it.files.get(name).cloned().ok_or(ErrorKind::NotFound.into())),
        ))
    }

    fn create<'a>(&'a self, name: &'a str, bytes: usize) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            self.take_time().await;
            let mut platter = self.platter()?;
            if platter.is_full {
                return Err(ErrorKind::StorageFull.into());
            }
            platter.files.insert(name.to_owned(), vec![0; bytes]);
            Ok(())
        })
    }

    fn write<'a>(&'a self, name: &'a str, offset: usize, bytes: Vec<u8>) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            let place = offset..offset + bytes.len();
            // A start writes again what it has read, and the simulator cannot wait for that.
            let is_new =
                self.platter()?.files.get(name).is_none_or(|file| file[place.clone()] != bytes);
            if is_new {
                {
                    let mut platter = self.platter()?;
                    let file = platter.files.get_mut(name).ok_or(ErrorKind::NotFound)?;
                    let old = file.splice(place.clone(), bytes).collect();
                    platter.unsynced.push((name.to_owned(), offset, old));
                }
                self.take_time().await;
            }
            let platter = &mut *self.platter()?;
            let written: Vec<_> =
                platter.unsynced.extract_if(.., |(file, ..)| file == name).collect();
            if std::mem::take(&mut platter.fails_syncs) {
                platter.dropped.extend(written);
                return Err(io::Error::other("the sync failed"));
            }
            if is_new {
                platter.last_writes =
                    [platter.last_writes[1].take(), Some((name.to_owned(), place))];
            }
            Ok(())
        })
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            self.take_time().await;
            let mut platter = self.platter()?;
            let file = platter.files.remove(from).ok_or(ErrorKind::NotFound)?;
            platter.files.insert(to.to_owned(), file);
            Ok(())
        })
    }

    fn remove<'a>(&'a self, name: &'a str) -> StoreFuture<'a, ()> {
        Box::pin(ready(self.platter().map(|mut it| drop(it.files.remove(name)))))
    }

    fn segment_bytes(&self) -> usize {
        8 << 10
    }

    fn locate(&self, name: &str) -> String {
        format!("journal/{name}")
    }
}
