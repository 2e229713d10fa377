//! The index, which lets a reader of a saved file skip the trace that it does not need.

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use minicbor::{Decode, Encode};
use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::ids::Stream;

use super::read::{next_frame, read_frame};
use super::wire::{self, kind};
use super::{Frame, Header, Reader, Stage};
use crate::input::Source;

/// Where the frames of a saved file are.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Index {
    /// The position of the index frame before this one. An endless stream has many.
    #[n(0)]
    pub(super) previous: Option<u64>,
    /// The frames since then, in order. Watermarks are left out.
    #[n(1)]
    pub entries: Vec<IndexEntry>,
}

/// Where one frame is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct IndexEntry {
    /// Its offset in the file.
    #[n(0)]
    pub position: u64,
    /// The trace watermark in force there.
    #[n(1)]
    pub time: Tsc,
    /// For a frame of trace bytes, its stream and its offset in that. Else it is sideband of some kind.
    #[n(2)]
    pub trace: Option<(Stream, u64)>,
}

impl Index {
    /// Reads the whole index from the end of a saved file.
    pub fn read(file: &Bytes) -> Result<Self> {
        let last = file.last_chunk().context("the file is too short to have an index")?;
        let (mut next, mut limit) = (Some(u64::from_le_bytes(*last)), file.len() as u64);
        let mut parts = Vec::new();
        while let Some(position) = next {
            ensure!(position < limit, "the file does not end with an index");
            let (kind, fields, _) = read_frame(&mut Source::mapped_at(file.clone(), position))?;
            ensure!(kind == kind::INDEX, "the file does not end with an index");
            let part: Self = minicbor::decode(&fields)?;
            (next, limit) = (part.previous, position);
            parts.push(part.entries);
        }
        Ok(Self { previous: None, entries: parts.into_iter().rev().flatten().collect() })
    }
}

/// A frame of a saved recording.
#[derive(Clone, Debug)]
pub(crate) enum Stored {
    Read(Frame),
    /// A frame of trace whose bytes have not been touched.
    Unread {
        file: Bytes,
        stage: Stage,
        position: u64,
        stream: Stream,
        len: u64,
    },
}

impl Stored {
    /// The frames of a file that ends with an index.
    pub fn all(file: &Bytes) -> Result<(Header, Vec<Self>)> {
        let (header, _) = Reader::new(Source::mapped_at(file.clone(), 0))?;
        let entries = Index::read(file)?.entries.into_iter();
        let mut trace =
            entries.filter_map(|entry| Some((entry.position, entry.trace?.0))).peekable();
        let mut frames = Vec::new();
        let mut position = wire::OPENING_LEN as u64;
        // The index leaves out the watermarks, so go from frame to frame.
        while !matches!(frames.last(), Some(Self::Read(Frame::End(_)))) {
            let prefix =
                file.get(position as usize..).and_then(<[u8]>::first_chunk::<{ wire::PREFIX_LEN }>);
            let mut prefix = &prefix.context("a frame reaches past the end of the file")?[..];
            let [kind, fields_len, len] = [(); 3].map(|()| prefix.get_u32_le());
            if let Some((_, stream)) = trace.next_if(|&(at, _)| at == position) {
                frames.push(Self::Unread {
                    file: file.clone(),
                    stage: header.stage,
                    position,
                    stream,
                    len: len.into(),
                });
            } else if kind != kind::HEADER && kind != kind::INDEX {
                frames.push(Self::Read(next_frame(
                    &mut Source::mapped_at(file.clone(), position),
                    header.stage,
                )?));
            }
            position += wire::PREFIX_LEN as u64 + u64::from(fields_len) + u64::from(len);
        }
        Ok((header, frames))
    }

    /// For a frame of trace, its stream and the number of its bytes.
    pub fn trace(&self) -> Option<(Stream, u64)> {
        match self {
            Self::Read(Frame::Chunk(chunk)) => Some((chunk.stream, chunk.bytes.len() as u64)),
            Self::Read(Frame::Blocks(blocks)) => Some((blocks.stream, blocks.bytes.len() as u64)),
            Self::Read(_) => None,
            &Self::Unread { stream, len, .. } => Some((stream, len)),
        }
    }

    /// A damaged frame ends the recording with a failure.
    pub fn read(self) -> Frame {
        match self {
            Self::Read(frame) => frame,
            Self::Unread { file, stage, position, .. } => {
                next_frame(&mut Source::mapped_at(file, position), stage)
                    .unwrap_or_else(|error| Frame::End(error.into()))
            }
        }
    }
}
