//! perf's event syntax, `intel_pt/cyc,psb_period=3/u`, and the config that it stands for.

use std::str::FromStr;

use itertools::Itertools;

use super::cpus::ranges;
use super::{Pmu, SyntaxError, number};
use crate::hardware::Error;

/// The period that perf prefers, for both MTC and PSB packets.
const PREFERRED_PERIOD: u32 = 3;
/// The bytes between PSBs at `psb_period=0`. Each step doubles them.
const SHORTEST_PSB_PERIOD: u64 = 2048;
/// A snapshot is decoded from its first PSB on, so its ring should hold several.
const PSBS_IN_A_SNAPSHOT: u64 = 4;

/// A PT event in perf's syntax. The default is `intel_pt//u`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EventSpec {
    terms: Vec<(String, u64)>,
    user: bool,
    kernel: bool,
}

impl Default for EventSpec {
    fn default() -> Self {
        Self { terms: Vec::new(), user: true, kernel: false }
    }
}

impl FromStr for EventSpec {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let Some(("intel_pt", terms, modifiers)) = text.split('/').collect_tuple() else {
            return Err(SyntaxError(
                "expected intel_pt/TERMS/MODIFIERS, such as intel_pt/cyc,psb_period=3/u".into(),
            ));
        };
        if let Some(other) = modifiers.chars().find(|modifier| !"uk".contains(*modifier)) {
            return Err(SyntaxError(format!(
                "unknown modifier {other:?}; valid are u (user code) and k (kernel code)"
            )));
        }
        let terms = terms.split(',').map(str::trim).filter(|term| !term.is_empty()).map(|term| {
            let (name, value) = term.split_once('=').unwrap_or((term, "1"));
            let value = number(value)
                .ok_or_else(|| SyntaxError(format!("the value of {name:?} is not a number")))?;
            Ok((name.to_owned(), value))
        });
        let traces = |modifier| modifiers.is_empty() || modifiers.contains(modifier);
        Ok(Self { terms: terms.try_collect()?, user: traces('u'), kernel: traces('k') })
    }
}

/// An event that the PMU accepts.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// `perf_event_attr::config`.
    pub bits: u64,
    /// Whether user code is traced.
    pub user: bool,
    /// Whether kernel code is traced.
    pub kernel: bool,
    /// The value of `mtc_period`.
    pub mtc_period: Option<u8>,
    /// About how many bytes lie between PSBs.
    pub psb_bytes: u64,
}

impl EventSpec {
    /// This event with `term` set, whatever it said before.
    pub(in crate::hardware) fn with(mut self, term: &str, value: u64) -> Self {
        self.terms.push((term.to_owned(), value));
        self
    }

    /// This event with the timing packets that telling threads apart on a CPU takes.
    pub(in crate::hardware) fn timed(self, pmu: &Pmu) -> Self {
        let mtc = pmu.valid("mtc").any(|value| value == 1);
        self.with("tsc", 1).with("mtc", mtc.into())
    }

    /// Lays the terms over perf's defaults. `ring` is the size of a snapshot's ring.
    pub(in crate::hardware) fn resolve(
        &self,
        pmu: &Pmu,
        ring: Option<u64>,
    ) -> Result<Config, Error> {
        let mut bits = 0;
        let defaults = defaults(pmu, ring);
        let chosen = self.terms.iter().map(|(name, value)| (name.as_str(), *value));
        for (name, value) in defaults.into_iter().chain(chosen) {
            match pmu.format.get(name) {
                _ if name == "config" => bits = value,
                Some(field) if value <= field.max => field.set(&mut bits, value),
                Some(_) => return Err(bad_value(pmu, name, value)),
                None => {
                    return Err(Error::Invalid(format!(
                        "intel_pt has no term {name:?}; valid on this CPU are {}",
                        pmu.terms().join(" ")
                    )));
                }
            }
        }
        // Without `pt` the driver turns branches on by itself, and refuses to be told so.
        if let (Some(pt), Some(branch)) = (pmu.format.get("pt"), pmu.format.get("branch"))
            && branch.get(bits) == 1
        {
            pt.set(&mut bits, 1);
        }
        let value = |name| pmu.format.get(name).map_or(0, |field| field.get(bits));
        for name in pmu.format.keys() {
            let unused = name == "mtc_period" && value("mtc") == 0 && value(name) == 0;
            if !unused && !pmu.valid(name).any(|valid| u64::from(valid) == value(name)) {
                return Err(bad_value(pmu, name, value(name)));
            }
        }
        if value("fup_on_ptw") > value("ptw") {
            return Err(Error::Invalid("the term fup_on_ptw needs ptw".into()));
        }
        Ok(Config {
            bits,
            user: self.user,
            kernel: self.kernel,
            mtc_period: pmu.format.get("mtc_period").map(|field| field.get(bits) as u8),
            psb_bytes: SHORTEST_PSB_PERIOD << value("psb_period"),
        })
    }
}

/// perf's default terms, with PSBs closer together where a small ring calls for that.
fn defaults(pmu: &Pmu, ring: Option<u64>) -> Vec<(&'static str, u64)> {
    let near = |term, wanted| {
        let below = pmu.valid(term).take_while(|&period| period <= wanted).last();
        below.or(pmu.valid(term).next()).map_or(0, u64::from)
    };
    let fits = ring.map_or(u32::MAX, |size| {
        (size / (PSBS_IN_A_SNAPSHOT * SHORTEST_PSB_PERIOD)).checked_ilog2().unwrap_or(0)
    });
    let mut terms = vec![
        ("pt", 1),
        ("branch", 1),
        ("tsc", 1),
        ("mtc", near("mtc", 1)),
        ("mtc_period", near("mtc_period", PREFERRED_PERIOD)),
        ("psb_period", near("psb_period", PREFERRED_PERIOD.min(fits))),
    ];
    terms.retain(|(name, _)| pmu.format.contains_key(*name));
    terms
}

fn bad_value(pmu: &Pmu, name: &str, value: u64) -> Error {
    let valid = ranges(pmu.valid(name));
    Error::Invalid(format!("this CPU does not offer {name}={value}; valid values are {valid}"))
}
