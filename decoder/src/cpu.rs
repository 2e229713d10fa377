//! The CPU that wrote a trace.

use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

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
