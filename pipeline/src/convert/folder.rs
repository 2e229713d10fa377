//! A folder of output files.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result};

use crate::frame::Ending;
use crate::image::Sparse;

/// Files of the same names are replaced, each at once. No other file is touched.
pub struct Folder {
    pub path: PathBuf,
}

impl Folder {
    /// A recording that is not whole replaces nothing: it needs a new or an empty folder.
    pub fn create(path: &Path, ending: &Ending) -> Result<Self> {
        if path.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
            ending.result().with_context(|| format!("{} is left as it was", path.display()))?;
        }
        fs::create_dir_all(path).with_context(|| format!("cannot make {}", path.display()))?;
        Ok(Self { path: absolute(path)? })
    }

    /// Makes a file that only its owner can read.
    pub fn write(&self, name: &Path, fill: impl FnOnce(&File) -> Result<()>) -> Result<()> {
        let path = self.path.join(name);
        let write = || {
            let parent = path.parent().unwrap_or(&self.path);
            fs::create_dir_all(parent)?;
            let draft = tempfile::NamedTempFile::new_in(parent)?;
            fill(draft.as_file())?;
            anyhow::Ok(draft.into_temp_path().persist(&path)?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// What is not at hand of `image` becomes holes.
    pub fn write_image(&self, name: &Path, image: &Sparse) -> Result<()> {
        self.write(name, |mut file| {
            for extent in image.extents.iter() {
                file.seek(SeekFrom::Start(extent.offset))?;
                file.write_all(&extent.bytes)?;
            }
            Ok(file.set_len(image.len)?)
        })
    }
}
