//! Whose settings hold: those that `reconfigure` stored, or those that this process started with.

use std::sync::Arc;

use standfast_replication::{Bug, HostId};

use crate::base::codec;
use crate::base::config::Tuning;
use crate::dataflow::graph::Plan;
use crate::engine::store::Wanted;

const MOST_REPLACED: usize = 64;

impl Wanted {
    /// `tuning`, given in place of `before` while these are the hosts.
    pub(super) fn after(
        old: Option<Self>,
        before: &Tuning,
        tuning: Tuning,
        youngest_host: HostId,
    ) -> Self {
        let (mut replaced, before) =
            (old.map(|old| old.replaced).unwrap_or_default(), codec::digest(before));
        replaced.retain(|&known| known != before);
        replaced.insert(0, before);
        replaced.truncate(MOST_REPLACED);
        Self { tuning, replaced, youngest_host }
    }
}

/// Who reads the stored settings.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reader {
    /// One process, as it starts. Its own settings hold.
    Starting,
    /// A new supervisor in the process that stored them.
    Carrying,
    /// A node. Its own hold only if they are news.
    Node(HostId),
}

/// The plan that is wanted, and a warning if that undoes what was stored.
pub(super) fn reconcile(
    own: Arc<Plan>,
    stored: &mut Option<Wanted>,
    reader: Reader,
) -> (Arc<Plan>, Option<String>) {
    let Some(wanted) = stored.as_mut().filter(|_| !Bug::ForgetWantedSettings.is_planted()) else {
        return (own, None);
    };
    let tuning = own.config.tuning();
    let is_older = match reader {
        Reader::Starting => false,
        Reader::Carrying => true,
        Reader::Node(host) => {
            host <= wanted.youngest_host || wanted.replaced.contains(&codec::digest(&tuning))
        }
    };
    let plan =
        |tuning| Plan::retuned(own.graph.clone(), own.config.clone().tuned(tuning)).map(Arc::new);
    let why = match plan(&wanted.tuning) {
        Ok(plan) if is_older || tuning == wanted.tuning => return (plan, None),
        Ok(_) => String::new(),
        Err(error) => format!(", and do not fit its program ({error})"),
    };
    let warning = format!(
        "the settings that `reconfigure` gave the job differ from this process's{why}, and give way to those"
    );
    let Reader::Node(_) = reader else {
        *stored = None;
        return (own, Some(warning));
    };
    let plan = plan(&tuning).unwrap_or(own.clone());
    *wanted = Wanted::after(Some(wanted.clone()), &wanted.tuning, tuning, wanted.youngest_host);
    (plan, Some(warning))
}
