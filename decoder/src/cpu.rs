//! The CPU that wrote a trace, and its errata.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use crate::setup::{Producer, Setup};

/// An Intel CPU, as CPUID's display family, model and stepping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct CpuModel {
    /// The family.
    #[n(0)]
    pub family: u32,
    /// The model.
    #[n(1)]
    pub model: u32,
    /// The stepping.
    #[n(2)]
    pub stepping: u32,
}

/// Text that is not `FAMILY/MODEL[/STEPPING]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected FAMILY/MODEL[/STEPPING] in decimal, such as 6/85/7")]
pub struct ParseCpuError;

impl FromStr for CpuModel {
    type Err = ParseCpuError;

    fn from_str(text: &str) -> Result<Self, ParseCpuError> {
        let numbers: Result<Vec<u32>, _> = text.split('/').map(str::parse).collect();
        match numbers.as_deref() {
            Ok(&[family, model]) => Ok(Self { family, model, stepping: 0 }),
            Ok(&[family, model, stepping]) => Ok(Self { family, model, stepping }),
            _ => Err(ParseCpuError),
        }
    }
}

impl fmt::Display for CpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", self.family, self.model, self.stepping)
    }
}

/// The ways of a CPU that change what its packets mean.
///
/// Other errata cannot be mistaken for a correct trace, so they are allowed for on every CPU:
/// BDM70 and APL12 (a needless FUP before TIP.PGE), SKD010 (no FUP after OVF), APL11 (TIP.PGD after
/// OVF), SKL014 (no IP on leaving a filter range) and SKL168 (a CYC dropped before PSB).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quirks {
    /// A TIP may come after the TNT that holds the branches following it.
    pub defers_tips: bool,
    /// The branch just before a transaction aborts may have the wrong target.
    pub bdm64: bool,
    /// An OVF may take the place of a CYC's second byte.
    pub skd007: bool,
    /// A VM entry that ends tracing sends a FUP, as if it had not run.
    pub skd022: bool,
    /// In a guest, a TMA may be corrupt and one byte too long.
    pub skz84: bool,
}

impl Quirks {
    pub fn of(setup: &Setup) -> Self {
        let none = Self::default();
        let core = Self { skd022: true, ..none };
        if setup.producer == Producer::Software {
            return none;
        }
        match setup.cpu.map(|cpu| (cpu.family, cpu.model)) {
            // Broadwell
            Some((6, 61 | 71 | 79 | 86)) => Self { bdm64: true, ..none },
            // Skylake to Comet Lake
            Some((6, 78 | 94 | 142 | 158 | 165 | 166)) => Self { skd007: true, ..core },
            // Xeons from Skylake on
            Some((6, 85 | 106 | 108 | 143 | 173 | 174 | 207) | (19, 1)) => {
                Self { skz84: true, ..core }
            }
            // Cannon Lake to Rocket Lake
            Some((6, 102 | 125 | 126 | 140 | 141 | 167 | 168)) => core,
            // Hybrids, which include Atom cores
            Some((
                6,
                151 | 154 | 170 | 172 | 181 | 183 | 186 | 189 | 191 | 197 | 198 | 204 | 213,
            ))
            | Some((18, 1 | 3)) => Self { defers_tips: true, ..core },
            _ => Self { defers_tips: true, ..none },
        }
    }
}
