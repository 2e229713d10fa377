//! Time. The expected values are worked out in the comments.

use std::num::{NonZeroU8, NonZeroU32};

use proptest::prelude::*;
use ptpipe_decoder::clock::{Clock, ClockConfig, Nanos, Tsc, TscConversion};
use ptpipe_decoder::packet::Packet::{self, Cbr, Cyc, Mtc};

/// 100 TSC ticks to a crystal tick.
fn config(mtc_period: u8, nominal_ratio: u8) -> ClockConfig {
    ClockConfig {
        mtc_period: Some(mtc_period),
        tsc_to_ctc: NonZeroU32::new(200).zip(NonZeroU32::new(2)),
        nominal_ratio: NonZeroU8::new(nominal_ratio),
        reference: Tsc(0),
    }
}

/// The time after each packet, starting from a TSC of 10,000 and a TMA.
fn times(config: ClockConfig, (ctc, fast_counter): (u16, u16), packets: &[Packet]) -> Vec<u64> {
    let mut clock = Clock::new(config);
    clock.update(&Packet::Tsc(10_000));
    clock.update(&Packet::Tma { ctc, fast_counter });
    let after = |packet| {
        clock.update(packet);
        clock.now().unwrap().0
    };
    packets.iter().map(after).collect()
}

#[test]
fn mtc_counts_from_the_crystal_tick_that_the_tma_names() {
    // Tick 0x7fe was at 9,970. MTC 0 is tick 0x800, and MTC 3 is 24 ticks later.
    assert_eq!(times(config(3, 0), (0x7fe, 30), &[Mtc(0), Mtc(3)]), [10_170, 12_570]);
}

#[test]
fn a_long_mtc_period_has_a_bit_that_the_tma_lacks() {
    // MTC 0x81 is tick 0x10200, so the TMA meant 0x10100: 256 ticks earlier. Then 512 a period.
    assert_eq!(times(config(9, 0), (0x100, 0), &[Mtc(0x81), Mtc(0x82)]), [35_600, 86_800]);
}

#[test]
fn time_never_goes_back() {
    assert_eq!(times(config(3, 0), (0, 0), &[Mtc(1), Packet::Tsc(10_770)]), [10_800, 10_800]);
    // The cycles would come to 11,000, which is past the next MTC.
    assert_eq!(
        times(config(3, 24), (0, 0), &[Cbr(24), Cyc(1000), Mtc(1)]),
        [10_000, 10_800, 10_800]
    );
}

#[test]
fn a_cycle_takes_twice_as_long_at_half_the_ratio() {
    let packets = [Cbr(24), Cyc(100), Cbr(12), Cyc(100)];
    assert_eq!(times(config(9, 24), (0, 0), &packets), [10_000, 10_100, 10_100, 10_300]);
}

#[test]
fn a_cyc_can_exceed_32_bits() {
    let config = ClockConfig { mtc_period: None, ..config(0, 24) };
    assert_eq!(times(config, (0, 0), &[Cbr(48), Cyc(1 << 33)]), [10_000, 10_000 + (1 << 32)]);
}

#[test]
fn without_the_nominal_ratio_mtcs_calibrate_the_cycles() {
    // 1,600 cycles take 800 ticks.
    let packets = [Mtc(1), Cyc(1600), Mtc(2), Cyc(100)];
    assert_eq!(times(config(3, 0), (0, 0), &packets), [10_800, 10_800, 11_600, 11_650]);
}

#[test]
fn skl168_a_period_with_a_dropped_mtc_does_not_calibrate() {
    let packets = [Mtc(1), Cyc(1600), Mtc(2), Cyc(1600), Mtc(4), Cyc(100)];
    assert_eq!(times(config(3, 0), (0, 0), &packets)[4..], [13_200, 13_250]);
}

#[test]
fn without_parameters_only_tsc_packets_count() {
    assert_eq!(times(ClockConfig::default(), (0, 0), &[Mtc(1), Cbr(24), Cyc(9)]), [10_000; 3]);
}

#[test]
fn the_reference_supplies_the_top_byte() {
    let config = ClockConfig { reference: Tsc(3 << 56), ..ClockConfig::default() };
    assert_eq!(config.widen(5), Tsc((3 << 56) + 5));
    assert_eq!(config.widen((1 << 56) - 5), Tsc((3 << 56) - 5));
    assert_eq!(ClockConfig::default().widen(0x8f << 48), Tsc(0x8f << 48));
}

#[test]
fn a_time_zero_above_2_to_the_63_is_negative() {
    // Half a nanosecond a tick.
    let conversion = TscConversion::new(1 << 30, 31, 0u64.wrapping_sub(1000)).unwrap();
    assert_eq!(conversion.to_nanos(Tsc(5000)), Nanos(1500));
    assert_eq!(conversion.to_tsc(Nanos(1500)), Tsc(5000));
    assert_eq!(TscConversion::new(0, 31, 0), None);
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn conversion_works_both_ways(mult in 1u64 << 28..1 << 31, zero: u64, tsc in 0..1u64 << 62) {
        let conversion = TscConversion::new(mult, 31, zero).unwrap();
        let time = conversion.to_nanos(Tsc(tsc));
        // As perf_event_open(2) has it.
        let (quot, rem) = (tsc >> 31, tsc % (1 << 31));
        prop_assert_eq!(time.0, zero.wrapping_add(quot * mult + ((rem * mult) >> 31)));
        let back = conversion.to_tsc(time);
        prop_assert!(tsc - back.0 <= 8);
        prop_assert_eq!(conversion.to_nanos(back), time);
    }
}
