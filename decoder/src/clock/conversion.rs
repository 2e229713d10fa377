//! Between the TSC and nanoseconds.

use std::num::NonZeroU32;

use minicbor::{Decode, Encode};

use super::{Nanos, Tsc};

/// The `time_mult`, `time_shift` and `time_zero` of a `perf_event_mmap_page`.
///
/// `zero` is often above 2^63, in effect negative, so the sums wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct TscConversion {
    #[n(0)]
    mult: NonZeroU32,
    #[n(1)]
    shift: u8,
    #[n(2)]
    zero: u64,
}

impl TscConversion {
    /// `None` unless `mult` is in `1..2^32` and `shift` is below 64.
    pub fn new(mult: u64, shift: u64, zero: u64) -> Option<Self> {
        let mult = NonZeroU32::new(mult.try_into().ok()?)?;
        (shift < 64).then_some(Self { mult, shift: shift as u8, zero })
    }

    /// The arguments of [`TscConversion::new`].
    pub fn parts(&self) -> (u64, u64, u64) {
        (self.mult.get().into(), (self.shift % 64).into(), self.zero)
    }

    /// The time at which the counter read `tsc`.
    pub fn to_nanos(&self, tsc: Tsc) -> Nanos {
        let (mult, shift, zero) = self.parts();
        Nanos(zero.wrapping_add(((u128::from(tsc.0) * u128::from(mult)) >> shift) as u64))
    }

    /// The first counter value at or after `time`. Above 1 GHz it converts back to `time` exactly.
    pub fn to_tsc(&self, time: Nanos) -> Tsc {
        let (mult, shift, zero) = self.parts();
        Tsc((u128::from(time.0.wrapping_sub(zero)) << shift).div_ceil(mult.into()) as u64)
    }
}
