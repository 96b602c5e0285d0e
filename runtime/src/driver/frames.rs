//! Frames on a connection.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::base::codec::{self, FrameKind, HEADER_BYTES};

pub(super) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

pub(super) type Stream = Box<dyn Duplex>;

pub(super) async fn write(
    stream: &mut Stream,
    kind: FrameKind,
    value: &impl Serialize,
) -> io::Result<()> {
    stream.write_all(&codec::frame(kind, value).map_err(io::Error::other)?).await?;
    stream.flush().await
}

/// Reads one frame. It fails if no byte comes for `timeout`, and allocates only for what came.
pub(super) async fn read<T: DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
    (kind, most_bytes): (FrameKind, usize),
    timeout: Duration,
) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    tokio::time::timeout(timeout, stream.read_exact(&mut header)).await??;
    let length = codec::body_bytes(kind, &header).filter(|&length| length <= most_bytes as u64);
    let invalid = |why: String| io::Error::new(io::ErrorKind::InvalidData, why);
    let length = length.ok_or_else(|| invalid("it does not speak Standfast's protocol".into()))?;
    let mut frame = Vec::with_capacity(HEADER_BYTES + length.min(1 << 20) as usize);
    frame.extend(header);
    let mut body = stream.take(length);
    while body.limit() > 0 {
        if tokio::time::timeout(timeout, body.read_buf(&mut frame)).await?? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    codec::unframe(kind, &frame).map_err(|error| invalid(format!("a frame is damaged: {error}")))
}
