//! A check of MessagePack's structure that neither recurses nor allocates by what it reads.

use rmp::Marker;

/// Room for the deepest value that may be encoded, at two containers a level.
const DEEPEST: usize = 2 * super::walk::DEEPEST_WRAPPED;
const CUT_SHORT: &str = "the value is cut short";

/// Succeeds if `bytes` are exactly one value, with every length backed by bytes.
pub(super) fn check(mut bytes: &[u8]) -> Result<(), &'static str> {
    let (mut outer, mut depth) = ([0; DEEPEST], 0usize);
    let mut values_left = 1u64;
    loop {
        while values_left == 0 {
            match depth.checked_sub(1) {
                Some(above) => (depth, values_left) = (above, outer[above]),
                None if bytes.is_empty() => return Ok(()),
                None => return Err("stray bytes follow the value"),
            }
        }
        values_left -= 1;
        let (skip, children) = match KNOWN[usize::from(*bytes.first().ok_or(CUT_SHORT)?)] {
            (0, _) => header(&mut bytes)?,
            (size, children) => (size.into(), children.into()),
        };
        bytes = bytes.get(skip as usize..).ok_or(CUT_SHORT)?;
        if children > 0 {
            *outer.get_mut(depth).ok_or("the value is nested too deeply")? = values_left;
            (depth, values_left) = (depth + 1, children);
        }
    }
}

/// For each marker that says so alone: how many bytes it takes with its body, and how many values it
/// holds. Numbers come in all sizes, so a branch on their markers would often be guessed wrong.
const KNOWN: [(u8, u8); 256] = {
    let (mut known, mut byte) = ([(0, 0); 256], 0);
    while byte < known.len() {
        known[byte] = match Marker::from_u8(byte as u8) {
            Marker::FixPos(_) | Marker::FixNeg(_) | Marker::Null | Marker::True | Marker::False => {
                (1, 0)
            }
            Marker::U8 | Marker::I8 => (2, 0),
            Marker::U16 | Marker::I16 | Marker::FixExt1 => (3, 0),
            Marker::U32 | Marker::I32 | Marker::F32 => (5, 0),
            Marker::U64 | Marker::I64 | Marker::F64 => (9, 0),
            Marker::FixExt2 => (4, 0),
            Marker::FixExt4 => (6, 0),
            Marker::FixExt8 => (10, 0),
            Marker::FixExt16 => (18, 0),
            Marker::FixStr(length) => (1 + length, 0),
            Marker::FixArray(length) => (1, length),
            Marker::FixMap(length) => (1, 2 * length),
            _ => (0, 0),
        };
        byte += 1;
    }
    known
};

/// Reads the header of any other value: how many bytes, and how many values, make up its body.
fn header(bytes: &mut &[u8]) -> Result<(u64, u64), &'static str> {
    let mut read = |width: usize| -> Result<u64, &'static str> {
        let field = bytes.split_off(..width).ok_or(CUT_SHORT)?;
        Ok(field.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    };
    Ok(match Marker::from_u8(read(1)? as u8) {
        Marker::Str8 | Marker::Bin8 => (read(1)?, 0),
        Marker::Str16 | Marker::Bin16 => (read(2)?, 0),
        Marker::Str32 | Marker::Bin32 => (read(4)?, 0),
        Marker::Ext8 => (read(1)? + 1, 0),
        Marker::Ext16 => (read(2)? + 1, 0),
        Marker::Ext32 => (read(4)? + 1, 0),
        Marker::Array16 => (0, read(2)?),
        Marker::Array32 => (0, read(4)?),
        Marker::Map16 => (0, read(2)? * 2),
        Marker::Map32 => (0, read(4)? * 2),
        _ => return Err("the value holds a reserved byte"),
    })
}
