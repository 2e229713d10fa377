//! Inputs: each kind of file, read as frames.

pub mod bundle;
mod hints;
mod limits;
mod merge;
pub mod perf;
pub mod perfetto;
mod raw;
mod source;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use ptpipe_decoder::packet::PSB;

use crate::Recording;
use crate::frame::{self, Frame};
pub use hints::{Hints, InputKind, Placement};
use limits::MAX_DESCRIPTION_LEN;
pub use source::{Source, map, map_path};

/// Keeps frames of sideband well below the format's limit.
pub const SIDEBAND_PER_FRAME: usize = 4096;
/// Enough to get past the white space before a bundle's opening brace.
const SNIFF_LEN: usize = 16;

impl Recording {
    /// Opens frames, a perf.data, an LLDB bundle, a Perfetto trace or raw PT.
    /// `None` stands for standard input.
    pub fn open(path: Option<&Path>, hints: &Hints) -> Result<Self> {
        let Some(path) = path else {
            let stdin = crate::stdio::file(std::io::stdin()).and_then(Source::file)?;
            return read(stdin, None, hints).context("standard input");
        };
        let open = || {
            if !path.is_dir() {
                return read(Source::file(File::open(path)?)?, Some(path), hints);
            }
            let files = [bundle::FILE_NAME, perf::FILE_NAME].map(|name| path.join(name));
            let file = files.iter().find(|file| file.is_file()).context(
                "it is a directory, and has no trace.json (as a bundle has) or data (as perf's has)",
            )?;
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
    let extension = path.and_then(Path::extension);
    let by_extension = extension.and_then(InputKind::of_extension);
    let recording = match hints.kind {
        _ if start.is_empty() => bail!("the input is empty"),
        Some(InputKind::Raw) => raw::read(source),
        Some(InputKind::Perfetto) => perfetto::read(&source.into_bytes()?)?,
        _ if resembles_frames(start) => {
            let (header, frames) = frame::Reader::new(source)?;
            Recording::new(header, frames)
        }
        _ if start.starts_with(perf::MAGIC) => {
            let in_folder = path.filter(|path| path.ends_with(perf::FILE_NAME));
            let kcore = in_folder.map(|path| path.with_file_name(perf::KCORE_FOLDER));
            let kcore = kcore.as_deref().filter(|folder| folder.is_dir());
            perf::read(
                &source.into_bytes()?,
                perf::Places { symfs: hints.symfs.as_deref(), kcore },
            )?
        }
        _ if by_extension == Some(InputKind::Perfetto) => perfetto::read(&source.into_bytes()?)?,
        _ if start.starts_with(&PSB) => raw::read(source),
        _ if bundle::could_start(start) || extension == Some("json".as_ref()) => {
            let folder = path.and_then(Path::parent).unwrap_or(Path::new(""));
            let json = source.take(MAX_DESCRIPTION_LEN + 1)?;
            ensure!(
                json.len() <= MAX_DESCRIPTION_LEN,
                "the bundle's description is longer than the limit of {} MiB",
                MAX_DESCRIPTION_LEN >> 20
            );
            bundle::read(&json, folder, hints.symfs.as_deref())?
        }
        _ if by_extension == Some(InputKind::Raw) || hints.names_code() => raw::read(source),
        _ => bail!(
            "not a kind of input that ptpipe reads: expected frames, a perf.data, an LLDB bundle \
             or raw PT (for raw PT that starts with no PSB, give --from raw; for a Perfetto trace, \
             --from perfetto)"
        ),
    };
    hints.apply(limits::enforce(recording))
}

/// Frames with a damaged magic must not pass for raw PT, which can hold any bytes.
fn resembles_frames(start: &[u8]) -> bool {
    let matches = start.iter().zip(frame::MAGIC).filter(|(a, b)| a == b).count();
    frame::MAGIC.starts_with(start)
        || start.starts_with(&frame::MAGIC[..4])
        || matches > frame::MAGIC.len() / 2
}

/// Sideband as frames.
pub fn sideband_frames(
    sideband: Vec<ptpipe_decoder::sideband::Sideband>,
) -> impl Iterator<Item = Frame> {
    let mut rest = sideband.into_iter();
    std::iter::from_fn(move || {
        let changes: Vec<_> = rest.by_ref().take(SIDEBAND_PER_FRAME).collect();
        (!changes.is_empty()).then_some(Frame::Sideband(changes))
    })
}
