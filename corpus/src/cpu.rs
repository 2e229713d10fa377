//! A CPU's clock, and the packets that come with time.

use std::num::{NonZeroU8, NonZeroU32};

use ptpipe_decoder::clock::{ClockConfig, Tsc};
use ptpipe_decoder::encoder::Encoder;
use ptpipe_decoder::packet::Packet;

use crate::Scenario;

/// The TSC when the simulation starts. It needs more than a TSC packet's 56 bits.
pub(crate) const EPOCH: u64 = 100 << 56;
const TICKS_PER_CRYSTAL_TICK: u64 = 100;
const MTC_PERIOD: u8 = 3;
const TICKS_PER_MTC: u64 = TICKS_PER_CRYSTAL_TICK << MTC_PERIOD;
const RATIO: u8 = 24;

/// The timing packets of a trace, each kind with those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timing {
    /// None.
    None,
    /// A TSC in each PSB+, and when a thread is switched in.
    Tsc,
    /// MTC too, as perf has it by default.
    Mtc,
    /// CYC too.
    Cyc,
}

pub(crate) fn clock_config() -> ClockConfig {
    ClockConfig {
        mtc_period: Some(MTC_PERIOD),
        tsc_to_ctc: NonZeroU32::new(TICKS_PER_CRYSTAL_TICK as u32).zip(NonZeroU32::new(1)),
        nominal_ratio: NonZeroU8::new(RATIO),
        reference: Tsc(EPOCH),
    }
}

/// A core cycle takes one TSC tick.
pub(crate) struct Cpu {
    pub encoder: Encoder,
    pub now: u64,
    /// Now and then, the time and the trace offset.
    pub progress: Vec<(Tsc, usize)>,
    scenario: Scenario,
    /// The time and the trace offset of the last timing packet.
    timed: (u64, u64),
}

impl Cpu {
    pub fn new(scenario: Scenario) -> Self {
        let mut cpu = Self {
            encoder: Encoder::default(),
            now: EPOCH,
            progress: Vec::new(),
            scenario,
            timed: (EPOCH, 0),
        };
        cpu.psb(None);
        cpu
    }

    pub fn call(&mut self, return_address: u64) {
        if self.scenario.return_compression {
            self.encoder.call(return_address);
        }
    }

    /// Lets time pass, with the instruction at `ip` next if tracing is on.
    pub fn pass(&mut self, ticks: u64, ip: Option<u64>) {
        let end = self.now + ticks;
        while self.scenario.timing >= Timing::Mtc
            && (self.now + 1).next_multiple_of(TICKS_PER_MTC) <= end
        {
            self.now = (self.now + 1).next_multiple_of(TICKS_PER_MTC);
            self.cyc();
            self.encoder.packet(Packet::Mtc((self.now / TICKS_PER_MTC) as u8));
        }
        self.now = end;
        if self.scenario.keep_truth
            && self.progress.last().is_none_or(|(last, _)| last.0 + 300 < end)
        {
            self.progress.push((Tsc(end), self.encoder.offset() as usize));
        }
        if self.encoder.since_psb() >= self.scenario.psb_period {
            self.psb(ip);
        } else if self.encoder.offset() != self.timed.1 {
            self.cyc();
        }
    }

    /// The timestamp of tracing being restarted.
    pub fn restart(&mut self) {
        self.timestamp().into_iter().for_each(|packet| self.encoder.packet(packet));
    }

    fn psb(&mut self, ip: Option<u64>) {
        let timestamp = self.timestamp();
        self.encoder.psb_with(&timestamp, ip);
    }

    fn timestamp(&mut self) -> Vec<Packet> {
        self.timed.0 = self.now;
        let (ctc, fast_counter) = (
            (self.now / TICKS_PER_CRYSTAL_TICK) as u16,
            (self.now % TICKS_PER_CRYSTAL_TICK) as u16,
        );
        match self.scenario.timing {
            Timing::None => Vec::new(),
            Timing::Tsc => vec![Packet::Tsc(self.now), Packet::Cbr(RATIO)],
            _ => vec![Packet::Tsc(self.now), Packet::Tma { ctc, fast_counter }, Packet::Cbr(RATIO)],
        }
    }

    fn cyc(&mut self) {
        if self.scenario.timing == Timing::Cyc {
            self.encoder.packet(Packet::Cyc(self.now - self.timed.0));
            self.timed = (self.now, self.encoder.offset());
        }
    }
}
