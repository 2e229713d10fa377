//! Source lines and inlined functions. What is broken in them is treated as absent.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Mutex;

use addr2line::gimli::{DwarfSections, EndianSlice, LittleEndian};
use addr2line::{Context, Location};
use bytes::Bytes;
use object::{Object, ObjectSection};

use super::elf::Elf;
use super::{Image, debug_file, demangle};

/// The debug information of one image. Each compilation unit is read when it is first needed.
pub struct Dwarf {
    elf: Elf,
    lookup: Mutex<Lookup>,
}

/// The sections of the debug file, and of its supplement.
type Sections = (DwarfSections<Bytes>, Option<DwarfSections<Bytes>>);
type Borrowed<'a> = Context<EndianSlice<'a, LittleEndian>>;

self_cell::self_cell!(
    struct Lookup {
        owner: Sections,
        #[not_covariant]
        dependent: Borrowed,
    }
);

/// A line of a source file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize)]
pub struct SourceLine {
    /// The path, as the compiler saw it.
    pub file: String,
    /// The line, from 1.
    pub line: u32,
}

/// One of the functions that an instruction belongs to.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct SourceFrame {
    /// Its demangled name.
    pub function: Option<String>,
    /// The line of the instruction, or of the inlined call that holds it.
    #[serde(flatten)]
    pub line: Option<SourceLine>,
}

impl Dwarf {
    pub(super) fn load(image: &Image) -> Option<Self> {
        let file = debug_file::find(image, ".debug_info")?;
        let supplement =
            debug_file::supplement(image, &file).and_then(|file| sections(&file.bytes));
        let lookup = Lookup::try_new((sections(&file.bytes)?, supplement), |(main, supplement)| {
            Context::from_dwarf(main.borrow_with_sup(supplement.as_ref(), |section| {
                EndianSlice::new(section, LittleEndian)
            }))
        });
        Some(Self { elf: Elf::parse(image.bytes().ok()?).ok()?, lookup: lookup.ok()?.into() })
    }

    fn with<T>(&self, ask: impl FnOnce(&Borrowed<'_>) -> Option<T>) -> Option<T> {
        self.lookup.lock().ok()?.with_dependent(|_, context| ask(context))
    }

    /// 32 or 64, as the code is.
    pub fn bitness(&self) -> u32 {
        self.elf.bitness
    }

    /// The line of the instruction at `offset` in the image.
    pub fn line(&self, offset: u64) -> Option<SourceLine> {
        self.with(|context| source_line(context.find_location(self.elf.address_of(offset)?).ok()??))
    }

    /// The functions that it belongs to, innermost first. All but the last were inlined.
    pub fn frames(&self, offset: u64) -> Vec<SourceFrame> {
        let frames = self.with(|context| {
            let mut found =
                context.find_frames(self.elf.address_of(offset)?).skip_all_loads().ok()?;
            let frames = std::iter::from_fn(|| found.next().ok()?).map(|frame| SourceFrame {
                function: frame.function.map(|function| demangle(&function.name)),
                line: frame.location.and_then(source_line),
            });
            Some(frames.collect())
        });
        frames.unwrap_or_default()
    }

    /// Calls `visit` with the offsets, the file and the line of each stretch of code.
    pub fn each_line(&self, mut visit: impl FnMut(Range<u64>, &str, u32)) {
        // The linker leaves the lines of code that it dropped at addresses outside the segments.
        for segment in self.elf.segments.iter().filter(|segment| segment.executable) {
            self.with(|context| {
                let end = segment.address.saturating_add(segment.len);
                for (address, len, location) in
                    context.find_location_range(segment.address, end).ok()?
                {
                    if let (Some(start), Some(file), Some(line @ 1..)) =
                        (self.elf.offset_of(address), location.file, location.line)
                    {
                        visit(start..start.saturating_add(len), file, line);
                    }
                }
                Some(())
            });
        }
    }
}

impl std::fmt::Debug for Dwarf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Dwarf").finish_non_exhaustive()
    }
}

fn source_line(location: Location<'_>) -> Option<SourceLine> {
    Some(SourceLine { file: location.file?.into(), line: location.line.filter(|&line| line > 0)? })
}

fn sections(file: &Bytes) -> Option<DwarfSections<Bytes>> {
    let object = object::File::parse(&file[..]).ok()?;
    let load = |name: &str| {
        // These describe variables, and are large to decompress.
        let section = object.section_by_name(name).filter(|_| !name.starts_with(".debug_loc"))?;
        Some(match section.uncompressed_data().ok()? {
            Cow::Borrowed(bytes) => file.slice_ref(bytes),
            Cow::Owned(bytes) => bytes.into(),
        })
    };
    DwarfSections::load(|id| Ok::<_, ()>(load(id.name()).unwrap_or_default())).ok()
}
