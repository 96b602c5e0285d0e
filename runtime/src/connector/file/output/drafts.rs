//! The files of the batch that is being written.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::encoding::{Body, Encoding, Piece};
use super::publishing::{pending, published};
use crate::connector::file::folder::{Folder, Tail};
use crate::dataflow::endpoint::BatchId;

/// With more partitions than this, their files are ended and others begun.
const MOST_OPEN: usize = 256;

#[derive(Debug)]
struct Draft {
    number: usize,
    body: Body,
    tail: Tail,
}

#[derive(Debug)]
pub(super) struct Drafts {
    pub(super) folder: Arc<dyn Folder>,
    encoding: Arc<Encoding>,
    most_bytes: u64,
    /// By their folder.
    open: BTreeMap<String, Draft>,
    /// What each file of the batch is to be called.
    names: Vec<String>,
}

impl Drafts {
    pub(super) fn new(folder: Arc<dyn Folder>, encoding: Arc<Encoding>, most_bytes: u64) -> Self {
        Self { folder, encoding, most_bytes, open: BTreeMap::new(), names: Vec::new() }
    }

    /// Adds to the file in `partition`, which is empty or ends in a slash.
    pub(super) fn add(
        &mut self,
        batch: BatchId,
        partition: &str,
        pieces: &[Piece],
    ) -> io::Result<()> {
        let mut open = self.open.remove(partition);
        for piece in pieces {
            let next = open.as_ref().map_or_else(
                || Body::default().successor_for(piece),
                |it| it.body.successor_for(piece),
            );
            open.take_if(|_| next.is_some()).map(|draft| self.end(batch, draft)).transpose()?;
            let is_first = open.is_none();
            let draft =
                open.get_or_insert_with(|| self.begin(batch, partition, next.unwrap_or_default()));
            draft.body.add(piece, &self.encoding, is_first)?;
            let full = open
                .take_if(|draft| draft.tail.written + draft.body.len() as u64 >= self.most_bytes);
            full.map(|draft| self.end(batch, draft)).transpose()?;
        }
        let Some(mut draft) = open else { return Ok(()) };
        self.folder.append(
            &pending(batch, draft.number),
            &mut draft.tail,
            &mut draft.body.bytes,
            false,
        )?;
        if self.open.len() >= MOST_OPEN {
            self.end_all(batch)?;
        }
        self.open.insert(partition.to_owned(), draft);
        Ok(())
    }

    /// Makes the batch durable, and returns the names of its files. With `at_least_one`, a batch
    /// without records has an empty file.
    pub(super) fn prepare(
        &mut self,
        batch: BatchId,
        at_least_one: bool,
    ) -> io::Result<Vec<String>> {
        if at_least_one && self.names.is_empty() {
            let empty = self.begin(batch, "", Body::default());
            self.end(batch, empty)?;
        }
        self.end_all(batch)?;
        self.folder.sync(Path::new(""))?;
        Ok(std::mem::take(&mut self.names))
    }

    fn begin(&mut self, batch: BatchId, partition: &str, body: Body) -> Draft {
        let number = self.names.len();
        self.names
            .push(partition.to_owned() + &published(batch, number, self.encoding.extension()));
        Draft { number, body, tail: Tail::default() }
    }

    fn end(&self, batch: BatchId, Draft { number, body, mut tail }: Draft) -> io::Result<()> {
        self.folder.append(&pending(batch, number), &mut tail, &mut body.finish()?, true)
    }

    fn end_all(&mut self, batch: BatchId) -> io::Result<()> {
        std::mem::take(&mut self.open).into_values().try_for_each(|draft| self.end(batch, draft))
    }
}
