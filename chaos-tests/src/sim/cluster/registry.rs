//! A stand-in for etcd: the job record, and members under leases.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use standfast::internal::{Member, Registry, StoreFuture};
use standfast_replication::{HostId, Time};

use crate::conditions::{SharedConditions, pause};

#[derive(Default)]
pub(super) struct Contents {
    pub(super) record: Option<(u64, Vec<u8>)>,
    /// Each with the end of its lease.
    members: BTreeMap<HostId, (Member, Time)>,
    /// One for each fault in force, with the node that it cuts off, or none for all.
    pub(super) outages: Vec<Option<HostId>>,
}

impl Contents {
    fn is_down(&self, host: HostId) -> bool {
        self.outages.iter().any(|outage| outage.is_none_or(|it| it == host))
    }

    /// Renews the lease of `me`, and lists the members.
    pub(super) fn attend(&mut self, me: &Member, now: Time, until: Time) -> Option<Vec<Member>> {
        self.members.retain(|_, (_, until)| now < *until);
        (!self.is_down(me.host)).then(|| {
            self.members.insert(me.host, (me.clone(), until));
            self.members.values().map(|(member, _)| member.clone()).collect()
        })
    }

    pub(super) fn withdraw(&mut self, host: HostId) {
        if !self.is_down(host) {
            self.members.remove(&host);
        }
    }
}

/// One node's connection to the registry.
pub(super) struct Client {
    pub(super) contents: Arc<Mutex<Contents>>,
    pub(super) host: HostId,
    pub(super) conditions: SharedConditions,
}

impl Client {
    /// In an outage a call fails, before it takes effect or after.
    fn call<'a, T: Send + 'a>(
        &'a self,
        effect: impl FnOnce(&mut Contents) -> T + Send + 'a,
    ) -> StoreFuture<'a, T> {
        Box::pin(async move {
            pause().await;
            let is_down = self.contents.lock().is_down(self.host);
            let arrives = !is_down || self.conditions.now().random.u8(..4) == 0;
            let outcome = arrives.then(|| effect(&mut self.contents.lock()));
            if is_down {
                self.conditions.linger(4).await
            } else {
                pause().await
            }
            outcome.filter(|_| !is_down).ok_or(io::ErrorKind::TimedOut.into())
        })
    }
}

impl Registry for Client {
    fn read(&self) -> StoreFuture<'_, Option<(u64, Vec<u8>)>> {
        self.call(|contents| contents.record.clone())
    }

    fn swap(&self, version: u64, bytes: Vec<u8>) -> StoreFuture<'_, Option<Vec<u8>>> {
        self.call(move |contents| match &contents.record {
            Some((known, found)) if *known >= version => Some(found.clone()),
            _ => contents.record.replace((version, bytes)).and(None),
        })
    }

    fn locate(&self) -> String {
        "the registry".to_owned()
    }
}
