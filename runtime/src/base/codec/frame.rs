//! The envelope of every stored file and network frame: magic, kind, format version, length and checksum.

use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::base::error::{Result, fail};

/// What every file of ours begins with, in any version of the format.
pub(crate) const MAGIC: [u8; 4] = *b"SFST";
pub(crate) const HEADER_BYTES: usize = 20;

/// What a file holds, so that one is never read as another.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(
    not(all(feature = "cli", feature = "cluster")),
    expect(dead_code, reason = "some kinds are only a cluster's, or the command's")
)]
pub(crate) enum FrameKind {
    Record = 1,
    Manifest = 2,
    Rows = 3,
    InFlight = 4,
    Journal = 5,
    Savepoint = 6,
    Identity = 7,
    Member = 8,
    Greeting = 9,
    Message = 10,
    Bookmark = 11,
    Log = 12,
    Backup = 13,
    Control = 14,
}

impl FrameKind {
    /// The version that this release writes. Each rises alone, with any change to what its kind
    /// holds. That of a greeting never does, so that nodes can always tell why they differ.
    pub(crate) const fn version(self) -> u16 {
        match self {
            Self::Record => 3,
            Self::Manifest => 3,
            Self::Rows => 2,
            Self::InFlight => 2,
            Self::Journal => 3,
            Self::Savepoint => 1,
            Self::Identity => 1,
            Self::Member => 1,
            Self::Greeting => 1,
            Self::Message => 3,
            Self::Bookmark => 1,
            Self::Log => 1,
            Self::Backup => 1,
            Self::Control => 1,
        }
    }
}

fn header(kind: FrameKind, body: &[u8]) -> Vec<u8> {
    let mut header = Vec::with_capacity(HEADER_BYTES);
    header.extend(MAGIC);
    header.extend(kind.version().to_le_bytes());
    header.extend((kind as u16).to_le_bytes());
    header.extend((body.len() as u64).to_le_bytes());
    header.extend(crc32fast::hash(body).to_le_bytes());
    header
}

pub(crate) fn frame(kind: FrameKind, value: &impl Serialize) -> Result<Vec<u8>> {
    // What users wrote is in packets, each of which checks its own depth.
    let mut file = vec![0; HEADER_BYTES];
    rmp_serde::encode::write_named(&mut file, value).map_err(super::encoding)?;
    let header = header(kind, &file[HEADER_BYTES..]);
    file[..HEADER_BYTES].copy_from_slice(&header);
    Ok(file)
}

/// The length of the body that follows `found`, if that is the header of a frame of this kind.
pub(crate) fn body_bytes(kind: FrameKind, found: &[u8; HEADER_BYTES]) -> Option<u64> {
    let length = found[8..16].try_into().ok().map(u64::from_le_bytes);
    length.filter(|_| found[..8] == header(kind, &[])[..8])
}

/// The frames of a file that holds several. Damage is left for [`unframe`] to find.
pub(crate) fn frames(mut file: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let length = u64::from_le_bytes(file.get(8..16)?.try_into().ok()?);
        file.split_off(..usize::try_from(length).ok()?.checked_add(HEADER_BYTES)?)
    })
}

pub(crate) fn unframe<T: DeserializeOwned>(kind: FrameKind, file: &[u8]) -> Result<T> {
    let Some((found, body)) = file.split_at_checked(HEADER_BYTES) else {
        fail!(Corrupt, "it is cut short");
    };
    let (expected, version) = (header(kind, body), u16::from_le_bytes([found[4], found[5]]));
    let differs = |range: std::ops::Range<usize>| found[range.clone()] != expected[range];
    if differs(0..4) {
        fail!(Corrupt, "it is not a Standfast file");
    } else if differs(6..8) {
        fail!(Corrupt, "it is not a file of the kind {kind:?}");
    } else if !(1..=kind.version()).contains(&version) {
        let latest = kind.version();
        fail!(Incompatible, "it has format version {version}; this release reads up to {latest}");
    } else if differs(8..16) {
        fail!(Corrupt, "it is not as long as its header says");
    } else if differs(16..HEADER_BYTES) {
        fail!(Corrupt, "its checksum does not match");
    }
    // That crate would take the depth and the end of the value on trust.
    super::decode::<IgnoredAny>(body)?;
    rmp_serde::from_slice(body).map_err(super::encoding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_with_a_sound_checksum_must_still_be_one_value() {
        let read = |body: &[u8]| {
            let file = [&header(FrameKind::Rows, body)[..], body].concat();
            unframe::<u8>(FrameKind::Rows, &file).map_err(|error| error.to_string())
        };
        assert_eq!(read(&[1]), Ok(1));
        assert!(read(&[1, 2]).unwrap_err().contains("follow"));
        assert!(read(&[0x91; 1000]).unwrap_err().contains("nested"));
    }
}
