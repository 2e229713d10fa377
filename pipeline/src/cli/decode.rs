//! pt-decode.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::input::Input;
use super::output::Output;
use super::{Command, UsageError, note};
use crate::Recording;
use crate::decode::{Ledger, Options};
use crate::report::{self, Ips, Profile};

/// Reconstruct the instruction flow of an Intel PT recording, and report on it
#[derive(Debug, clap::Parser)]
#[command(name = "pt-decode", version)]
pub struct Decode {
    /// The report
    #[arg(short, long, default_value = "summary")]
    format: Format,
    /// Write the report as JSON
    #[arg(long)]
    json: bool,
    /// Write the report to this file [default: stdout]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Print each stage's time on stderr
    #[arg(long)]
    timings: bool,
    #[command(flatten)]
    input: Input,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    /// What the recording holds, by thread, and its hottest functions
    Summary,
    /// The address of every instruction, one a line
    Ips,
    /// The exact number of instructions in each function
    Profile,
}

impl Command for Decode {
    fn run(self) -> Result<ExitCode> {
        ensure!(
            !(self.json && self.format == Format::Ips),
            UsageError("--format ips has no JSON form".into())
        );
        let recording = self.input.open()?;
        let timings = recording.timings.clone();
        let output = Output::create(self.output.as_deref())?;
        let outcome = self.report(recording, &output.file).and_then(|ledger| self.check(&ledger));
        output.conclude(outcome)?;
        for (stage, time) in timings.stages().into_iter().filter(|_| self.timings) {
            note::<Self>(&format!("{stage:<10}{:10.3} ms", time.as_secs_f64() * 1e3));
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Decode {
    fn report(&self, recording: Recording, out: &File) -> Result<Ledger> {
        if self.format == Format::Ips {
            return recording.follow(&self.options, &mut Ips::new(out, io::stderr()));
        }
        let timings = recording.timings.clone();
        let (ledger, profile) = recording.count::<Profile>(&self.options)?;
        let out = &mut BufWriter::new(out);
        timings.measure("report", || match (self.format, self.json) {
            (Format::Profile, false) => profile.write(&ledger.images, out),
            (Format::Profile, true) => profile.write_json(&ledger.images, out),
            (_, false) => report::write_summary(&ledger, &profile, out),
            (_, true) => report::write_summary_json(&ledger, &profile, out),
        })?;
        out.flush()?;
        Ok(ledger)
    }

    /// Says what the report itself does not.
    fn check(&self, ledger: &Ledger) -> Result<()> {
        if let (Format::Profile, gaps @ 1..) = (self.format, ledger.total().gap_count()) {
            note::<Self>(&format!(
                "the counts leave out the flow in {gaps} gap(s), which the summary explains"
            ));
        }
        if let (Format::Profile | Format::Ips, bytes @ 1..) =
            (self.format, ledger.unattributed_bytes)
        {
            note::<Self>(&format!(
                "{bytes} bytes of trace have no known thread, and were not decoded"
            ));
        }
        ledger.ending.result()?;
        let narrowed = !self.options.tid.is_empty() || !self.options.pid.is_empty();
        ensure!(
            !narrowed || ledger.threads().next().is_some(),
            "no traced thread has that --tid or --pid; the summary lists them"
        );
        Ok(())
    }
}
