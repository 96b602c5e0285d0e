//! Using a format on messages and lines.

use super::format::Format;
use crate::base::codec;
use crate::base::data::Data;
use crate::base::error::contain;
use crate::base::failure::Failure;
use crate::dataflow::endpoint::Batch;

/// The record in `bytes`, or why there is none. A failure is not the fault of these bytes.
pub(super) async fn decode<T: Data>(
    format: &(impl Format<T> + ?Sized),
    bytes: &[u8],
) -> Result<Result<T, String>, Failure> {
    if let Some(loading) = format.load(Some(bytes)) {
        loading.await?;
    }
    let decoded = contain(|| format.decode(bytes).map_err(|misfit| misfit.to_string()));
    let decoded = decoded.unwrap_or_else(|panic| Err(format!("its format panicked: {panic}")));
    Ok(decoded.and_then(|it| codec::measure(&it).map(|_| it).map_err(|error| error.to_string())))
}

/// Gives `batch` a poison record.
pub(super) fn reject<T: Data>(
    batch: &mut Batch<T>,
    place: impl std::fmt::Display,
    bytes: &[u8],
    cause: String,
) {
    batch.reject(place, &shown(bytes), cause);
}

/// The start of `bytes`, for people.
pub(super) fn shown(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(4096)]).into_owned()
}

/// What encodes records, once `format` has all that it needs for that.
#[cfg(any(feature = "kafka", feature = "nats"))]
pub(super) async fn encoder<T>(
    format: &(impl Format<T> + ?Sized),
) -> Result<impl Fn(&T) -> Result<Vec<u8>, String>, Failure> {
    if let Some(loading) = format.load(None) {
        loading.await?;
    }
    Ok(|record: &T| {
        let encoded = contain(|| format.encode(record).map_err(|misfit| misfit.to_string()));
        encoded.unwrap_or_else(|panic| Err(format!("its format panicked: {panic}")))
    })
}
