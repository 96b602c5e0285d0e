//! The place in a trace that travels with a request, and with all mail that it causes.

use serde::{Deserialize, Serialize};
use tracing::Span;

/// The two halves of a trace's id and the id of a span, if the work is traced.
///
/// Each replica names its own span, so the name of this type tells a digest to pass it over.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename = "$local")]
pub(crate) struct Trace(Option<Box<(u64, u64, u64)>>);

impl Trace {
    pub(crate) const NONE: Self = Self(None);

    #[inline]
    pub(crate) fn is_none(&self) -> bool {
        self.0.is_none()
    }

    /// That of the work which `span` causes. Without a span of its own, that work belongs to this one's.
    #[inline]
    pub(crate) fn through(&self, span: &Span) -> Self {
        if self.is_none() { Self::NONE } else { Self(Self::of(span).0.or_else(|| self.0.clone())) }
    }

    /// A span below this one, for a `kind` of work that `operator` does, and that has this `name`.
    #[inline]
    pub(crate) fn span(&self, kind: &str, operator: &str, name: &dyn std::fmt::Display) -> Span {
        let Some(parent) = self.0.as_deref() else { return Span::none() };
        let title = format_args!("{kind} {operator} {name}");
        let span = tracing::info_span!(parent: None, "work", otel.name = %title, operator);
        Self::adopt(*parent, &span);
        span
    }
}

#[cfg(feature = "opentelemetry")]
impl Trace {
    /// That of the span which the calling code is in.
    pub(crate) fn current() -> Self {
        Self::of(&Span::current())
    }

    fn of(span: &Span) -> Self {
        use opentelemetry::trace::TraceContextExt;
        use tracing_opentelemetry::OpenTelemetrySpanExt;

        if span.is_disabled() {
            return Self::NONE;
        }
        let context = span.context().span().span_context().clone();
        let (trace, span) = (context.trace_id().to_bytes(), context.span_id().to_bytes());
        let (trace, span) = (u128::from_be_bytes(trace), u64::from_be_bytes(span));
        Self(context.is_sampled().then(|| Box::new(((trace >> 64) as u64, trace as u64, span))))
    }

    fn adopt((high, low, parent): (u64, u64, u64), span: &Span) {
        use opentelemetry::trace::{SpanContext, TraceContextExt, TraceFlags};
        use tracing_opentelemetry::OpenTelemetrySpanExt;

        let trace = u128::from(high) << 64 | u128::from(low);
        let parent = SpanContext::new(
            trace.into(),
            parent.into(),
            TraceFlags::SAMPLED,
            true,
            <_>::default(),
        );
        // It fails only if this process exports no traces.
        let _ = span.set_parent(opentelemetry::Context::new().with_remote_span_context(parent));
    }
}

/// Such a node still passes on the traces that other nodes have begun.
#[cfg(not(feature = "opentelemetry"))]
impl Trace {
    pub(crate) fn current() -> Self {
        Self::NONE
    }

    fn of(_: &Span) -> Self {
        Self::NONE
    }

    fn adopt(_: (u64, u64, u64), _: &Span) {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::{digest, heap_bytes};

    #[test]
    fn replicas_that_name_other_spans_still_agree() {
        let [ours, theirs] = [1, u64::MAX].map(|span| (7, Trace(Some(Box::new((1, 2, span))))));
        assert_eq!((digest(&ours), heap_bytes(&ours)), (digest(&theirs), heap_bytes(&theirs)));
        assert_ne!(digest(&ours), digest(&(8, &ours.1)));
    }
}
