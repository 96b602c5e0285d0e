//! Sorting a write's records into their folders and encoding them, on several threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::encoding::{Encoding, Piece};
use crate::base::data::Data;
use crate::base::error::{contain, excerpt};
use crate::base::failure::Failure;
use crate::connector::file::threads;
use crate::connector::{blocking, json};
use crate::dataflow::endpoint::Records;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
/// What file systems allow.
const LONGEST_NAME_BYTES: usize = 255;

/// A level of folders: its name, and a record's value.
pub(super) type Partition<T> = (String, Arc<dyn Fn(&T) -> String + Send + Sync>);

pub(super) fn partition_name(name: &str) -> String {
    // A folder that starts with one of the others would be hidden.
    let (first, rest) = name.split_at(name.ceil_char_boundary(name.len().min(1)));
    format!(
        "{}{}",
        utf8_percent_encode(first, NON_ALPHANUMERIC),
        utf8_percent_encode(rest, ESCAPED)
    )
}

fn folder_of<T>(partitions: &[Partition<T>], values: &[String]) -> Result<String, String> {
    let folder = |((name, _), value): (&Partition<T>, &String)| {
        let folder = format!("{name}={}", utf8_percent_encode(value, ESCAPED));
        match folder.len() <= LONGEST_NAME_BYTES {
            true => Ok(folder + "/"),
            false => Err(format!(
                "its folder `{}` has a name of over {LONGEST_NAME_BYTES} bytes",
                excerpt(&folder, 60)
            )),
        }
    };
    partitions.iter().zip(values).map(folder).collect()
}

/// What to add to the file in each folder.
type Encoded = BTreeMap<String, Vec<Piece>>;

/// What a thread needs to encode a share of the records.
pub(super) struct Encoder<T> {
    pub(super) encoding: Arc<Encoding>,
    pub(super) partitions: Vec<Partition<T>>,
    pub(super) rolls: bool,
}

impl<T: Data> Encoder<T> {
    /// It fails with the reason why some record cannot go.
    fn encode<'a>(&self, records: impl Iterator<Item = &'a T>) -> Result<Encoded, String> {
        let (partitions, mut groups) = (&self.partitions, BTreeMap::<_, Vec<_>>::new());
        if partitions.is_empty() {
            groups.insert(Vec::new(), records.collect());
        } else {
            for record in records {
                let values = contain(|| Vec::from_iter(partitions.iter().map(|it| it.1(record))))
                    .map_err(|panic| format!("`partition_by` panicked: {panic}"))?;
                groups.entry(values).or_default().push(record);
            }
        }
        let group = |(values, records): (Vec<_>, Vec<_>)| {
            Ok((folder_of(partitions, &values)?, self.encoding.pieces(&records, self.rolls)?))
        };
        groups.into_iter().map(group).collect()
    }

    pub(super) async fn encode_all(self, records: Records<T>) -> Result<Encoded, Failure> {
        let encoder = Arc::new(self);
        let begin = |share: Records<T>| {
            let encoder = encoder.clone();
            blocking(move || Ok(encoder.encode(share.iter())))
        };
        let mut all = Encoded::new();
        for share in Vec::from_iter(records.shares(threads()).map(begin)) {
            match share.await? {
                Ok(share) => {
                    share.into_iter().for_each(|(at, it)| all.entry(at).or_default().extend(it))
                }
                Err(cause) => return blocking(move || Err(encoder.refuse(&records, cause))).await,
            }
        }
        Ok(all)
    }

    /// Finds the records that are at fault.
    fn refuse(&self, records: &Records<T>, cause: String) -> Failure {
        let alone = |record: &T| self.encode([record].into_iter());
        json::encode_all(records, alone).err().unwrap_or_else(|| Failure::fatal(cause))
    }
}
