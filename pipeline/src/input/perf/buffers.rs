//! The trace itself: AUXTRACE records, and the AUX records that report losses.

use std::collections::BTreeMap;

use anyhow::Result;
use bytes::{Buf, Bytes};
use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::ids::{CpuId, Pid, Stream, Thread, Tid};

use super::records::Record;
use crate::frame::{Chunk, Frame};
use crate::input::merge::Track;

const FLAG_TRUNCATED: u64 = 1;
/// perf pads each payload to a multiple of this.
const ALIGNMENT: u64 = 8;

/// A buffer as perf names it. The process of a thread is only known from other records.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Buffer {
    Cpu(CpuId),
    Thread(Tid),
}

struct Piece {
    offset: u64,
    /// The TSC when perf read the buffer.
    reference: Tsc,
    bytes: Bytes,
}

#[derive(Default)]
pub struct Buffers {
    pieces: BTreeMap<Buffer, Vec<Piece>>,
    /// The offsets after which the kernel ran out of room.
    truncations: BTreeMap<Buffer, Vec<u64>>,
}

impl Buffers {
    pub fn add_auxtrace(&mut self, record: &Record) -> Result<()> {
        let mut body = record.body.as_ref();
        let (_size, offset, reference) =
            (body.try_get_u64_le()?, body.try_get_u64_le()?, body.try_get_u64_le()?);
        let (_index, tid, cpu) =
            (body.try_get_u32_le()?, body.try_get_u32_le()?, body.try_get_u32_le()?);
        anyhow::ensure!(offset < u64::MAX / 2, "its offset is too large");
        let buffer =
            if cpu == u32::MAX { Buffer::Thread(Tid(tid)) } else { Buffer::Cpu(CpuId(cpu)) };
        let pieces = self.pieces.entry(buffer).or_default();
        // The offset of this piece tells how much of the last one was padding.
        if let Some(last) = pieces.last_mut()
            && let Some(len) = offset.checked_sub(last.offset)
            && (last.bytes.len() as u64).checked_sub(len).is_some_and(|padding| padding < ALIGNMENT)
        {
            last.bytes.truncate(len as usize);
        }
        pieces.push(Piece { offset, reference: Tsc(reference), bytes: record.payload.clone() });
        Ok(())
    }

    /// The record does not say whether its buffer is a CPU's or a thread's.
    pub fn add_aux(&mut self, mut body: &[u8], cpu: Option<u32>, tid: Option<i32>) -> Result<()> {
        let (offset, size, flags) =
            (body.try_get_u64_le()?, body.try_get_u64_le()?, body.try_get_u64_le()?);
        if flags & FLAG_TRUNCATED != 0 {
            let buffers = [
                cpu.map(|cpu| Buffer::Cpu(CpuId(cpu))),
                tid.map(|tid| Buffer::Thread(Tid(tid as u32))),
            ];
            for buffer in buffers.into_iter().flatten() {
                self.truncations.entry(buffer).or_default().push(offset.wrapping_add(size));
            }
        }
        Ok(())
    }

    /// Any time near the trace.
    pub fn reference(&self) -> Option<Tsc> {
        self.pieces.values().flatten().map(|piece| piece.reference).find(|&time| time != Tsc::MIN)
    }

    pub fn into_tracks(mut self, process_of: impl Fn(Tid) -> Pid) -> Vec<Track> {
        let track = |(buffer, pieces): (Buffer, Vec<Piece>)| {
            let stream = match buffer {
                Buffer::Cpu(cpu) => Stream::Cpu(cpu),
                Buffer::Thread(tid) => Stream::Thread(Thread { pid: process_of(tid), tid }),
            };
            let mut losses = self.truncations.remove(&buffer).unwrap_or_default();
            losses.sort_unstable();
            let (mut losses, mut frames) =
                (losses.into_iter().peekable(), std::collections::VecDeque::new());
            for Piece { mut offset, mut bytes, .. } in pieces {
                let end = offset + bytes.len() as u64;
                while let Some(loss) = losses.next_if(|&loss| loss <= end) {
                    let before = bytes.split_to(loss.saturating_sub(offset) as usize);
                    let next = offset + before.len() as u64;
                    frames.extend([
                        Frame::Chunk(Chunk { stream, offset, until: None, bytes: before }),
                        Frame::Loss(stream),
                    ]);
                    offset = next;
                }
                frames.push_back(Frame::Chunk(Chunk { stream, offset, until: None, bytes }));
            }
            Track { stream, frames }
        };
        std::mem::take(&mut self.pieces).into_iter().map(track).collect()
    }
}
