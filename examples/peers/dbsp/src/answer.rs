//! The rows that stand, and the sum of a hash of each one's numbers and lengths of text.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dbsp::dynamic::DowncastTrait;
use dbsp::trace::{BatchReader, Cursor};
use dbsp::typed_batch::BatchReader as _;
use dbsp::utils::{Tup2, Tup3, Tup4, Tup5, Tup7, Tup8, Tup10};
use dbsp::{DBData, OrdIndexedZSet, OrdZSet, RootCircuit, Stream};

pub trait Total: DBData {
    fn total(&self) -> i64;
}

macro_rules! totals {
    ($($type:ty => |$it:pat_param| $total:expr,)*) => {$(
        impl Total for $type {
            fn total(&self) -> i64 {
                let $it = self;
                $total
            }
        }
    )*};
}

macro_rules! tuples {
    ($($name:ident<$($part:ident $field:tt),*>)*) => {$(
        impl<$($part: Total),*> Total for $name<$($part),*> where Self: DBData {
            fn total(&self) -> i64 {
                0 $(+ self.$field.total())*
            }
        }
    )*};
}

// The only unsigned number is that of a bid, which is no column.
totals! { i64 => |it| *it, String => |it| it.len() as i64, u64 => |_| 0, () => |_| 0, }

tuples! {
    Tup2<A 0, B 1>
    Tup3<A 0, B 1, C 2>
    Tup4<A 0, B 1, C 2, D 3>
    Tup5<A 0, B 1, C 2, D 3, E 4>
    Tup7<A 0, B 1, C 2, D 3, E 4, F 5, G 6>
    Tup8<A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7>
    Tup10<A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7, I 8, J 9>
}

fn splitmix64(i: u64) -> u64 {
    let z = i.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}

#[derive(Default)]
pub struct Answer(AtomicU64, AtomicU64);

/// Reads each batch of a stream in place, where `iter` would copy its rows.
macro_rules! sum_up {
    ($answer:expr, $stream:expr, $key:ty, $value:ty) => {{
        let answer = $answer.clone();
        $stream.inspect(move |batch| {
            let (mut cursor, mut rows, mut sum) = (batch.inner().cursor(), 0u64, 0u64);
            while cursor.key_valid() {
                while cursor.val_valid() {
                    let key = cursor.key().downcast_checked::<$key>().total();
                    let total = key + cursor.val().downcast_checked::<$value>().total();
                    let weight = **cursor.weight() as u64;
                    rows = rows.wrapping_add(weight);
                    sum = sum.wrapping_add(weight.wrapping_mul(splitmix64(total as u64)));
                    cursor.step_val();
                }
                cursor.step_key();
            }
            answer.0.fetch_add(rows, Relaxed);
            answer.1.fetch_add(sum, Relaxed);
        });
    }};
}

impl Answer {
    pub fn rows<T: Total>(self: &Arc<Self>, rows: Stream<RootCircuit, OrdZSet<T>>) {
        sum_up!(self, rows, T, ());
    }

    pub fn keyed<K: Total, V: Total>(
        self: &Arc<Self>,
        rows: Stream<RootCircuit, OrdIndexedZSet<K, V>>,
    ) {
        sum_up!(self, rows, K, V);
    }

    pub fn get(&self) -> (u64, u64) {
        (self.0.load(Relaxed), self.1.load(Relaxed))
    }
}
