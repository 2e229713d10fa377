//! The memory that an event shares with the kernel: a control page, a ring of records and a ring
//! of trace.
//!
//! The kernel writes data and then moves a head, so heads are read with `Acquire`. It reuses
//! whatever lies behind a tail, so tails are written with `Release`.

#![expect(unsafe_code, reason = "the rings are memory that the kernel writes")]

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use memmap2::MmapRaw;
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;
use ptpipe_decoder::clock::TscConversion;

use super::{Event, PAGE, PerfRecord};

const CAP_USER_TIME_ZERO: u64 = 1 << 4;

/// An event's control page and its ring of records.
pub struct DataRing {
    map: MmapRaw,
    size: u64,
}

impl DataRing {
    /// Maps a ring of `size` bytes: zero, or a power of two of at least a page.
    pub fn map(event: &dyn Event, size: u64) -> io::Result<Self> {
        Ok(Self { map: event.map(0, PAGE + size, true)?, size })
    }

    /// The bytes that the kernel can still write.
    pub fn room(&self) -> u64 {
        let Range { start, end } = self.unread();
        self.size.saturating_sub(end - start)
    }

    /// Visits and frees the records written so far.
    pub fn drain(
        &mut self,
        mut visit: impl FnMut(PerfRecord<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let unread = self.unread();
        if unread.is_empty() {
            return Ok(());
        }
        let bytes = copy(&self.map, PAGE, self.size, unread.clone(), Vec::new());
        self.word(offset_of!(Page, data_tail)).store(unread.end, Release);
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            visit(PerfRecord::split_off(&mut rest)?)?;
        }
        Ok(())
    }

    /// The relation of the TSC to perf's default clock, if the kernel tells it.
    pub fn conversion(&self) -> Option<TscConversion> {
        // A sequence lock guards the fields. It is the low half of its word.
        let sequence = || self.word(offset_of!(Page, lock)).load(Acquire) as u32;
        loop {
            let before = sequence();
            let capabilities = self.word(offset_of!(Page, __bindgen_anon_1)).load(Relaxed);
            // `pmc_width`, `time_shift` and `time_mult` share a word.
            let scale = self.word(offset_of!(Page, pmc_width)).load(Relaxed);
            let zero = self.word(offset_of!(Page, time_zero)).load(Relaxed);
            fence(Acquire);
            if sequence() == before {
                return TscConversion::new(scale >> 32, (scale >> 16) & 0xffff, zero)
                    .filter(|_| capabilities & CAP_USER_TIME_ZERO != 0);
            }
        }
    }

    fn unread(&self) -> Range<u64> {
        let tail = self.word(offset_of!(Page, data_tail)).load(Relaxed);
        tail..self.word(offset_of!(Page, data_head)).load(Acquire)
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset < self.map.len());
        // SAFETY: the word is aligned, lies in the writable mapping and is only used atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }
}

/// An event's AUX area, with the ring of records that reports on it.
pub struct TraceRing {
    // Unmapped before the control page, which the kernel expects to outlive it.
    map: MmapRaw,
    /// The records that say what was written, and whether it is whole.
    pub status: DataRing,
}

impl TraceRing {
    /// Maps `size` bytes, a power of two. With `overwrite` the kernel ignores the tail, and
    /// the head is a place in the ring, not a count of bytes.
    pub fn map(event: &dyn Event, status: u64, size: u64, overwrite: bool) -> io::Result<Self> {
        let status = DataRing::map(event, status)?;
        let offset = status.map.len() as u64;
        status.word(offset_of!(Page, aux_offset)).store(offset, Relaxed);
        status.word(offset_of!(Page, aux_size)).store(size, Relaxed);
        Ok(Self { map: event.map(offset, size, !overwrite)?, status })
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.map.len() as u64
    }

    /// The end of the trace that the kernel has published.
    pub fn head(&self) -> u64 {
        self.status.word(offset_of!(Page, aux_head)).load(Acquire)
    }

    /// Copies out at most a ring's worth of trace, in place of what `bytes` held.
    pub fn copy(&self, range: Range<u64>, bytes: Vec<u8>) -> Vec<u8> {
        copy(&self.map, 0, self.size(), range, bytes)
    }

    /// Lets the kernel reuse all before `tail`.
    pub fn free(&mut self, tail: u64) {
        self.status.word(offset_of!(Page, aux_tail)).store(tail, Release);
    }
}

/// Copies `range` out of the ring of `size` bytes that begins at `base` in `map`.
fn copy(map: &MmapRaw, base: u64, size: u64, range: Range<u64>, mut bytes: Vec<u8>) -> Vec<u8> {
    let (start, len) = (range.start % size, range.end - range.start);
    assert!(len <= size && base + size <= map.len() as u64);
    let before_wrap = len.min(size - start);
    bytes.clear();
    bytes.reserve_exact(len as usize);
    for (start, len) in [(start, before_wrap), (0, len - before_wrap)] {
        // SAFETY: the part lies in the mapping. Nothing writes to it: it is between tail and
        // head, or its event is disabled.
        bytes.extend_from_slice(unsafe {
            std::slice::from_raw_parts(map.as_ptr().add((base + start) as usize), len as usize)
        });
    }
    bytes
}
