//! Records that `perf record -z` has compressed.
//!
//! The payloads of all compressed records are one zstd frame, which perf flushes but never ends. A
//! record inside it can span two payloads.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes};
use ruzstd::decoding::StreamingDecoder;

use super::records::{Record, kind};
use crate::input::limits::{MAX_EXPANSION, MIN_EXPANDED_LEN};
use crate::input::map;

/// An empty block that says it is the last.
const END_OF_FRAME: &[u8] = &[1, 0, 0];

#[derive(Default)]
pub struct Compressed {
    payloads: Vec<u8>,
}

impl Compressed {
    pub fn add(&mut self, record: &Record) -> Result<()> {
        let mut payload = &record.body[..];
        // The newer kind is padded, and so gives its length.
        if record.kind == kind::COMPRESSED2 {
            let len = usize::try_from(payload.try_get_u64_le()?)?;
            payload = payload.get(..len).context("its data is longer than the record")?;
        }
        self.payloads.extend_from_slice(payload);
        Ok(())
    }

    /// The records, in a temporary file.
    pub fn expand(mut self) -> Result<Bytes> {
        if self.payloads.is_empty() {
            return Ok(Bytes::new());
        }
        let mut room = (self.payloads.len() as u64 * MAX_EXPANSION).max(MIN_EXPANDED_LEN);
        self.payloads.extend(END_OF_FRAME);
        let (mut rest, mut spill) = (&self.payloads[..], tempfile::tempfile()?);
        while rest.len() > END_OF_FRAME.len() {
            let len = io::copy(&mut StreamingDecoder::new(&mut rest)?.take(room + 1), &mut spill)?;
            ensure!(len <= room, "they expand by more than the limit of {MAX_EXPANSION} times");
            room -= len;
        }
        Ok(map(&spill)?)
    }
}
