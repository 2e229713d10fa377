//! pt-record with the software backend.

use std::io;
use std::process::{Command, ExitStatus};

use anyhow::Result;
use ptpipe_collector::software::{self, Error};
use ptpipe_collector::{Record, Sink, Snapshot};

use crate::cli::note;

/// Records until the command and its descendants have ended.
pub fn record(
    command: Command,
    snapshot: Option<Snapshot>,
    sink: &mut dyn Sink,
) -> Result<ExitStatus> {
    let program = command.get_program().to_owned();
    software::record(command, snapshot.as_ref(), &mut Announcing(sink)).map_err(|error| match error
    {
        Error::Start(cause) => {
            anyhow::Error::new(cause).context(format!("cannot run {}", program.display()))
        }
        Error::Sink(cause) => anyhow::Error::new(cause).context("cannot write the recording"),
        other => other.into(),
    })
}

/// Says that recording is in software, once it has really begun.
struct Announcing<'a>(&'a mut dyn Sink);

impl Sink for Announcing<'_> {
    fn record(&mut self, record: Record<'_>) -> io::Result<()> {
        if matches!(record, Record::Setup(_)) {
            note::<super::Record>(
                "recording in software: the flow is exact, but times are distorted",
            );
        }
        self.0.record(record)
    }
}
