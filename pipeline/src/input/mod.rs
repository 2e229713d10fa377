//! Inputs: each kind of file, read as frames.

pub mod bundle;
mod hints;
mod merge;
pub mod perf;
mod raw;
mod source;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail};
use ptpipe_decoder::packet::PSB;

use crate::Recording;
use crate::frame::{self, Frame};
pub use hints::{Hints, InputKind, Placement};
pub use source::{Source, map, map_path};

/// Keeps frames of sideband well below the format's limit.
pub const SIDEBAND_PER_FRAME: usize = 4096;
/// Enough to get past the white space before a bundle's opening brace.
const SNIFF_LEN: usize = 16;

impl Recording {
    /// Opens frames, a perf.data, an LLDB bundle or raw PT. `None` stands for standard input.
    pub fn open(path: Option<&Path>, hints: &Hints) -> Result<Self> {
        let Some(path) = path else {
            let stdin = crate::stdio::file(std::io::stdin()).and_then(Source::file)?;
            return read(stdin, None, hints).context("standard input");
        };
        let open = || {
            let file = if path.is_dir() { &path.join(bundle::FILE_NAME) } else { path };
            if path.is_dir() && !file.exists() {
                bail!("it is a directory, and has no {}", bundle::FILE_NAME);
            }
            read(Source::file(File::open(file)?)?, Some(file), hints)
        };
        open().with_context(|| path.display().to_string())
    }

    /// As [`Recording::open`], from any reader. A bundle's paths are relative to the working directory.
    pub fn read(reader: impl Read + Send + 'static, hints: &Hints) -> Result<Self> {
        read(Source::reader(reader), None, hints)
    }
}

fn read(mut source: Source, path: Option<&Path>, hints: &Hints) -> Result<Recording> {
    let start = source.peek(SNIFF_LEN)?;
    let by_extension = path.and_then(Path::extension).and_then(InputKind::of_extension);
    let recording = match hints.kind {
        _ if start.is_empty() => bail!("the input is empty"),
        Some(InputKind::Raw) => raw::read(source),
        _ if start.starts_with(frame::MAGIC) || frame::MAGIC.starts_with(start) => {
            let (header, frames) = frame::Reader::new(source)?;
            Recording::new(header, frames)
        }
        _ if start.starts_with(perf::MAGIC) => perf::read(&source.into_bytes()?)?,
        _ if start.starts_with(&PSB) => raw::read(source),
        _ if bundle::could_start(start) => {
            let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));
            bundle::read(&source.into_bytes()?, folder, hints.symfs.as_deref())?
        }
        _ if by_extension == Some(InputKind::Raw) || hints.names_code() => raw::read(source),
        _ => bail!(
            "not a kind of input that ptpipe reads: expected frames, a perf.data, an LLDB bundle \
             or raw PT (for raw PT that starts with no PSB, give --from raw)"
        ),
    };
    hints.apply(recording)
}

/// Sideband as frames.
fn sideband_frames(
    sideband: Vec<ptpipe_decoder::sideband::Sideband>,
) -> impl Iterator<Item = Frame> {
    let mut rest = sideband.into_iter();
    std::iter::from_fn(move || {
        let changes: Vec<_> = rest.by_ref().take(SIDEBAND_PER_FRAME).collect();
        (!changes.is_empty()).then_some(Frame::Sideband(changes))
    })
}
