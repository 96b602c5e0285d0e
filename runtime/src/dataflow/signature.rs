//! What an operator's code makes of its state. A later program, or another node, is compared with it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::codec;
use crate::base::error::contain;
use crate::base::time::millis;

/// What the program knows of a built-in operator, beside its stored signature.
#[derive(Clone, Debug, Default)]
pub(crate) struct Traits {
    /// Whether it keeps the aggregates of windows or sessions.
    pub(crate) has_panes: bool,
    /// Another kind of operator, whose state it can go on from.
    pub(crate) also_reads: Option<String>,
}

/// Traits are not stored, so they tell no two signatures apart.
impl PartialEq for Traits {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Traits {}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Signature {
    /// For a built-in operator: what it is, with the parameters that can never change. This is a stored
    /// name, which is only ever compared whole. To reword one takes a new stored format.
    kind: String,
    /// The parameters that say how long it keeps things, in milliseconds. They can only shrink.
    spans: BTreeMap<String, i64>,
    /// When keys expire, and whether that is in event time.
    pub(crate) expiry: Option<(Duration, bool)>,
    /// A digest of the fields of its keys, records and state.
    types: u64,
    /// Whether those may have more fields than they show, as `untagged` and `flatten` types do.
    pub(crate) is_opaque: bool,
    #[serde(skip)]
    pub(crate) traits: Traits,
}

impl Signature {
    pub(crate) fn built_in(kind: String, spans: &[(&str, Duration)]) -> Self {
        let spans = spans.iter().map(|&(name, span)| (name.to_owned(), millis(span))).collect();
        Self { kind, spans, ..Self::default() }
    }

    /// That of a step, which shows no types.
    pub(crate) fn opaque() -> Self {
        Self { is_opaque: true, ..Self::default() }
    }

    pub(crate) fn with<T: DeserializeOwned>(self) -> Self {
        let lines = contain(codec::outline::<T>).unwrap_or_default();
        let hides = |line: &String| line.ends_with(": any") || line.ends_with(": unknown");
        let is_opaque = self.is_opaque || lines.is_empty() || lines.iter().any(hides);
        Self { types: codec::digest(&(self.types, lines)), is_opaque, ..self }
    }

    pub(crate) fn is_built_in(&self) -> bool {
        !self.kind.is_empty()
    }

    /// That of state to which rows were added under `new`. They have no expiry, and perhaps other types.
    pub(crate) fn edited_under(self, new: &Self) -> Self {
        let types = if self.types == new.types {
            self.types
        } else {
            codec::digest(&(self.types, new.types))
        };
        Self { expiry: None, types, ..self }
    }

    /// Whether it is certain to read all that was stored under `old`.
    pub(crate) fn has_types_of(&self, old: &Self) -> bool {
        self.types == old.types && !self.is_opaque
    }

    /// Why state that was stored under `old` would give wrong results, if it would.
    pub(crate) fn conflict_with(&self, old: &Self) -> Option<String> {
        let kind = |it: &Self| match &*it.kind {
            "" => "an operator of the program's own".to_owned(),
            kind => kind.to_owned(),
        };
        if self.kind != old.kind && self.traits.also_reads.as_ref() != Some(&old.kind) {
            return Some(format!(
                "its state is that of {}, and it is now {}",
                kind(old),
                kind(self)
            ));
        }
        let mut pairs = self.spans.iter().zip(old.spans.values());
        let ((name, now), before) = pairs.find(|((_, now), before)| now > before)?;
        Some(format!(
            "its `{name}` has grown from {before} ms to {now} ms, so it needs what it has dropped"
        ))
    }
}
