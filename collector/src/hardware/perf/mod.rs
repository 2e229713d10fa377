//! perf events and their rings: all that talks to `perf_event_open(2)`.

mod event;
mod record;
mod ring;

pub use event::{Control, Driver, Event, Linux, Place};
pub(crate) use record::{Kind, PerfRecord, attr, dummy};
pub(super) use ring::{DataRing, TraceRing};

/// The size of a page on x86-64.
pub(crate) const PAGE: u64 = 4096;
