//! Raw PT: the packets of one thread, and nothing else.

use ptpipe_decoder::ids::{Stream, Thread};

use super::Source;
use super::merge::CHUNK_LEN;
use crate::Recording;
use crate::frame::{Chunk, Ending, Frame, Header, Watermark};

pub fn read(mut source: Source) -> Recording {
    let chunks = std::iter::repeat_with(move || {
        let (stream, offset) = (Stream::Thread(Thread::default()), source.position());
        match source.take_some(CHUNK_LEN) {
            Ok(bytes) if bytes.is_empty() => Frame::End(Ending::default()),
            Ok(bytes) => Frame::Chunk(Chunk { stream, offset, until: None, bytes }),
            Err(error) => {
                Frame::End(anyhow::Error::from(error).context("cannot read the trace").into())
            }
        }
    });
    Recording::new(
        Header::default(),
        std::iter::once(Frame::Watermark(Watermark::FINAL)).chain(chunks),
    )
}
