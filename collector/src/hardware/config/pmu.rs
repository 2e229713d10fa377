//! The `intel_pt` PMU, as sysfs describes it.

use std::collections::BTreeMap;
use std::num::{NonZeroU8, NonZeroU32};
use std::path::Path;
use std::{fs, io};

use super::cpus::ranges;

/// A field of `perf_event_attr::config`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    shift: u32,
    /// Its largest value.
    pub max: u64,
}

impl Field {
    /// From `config:14-17` or `config:9`.
    fn parse(text: &str) -> Option<Self> {
        let bits = text.strip_prefix("config:")?;
        let (low, high) = bits.split_once('-').unwrap_or((bits, bits));
        let (low, high): (u32, u32) = (low.parse().ok()?, high.parse().ok()?);
        (low <= high && high < 64).then(|| Self { shift: low, max: u64::MAX >> (63 - high + low) })
    }

    pub fn get(self, config: u64) -> u64 {
        (config >> self.shift) & self.max
    }

    pub fn set(self, config: &mut u64, value: u64) {
        *config = *config & !(self.max << self.shift) | value << self.shift;
    }
}

/// The PMU's type, the layout of its config, and its capabilities.
#[derive(Clone, Debug)]
pub struct Pmu {
    /// The `type` of its events.
    pub kind: u32,
    /// TSC ticks to crystal ticks.
    pub tsc_to_ctc: Option<(NonZeroU32, NonZeroU32)>,
    /// The maximum non-turbo ratio.
    pub nominal_ratio: Option<NonZeroU8>,
    pub(super) format: BTreeMap<String, Field>,
    caps: BTreeMap<String, u64>,
}

impl Pmu {
    /// Reads the PMU's directory.
    pub fn read(dir: &Path) -> io::Result<Self> {
        let text = |name| fs::read_to_string(dir.join(name)).unwrap_or_default();
        Ok(Self {
            kind: fs::read_to_string(dir.join("type"))?.trim().parse().map_err(io::Error::other)?,
            tsc_to_ctc: (text("tsc_art_ratio").trim().split_once(':'))
                .and_then(|(tsc, ctc)| tsc.parse().ok().zip(ctc.parse().ok())),
            nominal_ratio: text("max_nonturbo_ratio").trim().parse().ok(),
            format: table(&dir.join("format"), Field::parse)?,
            caps: table(&dir.join("caps"), |text| u64::from_str_radix(text, 16).ok())?,
        })
    }

    /// How many address filters the CPU has.
    pub fn address_ranges(&self) -> usize {
        self.cap("num_address_ranges") as usize
    }

    /// The terms that this CPU can set, with their values unless they are plain flags.
    pub fn terms(&self) -> impl Iterator<Item = String> + '_ {
        self.format.iter().filter(|(name, _)| self.valid(name).any(|value| value > 0)).map(
            |(name, field)| match field.max {
                1 => name.clone(),
                _ => format!("{name}={}", ranges(self.valid(name))),
            },
        )
    }

    /// The values that the driver accepts for a term, in order. See its `pt_event_valid`.
    pub(super) fn valid(&self, term: &str) -> impl Iterator<Item = u32> + use<> {
        let (needs, values) = match term {
            "cyc" => ("psb_cyc", 0b11),
            "cyc_thresh" => ("psb_cyc", self.cap("cycle_thresholds") | 1),
            "psb_period" => ("psb_cyc", self.cap("psb_periods") | 1),
            "mtc" => ("mtc", 0b11),
            "mtc_period" => ("mtc", self.cap("mtc_periods")),
            "ptw" | "fup_on_ptw" => ("ptwrite", 0b11),
            "pwr_evt" => ("power_event_trace", 0b11),
            "event" => ("event_trace", 0b11),
            "notnt" => ("tnt_disable", 0b11),
            _ => ("", u64::MAX),
        };
        let values = if needs.is_empty() || self.cap(needs) != 0 { values } else { 1 };
        let max = self.format.get(term).map_or(0, |field| field.max.min(63));
        (0..=max as u32).filter(move |value| values >> value & 1 != 0)
    }

    fn cap(&self, name: &str) -> u64 {
        self.caps.get(name).copied().unwrap_or(0)
    }
}

/// The files of `dir` that `parse` understands, by name.
fn table<T>(dir: &Path, parse: impl Fn(&str) -> Option<T>) -> io::Result<BTreeMap<String, T>> {
    let mut table = BTreeMap::new();
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if let Some(value) = parse(fs::read_to_string(entry.path())?.trim()) {
            table.insert(entry.file_name().to_string_lossy().into_owned(), value);
        }
    }
    Ok(table)
}
