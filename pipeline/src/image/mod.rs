//! Images: the files and generated code that mappings show, and their symbols.

pub mod elf;
mod sparse;
mod symbols;

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock, RwLock};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use ptpipe_decoder::code::{self, Extent, ImageId};
use ptpipe_decoder::sideband::ImageName;
use rustc_hash::FxHashMap;

use crate::frame::{Content, Header};
use crate::input::map_path;
use crate::text::bytes_path;
use elf::Elf;
pub use sparse::Sparse;
pub use symbols::{FunctionId, Symbols};

/// The images of one recording. Clones share them.
#[derive(Clone, Debug, Default)]
pub struct Images {
    symfs: Option<PathBuf>,
    known: Arc<RwLock<Known>>,
}

#[derive(Debug, Default)]
struct Known {
    by_name: BTreeMap<ImageName, Arc<Image>>,
    by_id: FxHashMap<ImageId, Arc<Image>>,
}

/// One image. Its file is opened, and its symbols are read, when they are first needed.
#[derive(Debug)]
pub struct Image {
    id: ImageId,
    name: ImageName,
    /// `None` if the recording has a name and nothing else.
    content: Option<Content>,
    symfs: Option<PathBuf>,
    bytes: OnceLock<Result<Sparse, String>>,
    symbols: OnceLock<Symbols>,
}

impl Images {
    /// No images yet, for the recording that `header` opens.
    pub fn new(header: &Header) -> Self {
        Self { symfs: header.symfs.as_ref().map(|path| bytes_path(path)), known: Arc::default() }
    }

    /// The image with this name. The first call for a name says where its bytes are.
    pub fn named(&self, name: &ImageName, content: Option<Content>) -> Arc<Image> {
        let known = &mut *self.known.write().expect("no holder panics");
        if let Some(image) = known.by_name.get(name) {
            return image.clone();
        }
        let (id, symfs, (bytes, symbols)) =
            (ImageId::fresh(), self.symfs.clone(), Default::default());
        let image = Arc::new(Image { id, name: name.clone(), content, symfs, bytes, symbols });
        known.by_name.insert(name.clone(), image.clone());
        known.by_id.insert(id, image.clone());
        image
    }

    /// The image that the decoder calls `id`.
    pub fn get(&self, id: ImageId) -> Option<Arc<Image>> {
        self.known.read().expect("no holder panics").by_id.get(&id).cloned()
    }

    /// All the images, by name.
    pub fn all(&self) -> Vec<Arc<Image>> {
        self.known.read().expect("no holder panics").by_name.values().cloned().collect()
    }
}

impl Image {
    /// The name that mappings give it.
    pub fn name(&self) -> &ImageName {
        &self.name
    }

    /// Its path on the recording machine, as text.
    pub fn path(&self) -> String {
        String::from_utf8_lossy(&self.name.path).into()
    }

    /// Whether the recording names a file on this machine for it.
    pub fn is_local(&self) -> bool {
        matches!(self.content, Some(Content::File(_)))
    }

    /// The bytes that are at hand, or why there are none.
    pub fn bytes(&self) -> Result<&Sparse, &str> {
        self.bytes
            .get_or_init(|| self.load().map_err(|error| format!("{error:#}")))
            .as_ref()
            .map_err(String::as_str)
    }

    /// Its functions.
    pub fn symbols(&self) -> &Symbols {
        self.symbols.get_or_init(|| self.bytes().map(Symbols::read).unwrap_or_default())
    }

    fn load(&self) -> Result<Sparse> {
        let path = match (&self.content, &self.symfs) {
            (Some(Content::Embedded { len, extents }), _) => {
                return Ok(Sparse { len: *len, extents: extents[..].into() });
            }
            (Some(Content::File(path)), _) => bytes_path(path),
            (None, Some(symfs)) => under(symfs, &self.name.path),
            (None, None) => {
                // This machine's vdso or anonymous memory says nothing about the recording's.
                let is_file =
                    self.name.path.starts_with(b"/") && !self.name.path.starts_with(b"//");
                ensure!(is_file, "the recording does not have the bytes of {}", self.path());
                bytes_path(&self.name.path)
            }
        };
        let file = Sparse::whole(map_path(&path).with_context(|| path.display().to_string())?);
        if !self.name.build_id.is_empty() {
            let found = Elf::parse(&file).map(|elf| elf.build_id).unwrap_or_default();
            ensure!(
                same_build(&self.name.build_id, &found),
                "{} is not the file that ran: its build id is {}, and the recording has {}",
                path.display(),
                if found.is_empty() { "missing".into() } else { hex::encode(found) },
                hex::encode(&self.name.build_id)
            );
        }
        Ok(file)
    }
}

impl code::Image for Image {
    fn id(&self) -> ImageId {
        self.id
    }

    fn path(&self) -> Bytes {
        self.name.path.clone().into()
    }

    fn extents(&self) -> &[Extent] {
        self.bytes().map_or(&[], |file| &file.extents)
    }
}

/// perf cuts build ids to 20 bytes, and older versions pad them to that with zeros.
fn same_build(recorded: &[u8], found: &[u8]) -> bool {
    let padded =
        |id: &[u8]| std::array::from_fn::<u8, 20, _>(|index| id.get(index).copied().unwrap_or(0));
    !found.is_empty() && padded(recorded) == padded(found)
}

/// Where a file of the recording machine is, if that machine's root is at `root`.
pub(crate) fn under(root: &Path, path: &[u8]) -> PathBuf {
    let mut inside = PathBuf::new();
    for component in bytes_path(path).components() {
        match component {
            Component::Normal(name) => inside.push(name),
            Component::ParentDir => _ = inside.pop(),
            _ => {}
        }
    }
    root.join(inside)
}

/// What a recording keeps of `file`: of an ELF file the code and the symbols, of any other all.
pub fn embed(file: &Sparse) -> Content {
    let kept = Elf::parse(file).map_or_else(|_| file.clone(), |elf| file.keep(elf.essentials));
    Content::Embedded { len: kept.len, extents: kept.extents.to_vec() }
}
