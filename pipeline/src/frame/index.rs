//! The index, which lets a reader of a saved file skip the trace that it does not need.

use std::ops::Range;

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
    /// A frame of trace or samples that has not been touched, and the watermarks after it.
    Unread(Unread),
}

#[derive(Clone, Debug)]
pub(crate) struct Unread {
    file: Bytes,
    stage: Stage,
    /// Up to the next frame that the index has.
    positions: Range<u64>,
    /// `None` for samples.
    stream: Option<Stream>,
    /// Whether the trace watermark is another after it.
    pub raises_watermark: bool,
}

impl Stored {
    /// The frames of a file that ends with an index.
    pub fn all(file: &Bytes) -> Result<(Header, Vec<Self>)> {
        let (header, _) = Reader::new(Source::mapped_at(file.clone(), 0))?;
        let (entries, stage) = (Index::read(file)?.entries, header.stage);
        let end_of =
            |index: usize| entries.get(index).map_or(file.len() as u64, |next| next.position);
        let read = |positions| {
            anyhow::Ok(frames_in(file, stage, positions, |_| true)?.into_iter().map(Self::Read))
        };
        let mut frames: Vec<_> = read(wire::OPENING_LEN as u64..end_of(0))?.collect();
        for (index, entry) in entries.iter().enumerate() {
            let positions = entry.position..end_of(index + 1);
            ensure!(!positions.is_empty(), "the index is out of order");
            let stream = entry.trace.map(|(stream, _)| stream);
            let frame = || file.get(entry.position as usize..).unwrap_or_default();
            if stream.is_none() && !frame().starts_with(&kind::SAMPLES.to_le_bytes()) {
                frames.extend(read(positions)?);
                continue;
            }
            let raises_watermark =
                entries.get(index + 1).is_none_or(|next| next.time != entry.time);
            frames.push(Self::Unread(Unread {
                file: file.clone(),
                stage,
                positions,
                stream,
                raises_watermark,
            }));
        }
        Ok((header, frames))
    }

    /// For a frame of trace, its stream and about the number of its bytes.
    pub fn trace(&self) -> Option<(Stream, u64)> {
        match self {
            Self::Read(Frame::Chunk(chunk)) => Some((chunk.stream, chunk.bytes.len() as u64)),
            Self::Read(Frame::Blocks(blocks)) => Some((blocks.stream, blocks.bytes.len() as u64)),
            Self::Read(_) => None,
            Self::Unread(Unread { stream, positions, .. }) => {
                Some(((*stream)?, positions.end - positions.start))
            }
        }
    }

    /// Its frames, with or without that of trace. Damage ends the recording with a failure.
    pub fn read(&self, with_trace: bool) -> Vec<Frame> {
        match self {
            Self::Read(_) if !with_trace && self.trace().is_some() => Vec::new(),
            Self::Read(frame) => vec![frame.clone()],
            Self::Unread(Unread { file, stage, positions, .. }) => {
                frames_in(file, *stage, positions.clone(), |at| with_trace || at != positions.start)
                    .unwrap_or_else(|error| vec![Frame::End(error.into())])
            }
        }
    }
}

/// The frames that start at `positions` and are `wanted` there. The others are not checked.
fn frames_in(
    file: &Bytes,
    stage: Stage,
    positions: Range<u64>,
    wanted: impl Fn(u64) -> bool,
) -> Result<Vec<Frame>> {
    let (mut frames, mut position) = (Vec::new(), positions.start);
    while position < positions.end {
        let prefix =
            file.get(position as usize..).and_then(<[u8]>::first_chunk::<{ wire::PREFIX_LEN }>);
        let mut prefix = &prefix.context("a frame reaches past the end of the file")?[..];
        let [kind, fields_len, len] = [(); 3].map(|()| prefix.get_u32_le());
        let mut source = Source::mapped_at(file.clone(), position);
        match kind {
            _ if !wanted(position) => {}
            kind::HEADER | kind::INDEX => _ = read_frame(&mut source)?,
            _ => frames.push(next_frame(&mut source, stage)?),
        }
        position += wire::PREFIX_LEN as u64 + u64::from(fields_len) + u64::from(len);
    }
    ensure!(position == positions.end, "the frame at byte {} is damaged", positions.start);
    Ok(frames)
}
