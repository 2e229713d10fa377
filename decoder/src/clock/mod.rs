//! Time: the TSC, perf's nanoseconds, and the clock that timing packets drive.

mod conversion;
mod tracker;

use minicbor::{Decode, Encode};

pub use conversion::TscConversion;
pub use tracker::{Clock, ClockConfig};

/// A value of the time-stamp counter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct Tsc(#[n(0)] pub u64);

impl Tsc {
    /// Before everything.
    pub const MIN: Self = Self(0);
    /// After everything.
    pub const MAX: Self = Self(u64::MAX);
}

/// Nanoseconds on perf's clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct Nanos(#[n(0)] pub u64);

/// Seconds with nine decimals, as `perf script --ns` prints them.
impl std::fmt::Display for Nanos {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:09}", self.0 / 1_000_000_000, self.0 % 1_000_000_000)
    }
}

/// Whether the TSC payload `next` is before `last`. Wrapping at 56 bits is not going back.
pub(crate) fn goes_back(last: u64, next: u64) -> bool {
    ((next.wrapping_sub(last) << 8) as i64) < 0
}
