//! The last value of each key, in order of key, among more than fit in memory. Sorted runs go to
//! temporary files, and are merged.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Seek};

use serde_bytes::ByteBuf;

const RUN_BYTES: usize = if cfg!(test) { 1000 } else { 32 << 20 };

/// A table, and a key in it.
type Name = (String, ByteBuf);
type Row = (Name, Option<ByteBuf>);

#[derive(Default)]
pub(crate) struct LatestRows {
    /// Each with how many rows it has, oldest first.
    runs: Vec<(File, usize)>,
    newest: BTreeMap<Name, Option<ByteBuf>>,
    bytes: usize,
}

impl LatestRows {
    pub(crate) fn set(&mut self, name: Name, value: Option<ByteBuf>) -> io::Result<()> {
        self.bytes += size_of::<Row>()
            + name.0.len()
            + name.1.len()
            + value.as_ref().map_or(0, |it| it.len());
        self.newest.insert(name, value);
        if self.bytes >= RUN_BYTES {
            let (mut file, rows) =
                (BufWriter::new(tempfile::tempfile()?), std::mem::take(&mut self.newest));
            rows.iter()
                .try_for_each(|row| rmp_serde::encode::write(&mut file, &row))
                .map_err(io::Error::other)?;
            self.runs.push((file.into_inner()?, rows.len()));
            self.bytes = 0;
        }
        Ok(())
    }

    pub(crate) fn into_rows(self) -> io::Result<impl Iterator<Item = io::Result<(Name, ByteBuf)>>> {
        let mut runs = Vec::<Box<dyn Iterator<Item = io::Result<Row>>>>::new();
        for (mut file, rows) in self.runs {
            file.rewind()?;
            let mut file = BufReader::new(file);
            runs.push(Box::new(
                (0..rows).map(move |_| rmp_serde::from_read(&mut file).map_err(io::Error::other)),
            ));
        }
        runs.push(Box::new(self.newest.into_iter().map(Ok)));
        // The next row of each run, and the runs that have yet to give theirs.
        let (mut heads, mut behind) = (BTreeMap::new(), Vec::from_iter(0..runs.len()));
        let mut next = move || loop {
            for run in behind.drain(..) {
                heads.extend(
                    runs[run].next().transpose()?.map(|(name, value)| ((name, run), value)),
                );
            }
            let Some(((name, run), mut value)) = heads.pop_first() else { return Ok(None) };
            behind.push(run);
            while let Some(later) = heads.first_entry().filter(|it| it.key().0 == name) {
                behind.push(later.key().1);
                value = later.remove();
            }
            if let Some(value) = value {
                return Ok(Some((name, value)));
            }
        };
        Ok(std::iter::from_fn(move || next().transpose()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_equals_a_map() {
        let (mut random, mut latest, mut map) =
            (fastrand::Rng::with_seed(1), LatestRows::default(), BTreeMap::new());
        for step in 0..1000u16 {
            let name = (random.u8(..2).to_string(), ByteBuf::from([random.u8(..50)]));
            let value = (random.u8(..3) > 0).then(|| ByteBuf::from(step.to_le_bytes()));
            map.insert(name.clone(), value.clone());
            latest.set(name, value).unwrap();
        }
        assert!(latest.runs.len() > 10);
        let expected = map.into_iter().filter_map(|(name, value)| Some((name, value?)));
        assert!(latest.into_rows().unwrap().map(Result::unwrap).eq(expected));
    }
}
