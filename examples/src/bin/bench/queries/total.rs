//! A figure for a row that other engines can work out too, whatever order they have its columns in.

use super::{Auction, Bid};

/// A row, or a part of one.
pub trait Total {
    /// The sum of its numbers, and of the lengths of its texts.
    fn total(&self) -> i64;
}

impl Total for String {
    fn total(&self) -> i64 {
        self.len() as i64
    }
}

impl<T: Total, const N: usize> Total for [T; N] {
    fn total(&self) -> i64 {
        self.iter().map(T::total).sum()
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Total for $type {
            fn total(&self) -> i64 {
                *self as i64
            }
        }
    )*};
}

macro_rules! fields {
    ($(<$($part:ident),*> $type:ty [$($field:tt)*])*) => {$(
        impl<$($part: Total),*> Total for $type {
            fn total(&self) -> i64 {
                0 $(+ self.$field.total())*
            }
        }
    )*};
}

numbers!(i64, u64, usize);

fields! {
    <A, B> (A, B) [0 1]
    <A, B, C> (A, B, C) [0 1 2]
    <A, B, C, D> (A, B, C, D) [0 1 2 3]
    <A, B, C, D, E> (A, B, C, D, E) [0 1 2 3 4]
    <A, B, C, D, E, F, G> (A, B, C, D, E, F, G) [0 1 2 3 4 5 6]
    <> Auction [id item description initial_bid reserve time expires seller category extra]
    <> Bid [auction bidder price channel url time extra]
}
