//! Finds the code behind a mapping, so that the recording holds it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use object::{Object, ReadCache};
use ptpipe_decoder::ids::Pid;
use ptpipe_decoder::sideband::{ImageName, Mapping, Scope};

use crate::maps::Maps;

const VDSO: &[u8] = b"[vdso]";

/// The executable mappings of a running process, named as the kernel's records name them.
pub fn mappings(pid: Pid) -> io::Result<Vec<Mapping>> {
    let regions = Maps::open(pid)?.executable()?.into_iter();
    Ok(regions
        .map(|region| Mapping {
            scope: Scope::Process(pid),
            start: region.addresses.start,
            len: region.addresses.end - region.addresses.start,
            offset: region.offset,
            image: ImageName {
                version: region.inode,
                ..ImageName::new(if region.path.is_empty() {
                    b"//anon".into()
                } else {
                    region.path
                })
            },
        })
        .collect())
}

/// The file that was mapped, which may have been replaced since, or be in another mount namespace.
/// It is known by its build id, or else by the inode that is the name's version.
pub fn file(mapping: &Mapping) -> Option<File> {
    let Mapping { scope: Scope::Process(pid), start, len, image, .. } = mapping else {
        return None;
    };
    let path = Path::new(OsStr::from_bytes(&image.path));
    let process = Path::new("/proc").join(pid.to_string());
    // The last two reach a deleted file. The very last needs privileges.
    let places = [
        path.to_owned(),
        process.join("root").join(path.strip_prefix("/").ok()?),
        process.join("exe"),
        process.join(format!("map_files/{start:x}-{:x}", start + len)),
    ];
    let is_mapped = |file: &File| {
        let cache = ReadCache::new(file);
        match (object::File::parse(&cache), &image.build_id[..]) {
            // A memfd or a nameless temporary file holds generated code, which goes on changing.
            (Err(_), _) if image.path.ends_with(b" (deleted)") => false,
            (_, []) => file.metadata().is_ok_and(|metadata| metadata.ino() == image.version),
            (elf, id) => elf.and_then(|elf| elf.build_id()) == Ok(Some(id)),
        }
    };
    let open = |place| File::options().read(true).custom_flags(libc::O_NONBLOCK).open(place).ok();
    // Merely opening a device can have effects.
    places.into_iter().filter(|place| place.is_file()).filter_map(open).find(is_mapped)
}

/// The vdso, if `mapping` shows the one that all 64-bit processes share.
#[expect(unsafe_code, reason = "a process with file capabilities may not open its /proc/PID/mem")]
pub fn vdso(mapping: &Mapping) -> Option<&'static [u8]> {
    static OURS: std::sync::LazyLock<Option<&[u8]>> = std::sync::LazyLock::new(|| {
        let regions = Maps::open(Pid(std::process::id())).ok()?.executable().ok()?;
        let range = regions.into_iter().find(|region| region.path == VDSO)?.addresses;
        // SAFETY: the vdso stays mapped, readable and unchanged for the life of a process.
        Some(unsafe {
            std::slice::from_raw_parts(range.start as *const u8, (range.end - range.start) as usize)
        })
    });
    OURS.filter(|_| mapping.image.path == VDSO && mapping.start > u32::MAX.into())
}
