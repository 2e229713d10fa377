//! Lists of CPUs, as sysfs and `perf -C` write them.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use itertools::Itertools;
use ptpipe_decoder::ids::CpuId;

use super::SyntaxError;

/// The most CPUs that Linux runs on x86-64.
const MAX_CPUS: u32 = 8192;

/// A set of CPUs, written like `0,2,4-7`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(BTreeSet<CpuId>);

impl CpuList {
    /// The CPUs, in order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = CpuId> + '_ {
        self.0.iter().copied()
    }

    /// Whether `cpu` is one of them.
    pub fn contains(&self, cpu: CpuId) -> bool {
        self.0.contains(&cpu)
    }
}

impl FromStr for CpuList {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        let mut cpus = BTreeSet::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse(), last.parse()) {
                (Ok(first), Ok(last)) if first <= last && last < MAX_CPUS => {
                    cpus.extend((first..=last).map(CpuId));
                }
                _ => {
                    return Err(SyntaxError(format!(
                        "expected CPU numbers below {MAX_CPUS}, such as 0,2,4-7"
                    )));
                }
            }
        }
        Ok(Self(cpus))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&ranges(self.iter().map(|cpu| cpu.0)))
    }
}

/// Ascending numbers, written like `0,2,4-7`.
pub(super) fn ranges(numbers: impl Iterator<Item = u32>) -> String {
    numbers
        .map(|number| (number, number))
        .coalesce(|a, b| if a.1 + 1 == b.0 { Ok((a.0, b.1)) } else { Err((a, b)) })
        .map(|(a, b)| if a == b { a.to_string() } else { format!("{a}-{b}") })
        .join(",")
}
