//! `pt-record --check`.

use std::io::{self, Write};
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;
use ptpipe_collector::hardware::{Finding, Machine};
use ptpipe_collector::{Record, Sink, software};

/// Prints what works. It fails if the backend that would be used cannot record.
pub fn report(machine: &Machine, in_software: bool) -> Result<ExitCode> {
    let mut findings = machine.check();
    let hardware_works = findings[..2].iter().all(|finding| finding.outcome.is_ok());
    let software = try_software();
    let works = if in_software { software.is_ok() } else { hardware_works };
    findings.push(Finding { subject: "software recorder", outcome: software });

    let mut out = io::stdout().lock();
    for Finding { subject, outcome } in findings {
        let (mark, text) = outcome.map_or_else(|why| ("no", why), |what| ("yes", what));
        writeln!(out, "{subject:<18} {mark:<4} {text}")?;
    }
    let verb = if works { "records" } else { "cannot record" };
    writeln!(
        out,
        "\npt-record {verb} {}.",
        if in_software { "in software" } else { "with the hardware" }
    )?;
    Ok(if works { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn try_software() -> Result<String, String> {
    struct Nowhere;
    impl Sink for Nowhere {
        fn record(&mut self, _: Record<'_>) -> io::Result<()> {
            Ok(())
        }
    }
    let mut command = Command::new("/proc/self/exe");
    command.arg("--version").stdout(Stdio::null()).stderr(Stdio::null());
    let outcome = software::record(command, None, &mut Nowhere);
    outcome.map(|_| "for commands that it launches".into()).map_err(|error| error.to_string())
}
