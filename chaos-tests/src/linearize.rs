//! Whether a history is linearizable: whether its operations can be put in one order, each between
//! its call and its return, in which a model gives the outcomes that were seen.
//!
//! This is Wing and Gong's search, with Lowe's memory of the places that it has been.

use std::collections::HashSet;

use serde::Serialize;
use standfast::internal::digest;

/// When an operation was called, and when it returned. One that never did may have had no effect.
pub(crate) type Span = (u64, Option<u64>);

/// Looks for an order. `step` gives the state after an operation, unless that cannot have had its
/// outcome in this state. The error is the operation that the longest order found no place for.
pub(crate) fn linearize<S: Serialize + Default>(
    spans: &[Span],
    step: impl Fn(&S, usize) -> Option<S>,
) -> Result<(), usize> {
    let mut stack = vec![(vec![false; spans.len()], S::default(), 0)];
    let (mut seen, mut furthest) = (HashSet::new(), (0, 0));
    while let Some((placed, state, depth)) = stack.pop() {
        let left = (0..spans.len()).filter(|&it| !placed[it]);
        let Some((limit, first)) = left.clone().filter_map(|it| Some((spans[it].1?, it))).min()
        else {
            return Ok(());
        };
        furthest = furthest.max((depth, first));
        // Those that never returned fit anywhere, so they are tried last.
        let (known, unknown): (Vec<_>, Vec<_>) =
            left.filter(|&it| spans[it].0 < limit).partition(|&it| spans[it].1.is_some());
        for operation in unknown.into_iter().chain(known) {
            let Some(after) = step(&state, operation) else { continue };
            let mut placed = placed.clone();
            placed[operation] = true;
            if seen.insert((placed.clone(), digest(&after))) {
                stack.push((placed, after, depth + usize::from(spans[operation].1.is_some())));
            }
        }
    }
    Err(furthest.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each operation adds to a counter, and sees the sum.
    fn check(history: &[(Span, u32, Option<u32>)]) -> Result<(), usize> {
        let spans: Vec<_> = history.iter().map(|(span, ..)| *span).collect();
        linearize(&spans, |sum: &u32, it| {
            let (_, more, seen) = history[it];
            Some(sum + more).filter(|&sum| seen.is_none_or(|seen| seen == sum))
        })
    }

    #[test]
    fn overlapping_operations_may_swap_but_others_may_not() {
        assert_eq!(check(&[((1, Some(4)), 1, Some(3)), ((2, Some(3)), 2, Some(2))]), Ok(()));
        assert_eq!(check(&[((1, Some(2)), 1, Some(3)), ((3, Some(4)), 2, Some(2))]), Err(0));
        assert_eq!(check(&[((1, Some(2)), 1, Some(1)), ((3, Some(4)), 0, Some(0))]), Err(1));
    }

    #[test]
    fn an_unknown_operation_happens_late_or_never_but_not_twice_or_early() {
        let seeing = |first, second| {
            check(&[
                ((1, Some(2)), 0, Some(first)),
                ((3, None), 5, None),
                ((4, Some(5)), 0, Some(second)),
            ])
        };
        assert_eq!([seeing(0, 0), seeing(0, 5)], [Ok(()), Ok(())]);
        assert_eq!([seeing(0, 10), seeing(5, 5)], [Err(2), Err(0)]);
    }
}
