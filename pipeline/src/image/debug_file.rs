//! Finding what an image was stripped of, or what a recording did not keep of it.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use object::{Object, ObjectSection};

use super::{Finder, Image, Sparse, under};
use crate::input::map_path;
use crate::text::bytes_path;

const DEBUG_ROOT: &str = "/usr/lib/debug";

pub struct DebugFile {
    pub path: PathBuf,
    pub bytes: Bytes,
}

/// The first file that belongs to `image` and has `section`: its own, or the one that its build id
/// or its `.gnu_debuglink` names.
pub fn find(image: &Image, section: &str) -> Option<DebugFile> {
    let kept = image.bytes().ok()?;
    let object = object::File::parse(kept).ok()?;
    let build_id = object.build_id().ok().flatten().unwrap_or_default();
    let link = object.gnu_debuglink().ok().flatten();

    let own: Vec<_> = image
        .file()
        .map(PathBuf::from)
        .into_iter()
        .chain(places(image, &image.name.path))
        .collect();
    let linked = link.iter().flat_map(|&(name, _)| {
        let name = bytes_path(name);
        let beside = own.iter().filter_map(|path| path.parent());
        let beside = beside.flat_map(|dir| [dir.join(&name), dir.join(".debug").join(&name)]);
        let mirrored = under(Path::new(DEBUG_ROOT), &image.name.path).with_file_name(&name);
        beside.chain(places(image, mirrored.as_os_str().as_encoded_bytes())).collect::<Vec<_>>()
    });
    let paths = own.iter().cloned().chain(by_build_id(image, build_id)).chain(linked);
    first(paths, |bytes, found| {
        let belongs = || match build_id {
            [] => {
                has_all(bytes, kept) || link.is_some_and(|(_, crc)| crc == crc32fast::hash(bytes))
            }
            _ => found.build_id() == Ok(Some(build_id)),
        };
        found.section_by_name(section).is_some_and(|section| section.file_range().is_some())
            && belongs()
    })
}

/// The file in which dwz has put what `file` shares with others.
pub fn supplement(image: &Image, file: &DebugFile) -> Option<DebugFile> {
    let object = object::File::parse(&file.bytes[..]).ok()?;
    let (name, build_id) = object.gnu_debugaltlink().ok()??;
    let beside = file.path.with_file_name(bytes_path(name));
    let paths = places(image, name).into_iter().chain([beside]).chain(by_build_id(image, build_id));
    first(paths, |_, found| found.build_id() == Ok(Some(build_id)))
}

fn first(
    paths: impl Iterator<Item = PathBuf>,
    fits: impl Fn(&[u8], &object::File<'_>) -> bool,
) -> Option<DebugFile> {
    let mut files = paths.filter_map(|path| Some(DebugFile { bytes: map_path(&path).ok()?, path }));
    files.find(|file| {
        object::File::parse(&file.bytes[..]).is_ok_and(|found| fits(&file.bytes, &found))
    })
}

/// Where a file of the recording machine may be: in the symfs, or at the same path here.
fn places(image: &Image, path: &[u8]) -> Vec<PathBuf> {
    let in_symfs = image.files.symfs.iter().map(|symfs| under(symfs, path));
    in_symfs.chain(path.starts_with(b"/").then(|| bytes_path(path))).collect()
}

fn by_build_id(image: &Image, build_id: &[u8]) -> Vec<PathBuf> {
    let Some((first, rest)) = build_id.split_first() else { return Vec::new() };
    let path = format!("{DEBUG_ROOT}/.build-id/{first:02x}/{}.debug", hex::encode(rest));
    let cached = ["debug", "elf"]
        .map(|file| Finder::new(image.files.symfs.as_deref()).cached(build_id, file));
    [places(image, path.as_bytes()), cached.concat()].concat()
}

/// Without a build id, only the bytes can show that a file is the one that ran.
fn has_all(file: &[u8], kept: &Sparse) -> bool {
    file.len() as u64 == kept.len
        && kept.extents.iter().all(|extent| {
            file.get(extent.offset as usize..).is_some_and(|rest| rest.starts_with(&extent.bytes))
        })
}
