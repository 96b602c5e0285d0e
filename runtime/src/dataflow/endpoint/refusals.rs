//! Records that a destination will never take, as dead letters that have yet to be named.

use super::{BatchId, Records, Sink};
use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::excerpt;
use crate::base::event::DeadLetter;
use crate::base::failure::Failure;

fn letter(position: String, record: String, cause: &str) -> DeadLetter {
    DeadLetter { operator: String::new(), position, record, cause: cause.to_owned() }
}

/// Writes those of `records` that the sink takes, and returns the others.
pub(super) async fn write<T: Data, S: Sink<T>>(
    sink: &S,
    writer: &mut S::Writer,
    mut records: Records<T>,
) -> Result<Vec<DeadLetter>, Failure> {
    let mut letters = Vec::new();
    while records.count() > 0 {
        let Err(failure) = sink.write(writer, records.again()).await else { break };
        let (causes, mut ids) = (failure.refusals(), Vec::new());
        for (index, (id, record)) in records.with_ids().enumerate() {
            if let Some(cause) = causes.get(&index) {
                letters.push(letter(format!("record {id}"), codec::preview(record), cause));
                ids.push(id);
            }
        }
        if ids.is_empty() || ids.len() < causes.len() {
            return Err(failure);
        }
        records.leave_out(ids.into_iter());
    }
    Ok(letters)
}

/// The token without the records that `failure` refuses, and those, if the sink can part them.
pub(super) fn withdraw<T, S: Sink<T>>(
    sink: &S,
    (batch, token): (BatchId, &S::Token),
    failure: &Failure,
) -> Option<(S::Token, Vec<DeadLetter>)> {
    let causes = Some(failure.refusals()).filter(|causes| !causes.is_empty())?;
    let (token, records) = sink.withdraw(token, &Vec::from_iter(causes.keys().copied()))?;
    let letter = |(record, cause): (&String, &String)| {
        letter(format!("batch {batch}"), excerpt(record, 4096), cause)
    };
    (records.len() == causes.len())
        .then(|| (token, records.iter().zip(causes.values()).map(letter).collect()))
}
