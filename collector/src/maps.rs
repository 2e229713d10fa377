//! The executable mappings of a process.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use ptpipe_decoder::ids::Pid;

/// One executable mapping.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub addresses: Range<u64>,
    /// The file offset of the first address.
    pub offset: u64,
    /// Whether its bytes can change without a system call: it is writable, or shared.
    pub mutable: bool,
    /// Zero if no file is behind it.
    pub inode: u64,
    /// The file, a label such as `[vdso]`, or nothing.
    pub path: Vec<u8>,
}

/// A process's `/proc/PID/maps`. It stays readable if the process changes its credentials, and
/// goes stale at exec.
#[derive(Debug)]
pub struct Maps(File);

impl Maps {
    pub fn open(pid: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/maps")).map(Self)
    }

    /// The executable mappings now, by address.
    pub fn executable(&mut self) -> io::Result<Vec<Region>> {
        let mut text = Vec::new();
        self.0.rewind()?;
        self.0.read_to_end(&mut text)?;
        Ok(text.split(|&byte| byte == b'\n').filter_map(Region::parse).collect())
    }
}

impl Region {
    /// Works on bytes, because a path need not be UTF-8. `None` unless the line is executable.
    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let permissions = field().filter(|permissions| permissions.contains('x'))?;
        let (offset, _device, inode) = (field()?, field()?, field()?);
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            offset: hex(offset)?,
            mutable: permissions.contains(['w', 's']),
            inode: inode.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start().to_vec(),
        })
    }

    /// The mapped file, unless it has been deleted or replaced since `pid` mapped it.
    pub fn open(&self, pid: Pid) -> Option<File> {
        let path = Path::new(OsStr::from_bytes(&self.path));
        // The path of a process in another mount namespace starts at its own root.
        let inside = PathBuf::from(format!("/proc/{pid}/root")).join(path.strip_prefix("/").ok()?);
        let open = |path| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok();
        // Overlayfs and btrfs report different devices in the two places, so only inodes compare.
        let mapped =
            |file: &File| file.metadata().is_ok_and(|m| m.is_file() && m.ino() == self.inode);
        [path, &inside].into_iter().filter_map(open).find(mapped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_bytes() {
        let region = Region::parse(b"1000-3000 r-xp 00002000 fe:00 77      /a b/\xff").unwrap();
        let path = b"/a b/\xff".to_vec();
        let addresses = 0x1000..0x3000;
        assert_eq!(region, Region { addresses, offset: 0x2000, mutable: false, inode: 77, path });
        assert!(Region::parse(b"1000-3000 rwxp 00000000 00:00 0 ").unwrap().mutable);
        assert_eq!(Region::parse(b"1000-3000 rw-p 00000000 00:00 0 "), None);
    }
}
