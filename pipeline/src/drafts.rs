//! A set of output files that only make sense together.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

use crate::frame::Ending;

/// Files that only their owner can read. They get their names once all are written, and are
/// removed if this is dropped before.
pub struct Drafts {
    pub folder: PathBuf,
    files: Vec<(TempPath, PathBuf)>,
}

impl Drafts {
    pub fn new(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder: folder.into(), files: Vec::new() })
    }

    pub fn create(&mut self, name: &str) -> Result<File> {
        let path = self.folder.join(name);
        let draft = tempfile::NamedTempFile::new_in(&self.folder);
        let (file, draft) =
            draft.with_context(|| format!("cannot write {}", path.display()))?.into_parts();
        self.files.push((draft, path));
        Ok(file)
    }

    /// Replaces the files of the same names. What a recording that is not whole gave replaces nothing.
    pub fn commit(self, ending: &Ending) -> Result<()> {
        if self.files.iter().any(|(_, path)| path.exists()) {
            let folder = self.folder.display();
            ending.result().with_context(|| format!("{folder} is left as it was"))?;
        }
        self.files.into_iter().try_for_each(|(draft, path)| {
            draft.persist(&path).with_context(|| format!("cannot replace {}", path.display()))
        })
    }
}
