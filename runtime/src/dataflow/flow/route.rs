//! Which of an edge's channels a record takes.

use std::hash::BuildHasher;

use super::Flow;
use crate::base::codec;
use crate::base::data::{Data, Key, Part, key_group};
use crate::base::error::{Error, ErrorKind};

const REMEMBERED_KEYS: usize = 4096;
const LONGEST_REMEMBERED_BYTES: usize = 256;

/// A record that may belong to a key.
pub(crate) trait Routed: Data {
    type Key: Key;

    fn key(&self) -> Option<&Self::Key>;
}

impl<K: Key, T: Data> Routed for (K, T) {
    type Key = K;

    #[inline]
    fn key(&self) -> Option<&K> {
        Some(&self.0)
    }
}

pub(crate) trait Route<T>: Default + Send + 'static {
    /// Picks among two or more channels. `None` is all of them.
    fn pick(
        &mut self,
        record: &T,
        channels: usize,
        turn: &mut usize,
        flow: &mut Flow,
    ) -> Option<usize>;

    /// The key group that decides where `record` goes, if one does.
    fn group(_record: &T) -> Option<usize> {
        None
    }

    /// What `record` holds beyond its own size.
    #[inline(always)]
    fn heap_bytes(record: &T) -> usize
    where
        T: Data,
    {
        codec::heap_bytes(record)
    }
}

#[derive(Default)]
pub(crate) struct InTurn;

impl<T> Route<T> for InTurn {
    #[inline]
    fn pick(&mut self, _: &T, channels: usize, turn: &mut usize, _: &mut Flow) -> Option<usize> {
        let next = if *turn + 1 >= channels { 0 } else { *turn + 1 };
        Some(std::mem::replace(turn, next))
    }
}

/// Keys are placed by how they are written, and a type such as a decimal writes equal keys in
/// several ways. To notice that, this remembers the groups of some keys.
pub(crate) struct ByKey<K> {
    is_plain: bool,
    remembered: Vec<Option<(K, usize)>>,
}

impl<K: 'static> Default for ByKey<K> {
    fn default() -> Self {
        Self { is_plain: codec::is_plain::<K>(), remembered: Vec::new() }
    }
}

impl<K: Key> ByKey<K> {
    #[inline(never)]
    fn compare(&mut self, key: &K, group: usize, flow: &mut Flow) {
        self.remembered.resize(REMEMBERED_KEYS, None);
        let hash = foldhash::quality::FixedState::default().hash_one(key);
        match &mut self.remembered[hash as usize % REMEMBERED_KEYS] {
            Some((known, its_group)) if known == key && *its_group != group => {
                let (known, key) = (codec::preview(known), codec::preview(key));
                let message = format!(
                    "the keys {known} and {key} are equal, but are serialised differently, so they \
                     would go to different tasks; give them one form in `key_by`"
                );
                (flow.fault, flow.pause) =
                    (Some(Box::new(Error::new(ErrorKind::Operator, message))), true);
            }
            // A clone may allocate, so only one key in 16 displaces another.
            Some((known, _)) if known == key || hash >> 60 != 0 => {}
            _ if codec::heap_bytes(key) > LONGEST_REMEMBERED_BYTES => {}
            place => *place = Some((key.clone(), group)),
        }
    }
}

impl<T: Routed> Route<T> for ByKey<T::Key> {
    #[inline]
    fn pick(
        &mut self,
        record: &T,
        channels: usize,
        _: &mut usize,
        flow: &mut Flow,
    ) -> Option<usize> {
        let key = record.key()?;
        let group = key_group(key);
        if !self.is_plain {
            self.compare(key, group, flow);
        }
        Some(Part::owner_of(group, channels))
    }

    fn group(record: &T) -> Option<usize> {
        record.key().map(key_group)
    }
}
