//! The functions of an image, from its ELF symbols.

use std::cmp::Reverse;
use std::ops::Range;

use object::{Object, ObjectSection, ObjectSymbol, SectionKind, SymbolKind};

use super::Sparse;
use super::elf::Elf;

/// Functions by their offsets in the image. None overlap.
#[derive(Debug, Default)]
pub struct Symbols {
    functions: Vec<Function>,
    names: Vec<u8>,
}

#[derive(Debug)]
struct Function {
    offsets: Range<u64>,
    name: Range<usize>,
}

/// The lowest wins among aliases: no size, weak, local, leading underscores, a short name.
type Rank = (bool, bool, bool, usize, Reverse<usize>);

impl Symbols {
    /// An image that is no ELF file has none.
    pub(super) fn read(file: &Sparse) -> Self {
        let (Ok(elf), Ok(object)) = (Elf::parse(file), object::File::parse(file)) else {
            return Self::default();
        };
        let candidates = object.symbols().chain(object.dynamic_symbols()).filter_map(|symbol| {
            let section = object.section_by_index(symbol.section_index()?).ok()?;
            let is_code = matches!(symbol.kind(), SymbolKind::Text | SymbolKind::Unknown)
                && section.kind() == SectionKind::Text;
            let name = symbol.name_bytes().ok().filter(|name| is_code && !name.is_empty())?;
            let start = elf.offset_of(symbol.address())?;
            // Without a size, it reaches to the next symbol or the end of its section.
            let to_section_end =
                section.address().saturating_add(section.size()).saturating_sub(symbol.address());
            let len = if symbol.size() == 0 { to_section_end } else { symbol.size() };
            // Among aliases, prefer as perf does.
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            let rank = (
                symbol.size() == 0,
                symbol.is_weak(),
                !symbol.is_global(),
                underscores,
                Reverse(name.len()),
            );
            Some((start, rank, name, start.saturating_add(len)))
        });
        Self::arrange(candidates.collect())
    }

    /// From the offset, the length and the name of each function, as kallsyms or a JIT gives them.
    pub fn listed<'a>(functions: impl Iterator<Item = (u64, u64, &'a [u8])>) -> Self {
        Self::arrange(
            functions
                .map(|(start, len, name)| (start, Rank::default(), name, start.saturating_add(len)))
                .collect(),
        )
    }

    /// From the start, the rank, the name and the end of each symbol.
    fn arrange(mut candidates: Vec<(u64, Rank, &[u8], u64)>) -> Self {
        candidates.sort_unstable();
        candidates.dedup_by_key(|(start, ..)| *start);

        let mut symbols = Self::default();
        // The function that the last one with a size belongs to, or is nested in.
        let mut outer: Option<Function> = None;
        for (start, (sizeless, ..), name, end) in candidates {
            if sizeless && outer.as_ref().is_some_and(|outer| outer.offsets.contains(&start)) {
                continue;
            }
            let function = Function {
                offsets: start..end,
                name: symbols.names.len()..symbols.names.len() + name.len(),
            };
            symbols.names.extend_from_slice(name);
            symbols.add(start..end, &function.name);
            match outer.as_ref().filter(|outer| outer.offsets.end > end) {
                Some(outer) => symbols.add(end..outer.offsets.end, &outer.name),
                None => outer = (!sizeless).then_some(function),
            }
        }
        symbols
    }

    /// Adds a function, which takes the place of whatever reached into it.
    fn add(&mut self, offsets: Range<u64>, name: &Range<usize>) {
        while self.functions.pop_if(|last| last.offsets.start >= offsets.start).is_some() {}
        if let Some(last) = self.functions.last_mut() {
            last.offsets.end = last.offsets.end.min(offsets.start);
        }
        self.functions.push(Function { offsets, name: name.clone() });
    }

    /// The function that has the byte at `offset`, and the offset up to which that answer holds.
    pub fn function_at(&self, offset: u64) -> (Option<FunctionId>, u64) {
        match self
            .functions
            .get(self.functions.partition_point(|function| function.offsets.end <= offset))
        {
            Some(function) if function.offsets.start <= offset => {
                (Some(FunctionId(function.name.start, function.name.end)), function.offsets.end)
            }
            next => (None, next.map_or(u64::MAX, |function| function.offsets.start)),
        }
    }

    /// A function's name, demangled.
    pub fn name(&self, FunctionId(start, end): FunctionId) -> String {
        let name = String::from_utf8_lossy(&self.names[start..end]);
        if let Ok(rust) = rustc_demangle::try_demangle(&name) {
            return format!("{rust:#}");
        }
        let cpp = name
            .starts_with("_Z")
            .then(|| cpp_demangle::Symbol::new(name.as_bytes()).ok()?.demangle().ok());
        cpp.flatten().unwrap_or_else(|| name.into())
    }
}

/// Stands for one function of one image. The order is that of their addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(usize, usize);
