//! Files that their name says are compressed.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;

use flate2::bufread::GzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

#[derive(Clone, Copy)]
pub(super) enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    pub(super) fn of(file: &Path) -> Option<Self> {
        match &*file.extension()?.to_str()?.to_lowercase() {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            _ => None,
        }
    }

    /// Both forms may be several streams in a row, as `cat` makes them.
    pub(super) fn decode(self, bytes: impl Read + Send + 'static) -> Box<dyn Read + Send> {
        let bytes = BufReader::with_capacity(64 << 10, bytes);
        match self {
            Self::Gzip => Box::new(Members(Some(GzDecoder::new(bytes)))),
            Self::Zstd => Box::new(Frames { bytes, frame: FrameDecoder::new() }),
        }
    }
}

/// The members of a gzip file. Zeros may follow any, as tapes and block devices leave them.
struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            let read = member.read(buffer)?;
            if read > 0 || buffer.is_empty() {
                return Ok(read);
            }
            let rest = member.get_mut().fill_buf()?;
            match (rest.len(), rest.iter().take_while(|&&byte| byte == 0).count()) {
                (0, _) => self.0 = None,
                (_, 0) => self.0 = self.0.take().map(|it| GzDecoder::new(it.into_inner())),
                (_, zeros) => member.get_mut().consume(zeros),
            }
        }
        Ok(0)
    }
}

/// The decoder itself stops after one frame, and leaves its checksum to the caller.
struct Frames<R> {
    bytes: R,
    frame: FrameDecoder,
}

impl<R: BufRead> Read for Frames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self { bytes, frame } = self;
        while frame.can_collect() == 0 {
            if !frame.is_finished() {
                frame
                    .decode_blocks(&mut *bytes, BlockDecodingStrategy::UptoBlocks(1))
                    .map_err(damaged)?;
                continue;
            }
            if frame
                .get_checksum_from_data()
                .is_some_and(|it| Some(it) != frame.get_calculated_checksum())
            {
                return Err(io::Error::new(ErrorKind::InvalidData, "its zstd checksum is wrong"));
            }
            if bytes.fill_buf()?.is_empty() {
                return Ok(0);
            }
            match frame.reset(&mut *bytes) {
                Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                    length,
                    ..
                })) => {
                    io::copy(&mut bytes.take(length.into()), &mut io::sink())?;
                }
                outcome => outcome.map_err(damaged)?,
            }
        }
        frame.read(buffer)
    }
}

/// An error in reading the compressed bytes may pass. Any other is in those bytes.
fn damaged(error: FrameDecoderError) -> io::Error {
    let mut causes =
        std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
    let kind = causes
        .find_map(|it| it.downcast_ref::<io::Error>())
        .map_or(ErrorKind::InvalidData, io::Error::kind);
    io::Error::new(kind, format!("it cannot be read as zstd: {error}"))
}
