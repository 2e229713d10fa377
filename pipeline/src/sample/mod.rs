//! Samples on their way from an input to a report. docs/samples.md has the model.

mod callsites;
mod sort;
mod tally;

use std::hash::Hash;

use anyhow::{Result, ensure};
use indexmap::IndexSet;
use ptpipe_decoder::sample::{MAX_COUNTERS, Samples};
use rustc_hash::FxBuildHasher;

pub(crate) use callsites::Callsites;
pub(crate) use sort::Sorter;
pub use tally::{SessionTally, Tally};

/// Distinct values, numbered in the order in which they came.
pub(crate) type Numbered<T> = IndexSet<T, FxBuildHasher>;

/// The number of `value`, which is added if it is new.
pub(crate) fn number<T: Hash + Eq>(all: &mut Numbered<T>, value: T) -> usize {
    all.insert_full(value).0
}

/// Refuses a frame of samples that refers to what it does not hold.
pub(crate) fn validate(frame: Samples) -> Result<Samples> {
    ensure!(frame.sessions.is_sorted_by(|a, b| a.id < b.id), "its sessions are out of order");
    let fits = frame.sessions.iter().all(|it| (1..=MAX_COUNTERS).contains(&it.events.len()));
    ensure!(fits, "a session has no event, or more than the limit of {MAX_COUNTERS}");
    let known = frame.locations.len() as u64;
    for sample in &frame.samples {
        let session = frame.session(sample.session);
        ensure!(
            session.is_some_and(|session| sample.counts.len() <= session.events.len()),
            "a sample has an unknown session or counter"
        );
        let is_known = known == 0 || sample.stack.iter().all(|&index| index < known);
        ensure!(is_known, "a sample has an unknown location");
    }
    Ok(frame)
}

/// What Perfetto's tables call an unwinding error.
pub(crate) fn unwind_error_label(error: u32) -> &'static str {
    const LABELS: [&str; 16] = [
        "unknown",
        "none",
        "memory_invalid",
        "unwind_info",
        "unsupported",
        "invalid_map",
        "max_frames_exceeded",
        "repeated_frame",
        "invalid_elf",
        "system_call",
        "thread_timeout",
        "thread_does_not_exist",
        "bad_arch",
        "maps_parse",
        "invalid_parameter",
        "ptrace_call",
    ];
    LABELS.get(error as usize).unwrap_or(&LABELS[0])
}
