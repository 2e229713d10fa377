//! The bytes of an input: a file is mapped, and anything else is read as it arrives.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::path::Path;

use bytes::Bytes;

/// What is reserved for bytes that a length field has promised, but that have not arrived.
const MAX_RESERVE: usize = 4 << 20;

pub struct Source {
    /// What has been mapped or read, and not yet taken.
    ahead: Bytes,
    pipe: Option<BufReader<Box<dyn Read + Send>>>,
    position: u64,
}

/// Maps a regular file. Anything else is refused, since opening it could block.
pub fn map_path(path: &Path) -> io::Result<Bytes> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    map(&File::open(path)?)
}

#[expect(unsafe_code, reason = "mapping a file")]
pub fn map(file: &File) -> io::Result<Bytes> {
    // SAFETY: no program can keep others from changing a file. Like every reader that maps its
    // input, this relies on the file being left alone while it runs.
    Ok(Bytes::from_owner(unsafe { memmap2::Mmap::map(file) }?))
}

impl Source {
    pub fn file(mut file: File) -> io::Result<Self> {
        if !file.metadata()?.is_file() {
            return Ok(Self::reader(file));
        }
        let start = file.stream_position()?;
        Ok(Self { position: 0, ..Self::mapped_at(map(&file)?, start) })
    }

    pub fn reader(reader: impl Read + Send + 'static) -> Self {
        Self { ahead: Bytes::new(), pipe: Some(BufReader::new(Box::new(reader))), position: 0 }
    }

    pub fn mapped_at(bytes: Bytes, position: u64) -> Self {
        Self {
            ahead: bytes.slice(position.min(bytes.len() as u64) as usize..),
            pipe: None,
            position,
        }
    }

    /// The number of bytes taken.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next `len` bytes, or fewer at the end, which are left to be taken.
    pub fn peek(&mut self, len: usize) -> io::Result<&[u8]> {
        if let Some(pipe) = self.pipe.as_mut().filter(|_| self.ahead.len() < len) {
            let mut bytes = Vec::with_capacity(len.min(MAX_RESERVE));
            bytes.extend_from_slice(&self.ahead);
            pipe.take((len - bytes.len()) as u64).read_to_end(&mut bytes)?;
            self.ahead = bytes.into();
        }
        Ok(&self.ahead[..len.min(self.ahead.len())])
    }

    /// The next `len` bytes, or fewer at the end.
    pub fn take(&mut self, len: usize) -> io::Result<Bytes> {
        let len = self.peek(len)?.len();
        self.position += len as u64;
        Ok(self.ahead.split_to(len))
    }

    /// Whatever comes next, up to `len` bytes. It waits for no more than one, and is empty at the end.
    pub fn take_some(&mut self, len: usize) -> io::Result<Bytes> {
        if let Some(pipe) = self.pipe.as_mut().filter(|_| self.ahead.is_empty()) {
            let mut bytes = vec![0; len];
            let read = loop {
                match pipe.read(&mut bytes) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    read => break read?,
                }
            };
            self.ahead = Bytes::copy_from_slice(&bytes[..read]);
        }
        self.take(len.min(self.ahead.len()))
    }

    /// All the rest at once. What comes from a pipe is spilled to a temporary file.
    pub fn into_bytes(self) -> io::Result<Bytes> {
        let Some(pipe) = self.pipe else { return Ok(self.ahead) };
        let mut spill = tempfile::tempfile()?;
        io::copy(&mut self.ahead.as_ref().chain(pipe), &mut spill)?;
        map(&spill)
    }
}
