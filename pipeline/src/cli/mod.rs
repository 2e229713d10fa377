//! The command lines. Each binary is one call of [`main`].

mod convert;
mod decode;
mod dump;
mod formats;
mod input;
mod output;
mod progress;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod record;
mod stage;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::text::printable;
pub use convert::Convert;
pub use decode::Decode;
pub use dump::Dump;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
pub use record::Record;
pub use stage::{Correlate, Split};

/// A binary's arguments, and what it does with them.
pub trait Command: clap::Parser {
    /// A [`UsageError`] exits with 2, and any other error with 1.
    fn run(self) -> Result<ExitCode>;
}

/// Arguments that parse, but that make no sense together or in this terminal.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);

/// Runs a command with the process's arguments, and turns its errors into messages and a status.
pub fn main<C: Command>() -> ExitCode {
    C::parse().run().unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        note::<C>(&format!("error: {error:#}"));
        ExitCode::from(if error.is::<UsageError>() { 2 } else { 1 })
    })
}

/// Whether the reader of our output has had enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Writes a line to stderr at once, so that those of a pipeline's stages do not mix.
fn note<C: Command>(message: &str) {
    _ = io::stderr()
        .write_all(format!("{}: {}\n", C::command().get_name(), printable(message)).as_bytes());
}

/// A number of bytes. As in perf, `K`, `M` and `G` are powers of 1024.
fn size(text: &str) -> Result<u64, &'static str> {
    let binary = if text.to_uppercase().ends_with(['K', 'M', 'G']) { "iB" } else { "" };
    match format!("{text}{binary}").parse() {
        Ok(bytesize::ByteSize(size @ 1..=0x100_0000_0000)) => Ok(size),
        _ => Err("expected a size from 1 byte to 1024G, such as 4096, 64K or 4M"),
    }
}
