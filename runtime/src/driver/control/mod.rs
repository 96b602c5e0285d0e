//! The connection by which the `standfast` command steers a running job.
//!
//! The node says its name. The command then sends one instruction, and reads replies until the last.

#[cfg(unix)]
pub(super) mod local;

use std::io;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

use super::frames::{self, Stream};
use crate::base::codec::FrameKind;
use crate::base::error::{Error, ErrorKind, Result};

/// How long either end waits for the other's first words.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// A node serves so many commands at once, and as many wait.
pub(crate) const MOST_COMMANDS: usize = 16;
const LARGEST_INSTRUCTION_BYTES: usize = 1 << 20;

/// What the command asks of a node. Keys are JSON, or bare text.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the command's help describes each")]
pub enum Instruction {
    Status {
        json: bool,
    },
    Savepoint(String),
    /// A savepoint that the node deletes when the command has gone.
    Pin(String),
    Set(Vec<(String, String)>),
    Drain,
    Show {
        operator: String,
        key: String,
    },
    Handlers,
    Cancel {
        actor: String,
        key: String,
    },
    DeadLetters,
    /// Without ids it is all that the actor has.
    TakeDeadLetters {
        actor: String,
        ids: Vec<u64>,
        retries: bool,
    },
}

/// What a node says to the command.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Its name, if it is in a cluster.
    Node(Option<String>),
    /// How far long work has come.
    Progress(String),
    /// A line of the result.
    Line(String),
    /// The last.
    Done(Result<()>),
}

/// One between the command and a node, whose other end has proved who it is.
pub(crate) struct Connection(Stream);

fn broken(error: io::Error) -> Error {
    Error::new(ErrorKind::System, error)
        .within("the connection between the command and the node has failed")
}

impl Connection {
    pub(super) fn new(stream: Stream) -> Self {
        Self(stream)
    }

    pub(crate) async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        frames::write(&mut self.0, FrameKind::Control, message).await.map_err(broken)
    }

    pub(super) async fn hear<T: DeserializeOwned>(
        &mut self,
        most_bytes: usize,
        timeout: Duration,
    ) -> Result<T> {
        frames::read(&mut self.0, (FrameKind::Control, most_bytes), timeout).await.map_err(broken)
    }

    pub(crate) async fn instruction(&mut self) -> Result<Instruction> {
        self.hear(LARGEST_INSTRUCTION_BYTES, PATIENCE).await
    }

    /// Waits until the command has gone.
    pub(crate) async fn closed(&mut self) {
        let _ = self.0.read_u8().await;
    }

    pub(super) async fn refuse(&mut self, reason: &str) {
        let _ = self.send(&Reply::Done(Err(Error::new(ErrorKind::Request, reason)))).await;
    }
}

/// Where commands wait to be served.
#[derive(Clone)]
pub(super) struct Queue(mpsc::Sender<Connection>);

impl Queue {
    pub(super) fn new() -> (Self, mpsc::Receiver<Connection>) {
        let (sender, receiver) = mpsc::channel(MOST_COMMANDS);
        (Self(sender), receiver)
    }

    pub(super) async fn admit(&self, connection: Connection) {
        if let Err(full) = self.0.try_send(connection) {
            full.into_inner().refuse("the node is busy with other commands").await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::codec::{frame, frames, unframe};

    #[test]
    fn the_sample_of_this_version_is_read_and_written_alike() {
        let sample = include_bytes!("../../../tests/samples/control-1");
        let [instruction, reply] = Vec::from_iter(frames(sample))[..] else { panic!() };
        let instruction: Instruction = unframe(FrameKind::Control, instruction).unwrap();
        let reply: Reply = unframe(FrameKind::Control, reply).unwrap();
        assert!(matches!(&instruction, Instruction::Show { key, .. } if key == "ada"));
        let written = [frame(FrameKind::Control, &instruction), frame(FrameKind::Control, &reply)];
        assert_eq!(written.map(Result::unwrap).concat(), sample);
    }
    #[test]
    fn its_names_are_pinned() {
        crate::base::codec::assert_pinned::<(super::Instruction, super::Reply)>("control-1");
    }
}
