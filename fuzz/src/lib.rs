//! What the fuzz targets share. docs/fuzzing.md says how to run them.

#[cfg(feature = "pipeline")]
pub mod pipeline;

use std::num::{NonZeroU8, NonZeroU32};

use ptpipe_decoder::cpu::CpuModel;
use ptpipe_decoder::setup::{Filter, Setup};

/// Where the targets put code.
pub const BASE: u64 = 0x1000;

/// The bits of `choice` select a CPU of each set of errata, clock parameters and an address filter.
pub fn setup(choice: u8) -> Setup {
    let model = [0, 61, 78, 85, 102, 151, 92, 122][usize::from(choice & 7)];
    let mut setup =
        Setup { cpu: Some(CpuModel { family: 6, model, stepping: 0 }), ..Setup::default() };
    if choice & 8 != 0 {
        setup.clock.mtc_period = Some(if choice & 16 == 0 { 3 } else { 15 });
        setup.clock.tsc_to_ctc = NonZeroU32::new(200).zip(NonZeroU32::new(2));
        setup.clock.nominal_ratio = NonZeroU8::new(24);
    }
    let filter = Filter { path: Vec::new(), range: BASE..=BASE + 0x3f };
    setup.filters.extend((choice & 32 != 0).then_some(filter));
    setup.kernel = choice & 64 != 0;
    setup
}
