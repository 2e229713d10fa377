//! The arguments that every reader takes.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::UsageError;
use crate::{Hints, Recording};

#[derive(Debug, clap::Args)]
pub struct Input {
    /// Frames, a perf.data, an LLDB bundle (trace.json or its folder) or raw PT [default: stdin]
    #[arg(value_name = "INPUT")]
    path: Option<PathBuf>,
    #[command(flatten)]
    hints: Hints,
}

impl Input {
    pub fn open(&self) -> Result<Recording> {
        let path = self.path.as_deref().filter(|&path| path != Path::new("-"));
        let usage = "no input: name a recording, or pipe one in (see --help)";
        ensure!(path.is_some() || !std::io::stdin().is_terminal(), UsageError(usage.into()));
        Recording::open(path, &self.hints)
    }
}
