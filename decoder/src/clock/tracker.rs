//! Time from TSC, TMA, MTC, CBR and CYC packets.

use std::num::{NonZeroU8, NonZeroU32};

use minicbor::{Decode, Encode};

use super::Tsc;
use crate::packet::Packet;

/// What timing packets do not say themselves. A packet whose parameters are missing is ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct ClockConfig {
    /// MTCFreq: an MTC comes every 2^n ticks of the crystal clock.
    #[n(0)]
    pub mtc_period: Option<u8>,
    /// TSC ticks to crystal ticks: EBX and EAX of CPUID leaf 0x15.
    #[n(1)]
    pub tsc_to_ctc: Option<(NonZeroU32, NonZeroU32)>,
    /// The maximum non-turbo ratio, at which a core cycle is a TSC tick.
    #[n(2)]
    pub nominal_ratio: Option<NonZeroU8>,
    /// Any time near the trace. It supplies the top byte, which TSC packets lack.
    #[n(3)]
    pub reference: Tsc,
}

impl ClockConfig {
    /// The time nearest to the reference whose low 56 bits are `low`.
    pub fn widen(&self, low: u64) -> Tsc {
        let distance = (low.wrapping_sub(self.reference.0) << 8) as i64 >> 8;
        Tsc(self.reference.0.checked_add_signed(distance).unwrap_or(low))
    }
}

/// Follows the timing packets of one stream. Its time never goes back.
#[derive(Clone, Debug)]
pub struct Clock {
    config: ClockConfig,
    now: Option<Tsc>,
    /// The time of the last TSC or MTC packet, from which cycles count.
    base: u64,
    crystal: Option<Crystal>,
    cycles: Cycles,
}

/// The crystal clock, tied to the TSC by a TMA.
#[derive(Clone, Copy, Debug)]
struct Crystal {
    /// The TSC at the crystal tick that the TMA named.
    origin: u64,
    ticks_since_origin: u64,
    /// The crystal clock's last known value, of which the low `known_bits` are valid.
    value: u64,
    known_bits: u32,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cycles {
    /// TSC ticks a cycle, with [`RATE_SHIFT`] fractional bits.
    rate: Option<u64>,
    ratio: u8,
    /// Ticks since `base`, with [`RATE_SHIFT`] fractional bits.
    elapsed: u128,
    /// Cycles since `base`, while they can calibrate the rate: at one frequency, with none lost.
    counted: Option<u64>,
}

const RATE_SHIFT: u32 = 24;

impl Clock {
    /// A clock that does not know the time yet.
    pub fn new(config: ClockConfig) -> Self {
        Self { config, now: None, base: 0, crystal: None, cycles: Cycles::default() }
    }

    /// The latest time that the packets so far vouch for.
    pub fn now(&self) -> Option<Tsc> {
        self.now
    }

    /// Takes in the next packet. Returns the time if it was a TSC or an MTC that gave one.
    #[inline(always)]
    pub fn update(&mut self, packet: &Packet) -> Option<Tsc> {
        let exact = match *packet {
            Packet::Tsc(low) => {
                self.crystal = None;
                self.config.widen(low).0
            }
            Packet::Mtc(ctc) => self.mtc(ctc)?,
            Packet::Tma { ctc, fast_counter } if self.now.is_some() => {
                let origin = self.base.saturating_sub(fast_counter.into());
                let value = ctc.into();
                self.crystal =
                    Some(Crystal { origin, ticks_since_origin: 0, value, known_bits: 16 });
                return None;
            }
            Packet::Cyc(cycles) => {
                self.cyc(cycles);
                return None;
            }
            Packet::Cbr(ratio) if ratio != self.cycles.ratio && ratio != 0 => {
                self.cbr(ratio);
                return None;
            }
            Packet::Ovf => {
                self.cycles.counted = None;
                return None;
            }
            _ => return None,
        };
        self.base = exact;
        self.cycles.elapsed = 0;
        // A CYC is only sure to come with an MTC, so only MTCs bound a count of cycles.
        self.cycles.counted = matches!(packet, Packet::Mtc(_)).then_some(0);
        self.now = self.now.max(Some(Tsc(exact)));
        self.now
    }

    fn mtc(&mut self, ctc: u8) -> Option<u64> {
        let period = u32::from(self.config.mtc_period? % 16);
        let crystal = self.crystal.as_mut()?;
        // With a period above 8, an MTC has bits that the TMA before it lacks.
        let value = u64::from(ctc) << period;
        let ticks = value.wrapping_sub(crystal.value) % (1 << crystal.known_bits.min(period + 8));
        crystal.ticks_since_origin += ticks;
        (crystal.value, crystal.known_bits) = (value, period + 8);
        let time = self.crystal_time(0)?;
        if let (None, Some(cycles @ 1..), true) =
            (self.config.nominal_ratio, self.cycles.counted, ticks == 1 << period)
        {
            self.cycles.rate = Some((time.saturating_sub(self.base) << RATE_SHIFT) / cycles);
        }
        Some(time)
    }

    /// The TSC, `ahead` crystal ticks after the last known one.
    fn crystal_time(&self, ahead: u64) -> Option<u64> {
        let (crystal, (tsc, ctc)) = (self.crystal?, self.config.tsc_to_ctc?);
        let ticks = (crystal.ticks_since_origin + ahead).saturating_mul(tsc.get().into());
        Some(crystal.origin.saturating_add(ticks / u64::from(ctc.get())))
    }

    fn cyc(&mut self, cycles: u64) {
        self.cycles.counted = self.cycles.counted.map(|counted| counted.saturating_add(cycles));
        let (Some(rate), Some(now)) = (self.cycles.rate, self.now) else { return };
        self.cycles.elapsed =
            self.cycles.elapsed.saturating_add(u128::from(cycles) * u128::from(rate));
        let elapsed = u64::try_from(self.cycles.elapsed >> RATE_SHIFT).unwrap_or(u64::MAX);
        // Cycles only estimate time. The next MTC would have come first if its time had passed.
        let estimate = self.base.saturating_add(elapsed).min(self.next_mtc().unwrap_or(u64::MAX));
        self.now = Some(now.max(Tsc(estimate)));
    }

    fn next_mtc(&self) -> Option<u64> {
        let period = 1 << (self.config.mtc_period? % 16);
        self.crystal_time(period - self.crystal?.value % period)
    }

    fn cbr(&mut self, ratio: u8) {
        let nominal = self.config.nominal_ratio.map(|ratio| u64::from(ratio.get()) << RATE_SHIFT);
        let Cycles { rate, ratio: old_ratio, .. } = self.cycles;
        let calibrated =
            rate.filter(|_| old_ratio != 0).map(|r| r.saturating_mul(old_ratio.into()));
        self.cycles.rate = nominal.or(calibrated).map(|rate| rate / u64::from(ratio));
        (self.cycles.ratio, self.cycles.counted) = (ratio, None);
    }
}
