//! A primary's log, and the commit rule.
//!
//! An entry is committed once every follower that the primary waits for holds it, under the
//! primary's own epoch, and the journal too if there is one. Nothing that depends on an entry may leave the task before then.

use std::collections::{BTreeMap, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{EntryIndex, Probe, ReplicaId, Weigh, invariant};

/// Consecutive entries: those above a floor.
#[derive(Debug)]
pub struct Entries<E> {
    floor: EntryIndex,
    entries: VecDeque<E>,
    bytes: usize,
}

impl<E: Weigh + Clone> Entries<E> {
    /// No entries; the next will come after `floor`.
    pub fn above(floor: EntryIndex) -> Self {
        Self { floor, entries: VecDeque::new(), bytes: 0 }
    }

    /// The index of the newest entry, or the floor.
    pub fn last(&self) -> EntryIndex {
        EntryIndex(self.floor.0 + self.entries.len() as u64)
    }

    /// Adds the next entry.
    pub fn push(&mut self, entry: E) {
        self.bytes += entry.bytes();
        self.entries.push_back(entry);
    }

    /// The entry at `index`, if it is held.
    pub fn get(&self, index: EntryIndex) -> Option<&E> {
        self.entries.get(index.0.checked_sub(self.floor.0 + 1)? as usize)
    }

    fn after(&self, index: EntryIndex) -> impl Iterator<Item = &E> {
        self.entries.iter().skip(index.0.saturating_sub(self.floor.0) as usize)
    }

    pub(crate) fn trim(&mut self, floor: EntryIndex) {
        while self.floor < floor
            && let Some(entry) = self.entries.pop_front()
        {
            self.bytes -= entry.bytes();
            self.floor = self.floor.next();
        }
    }

    pub(crate) fn truncate(&mut self, last: EntryIndex) {
        while self.last() > last
            && let Some(entry) = self.entries.pop_back()
        {
            self.bytes -= entry.bytes();
        }
    }
}

/// Entries for a follower.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Append<E> {
    /// Whether this is the whole tail, so that it can replace one from an earlier epoch.
    pub whole: bool,
    /// The index before the first entry.
    pub after: EntryIndex,
    /// The entries, which run to the end of the log.
    pub entries: Vec<E>,
    /// The primary's commit point.
    pub commit: EntryIndex,
    /// No successor will need this entry or any earlier one.
    pub floor: EntryIndex,
}

#[derive(Debug)]
struct Peer {
    /// It has all up to here by other means.
    base: EntryIndex,
    held: Option<EntryIndex>,
    /// The last entry and the commit point that it was sent, since the link was made.
    sent: Option<(EntryIndex, EntryIndex)>,
}

/// A primary's entries, and who holds them.
#[derive(Debug)]
pub struct Log<E> {
    entries: Entries<E>,
    commit: EntryIndex,
    inherited: EntryIndex,
    fenced: bool,
    peers: BTreeMap<ReplicaId, Peer>,
    has_journal: bool,
    /// What the journal holds, once this primary has taken it over.
    journaled: Option<EntryIndex>,
}

impl<E: Weigh + Clone> Log<E> {
    /// The log of a new primary. What lies above `commit` stays uncommitted until all of
    /// `in_sync` hold it under the new epoch.
    pub fn new(
        entries: Entries<E>,
        commit: EntryIndex,
        in_sync: impl IntoIterator<Item = ReplicaId>,
        has_journal: bool,
    ) -> Self {
        let inherited = entries.last();
        if inherited > commit {
            Probe::EntriesInherited.hit();
        }
        let (fenced, peers, journaled) = Default::default();
        let mut log = Self { entries, commit, inherited, fenced, peers, has_journal, journaled };
        for follower in in_sync {
            log.wait_for(follower, commit);
        }
        log.advance();
        log
    }

    /// The entries still held.
    pub fn entries(&self) -> &Entries<E> {
        &self.entries
    }

    /// The last committed entry.
    pub fn commit(&self) -> EntryIndex {
        self.commit
    }

    /// The entry before the oldest one held.
    pub fn floor(&self) -> EntryIndex {
        self.entries.floor
    }

    /// Whether every follower has taken this epoch, and with it the inherited entries.
    pub fn is_fenced(&self) -> bool {
        self.fenced
    }

    /// The bytes of the entries held.
    pub fn bytes(&self) -> usize {
        self.entries.bytes
    }

    /// Adds an entry, and returns its index.
    pub fn append(&mut self, entry: E) -> EntryIndex {
        self.entries.push(entry);
        self.advance();
        self.entries.last()
    }

    /// Forgets committed entries up to `floor`.
    pub fn trim(&mut self, floor: EntryIndex) {
        self.entries.trim(floor.min(self.commit));
    }

    /// Starts waiting for a follower that needs the entries above `base`.
    pub fn wait_for(&mut self, follower: ReplicaId, base: EntryIndex) {
        self.peers.entry(follower).or_insert(Peer { base, held: None, sent: None });
    }

    /// Whether `follower` is waited for.
    pub fn waits_for(&self, follower: ReplicaId) -> bool {
        self.peers.contains_key(&follower)
    }

    /// Stops waiting for followers that the job record no longer names.
    pub fn retain(&mut self, mut named: impl FnMut(ReplicaId) -> bool) {
        self.peers.retain(|&follower, _| named(follower));
        self.advance();
    }

    /// A follower holds all up to `index`, under this epoch.
    pub fn hold(&mut self, follower: ReplicaId, index: EntryIndex) {
        if let Some(peer) = self.peers.get_mut(&follower) {
            peer.held = peer.held.max(Some(index));
            self.advance();
        }
    }

    /// The journal holds all up to `index`, and takes nothing more from an earlier epoch.
    pub fn hold_in_journal(&mut self, index: EntryIndex) {
        self.journaled = Some(index);
        self.advance();
    }

    /// Starts to wait for a journal that begins after the last entry, or stops waiting for one.
    pub fn set_journal(&mut self, has_journal: bool) {
        (self.has_journal, self.journaled) = (has_journal, Some(self.entries.last()));
        self.advance();
    }

    /// Whether any replica is waited for.
    pub fn has_followers(&self) -> bool {
        !self.peers.is_empty()
    }

    /// The last entry that every replica holds which is waited for. A journal is given no later
    /// one, so a standby that is promoted never finds an entry there that it lacks.
    pub fn replicated(&self) -> Option<EntryIndex> {
        let slowest = self.peers.values().map(|peer| peer.held).min();
        slowest.unwrap_or(Some(self.entries.last())).min(Some(self.entries.last()))
    }

    /// What `follower` is known to hold.
    pub fn held_by(&self, follower: ReplicaId) -> Option<EntryIndex> {
        self.peers.get(&follower)?.held
    }

    /// `follower` may have missed what it was sent.
    pub fn reconnect(&mut self, follower: ReplicaId) {
        if let Some(peer) = self.peers.get_mut(&follower) {
            peer.sent = None;
        }
    }

    /// Hands `send` whatever is news to each follower.
    pub fn ship(&mut self, mut send: impl FnMut(ReplicaId, Append<E>)) {
        let (last, commit, floor) = (self.entries.last(), self.commit, self.entries.floor);
        for (&follower, peer) in &mut self.peers {
            let after = match peer.sent.replace((last, commit)) {
                Some(sent) if sent == (last, commit) => continue,
                Some((sent, _)) => Some(sent),
                None => None,
            };
            let whole = after.is_none();
            let after = after.or(peer.held).unwrap_or(peer.base).max(floor);
            let entries = self.entries.after(after).cloned().collect();
            send(follower, Append { whole, after, entries, commit, floor });
        }
    }

    fn advance(&mut self) {
        let replicated = self.replicated();
        if let Some(held) =
            if self.has_journal { replicated.min(self.journaled) } else { replicated }
        {
            self.commit = self.commit.max(held);
            self.fenced |= self.commit >= self.inherited;
        }
        let held = self.entries.floor..=self.entries.last();
        invariant!(held.contains(&self.commit), "the commit point lies within the log");
    }
}
