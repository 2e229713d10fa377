//! `profile`: the exact number of instructions that ran in each function.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::sync::Arc;

use ptpipe_decoder::code::{Image as _, ImageId, Origin};
use ptpipe_decoder::flow::{Step, StepCache};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::table::{Table, number, percent};
use crate::decode::Counter;
use crate::image::{FunctionId, Image, Images};

/// Instructions by function.
#[derive(Debug, Default)]
pub struct Profile {
    counts: FxHashMap<(ImageId, Option<FunctionId>), u64>,
    last_image: Option<Arc<Image>>,
}

/// One function's share of a profile.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FunctionCount {
    /// Its demangled name, or `[unknown]` for all of a module's code that has no symbol.
    pub name: String,
    /// The path of its image.
    pub module: String,
    /// The instructions that ran in it, not counting its callees.
    pub instructions: u64,
}

impl Counter for Profile {
    fn count(&mut self, step: Step<'_>, times: u64, cache: &StepCache, images: &Images) {
        for span in step.spans.iter().filter(|span| span.instructions > 0) {
            let Origin::Image { image: id, bias } = cache.origin(span) else { continue };
            self.last_image =
                self.last_image.take().filter(|image| image.id() == id).or_else(|| images.get(id));
            let Some(image) = &self.last_image else { continue };
            let mut add = |function, instructions: u64| {
                *self.counts.entry((id, function)).or_default() += instructions * times
            };
            let (function, end) = image.symbols().function_at(span.start.wrapping_sub(bias));
            if span.last().wrapping_sub(bias) < end {
                add(function, span.instructions.into());
            } else {
                cache.addresses(span).for_each(|address| {
                    add(image.symbols().function_at(address.wrapping_sub(bias)).0, 1)
                });
            }
        }
    }

    fn merge(&mut self, other: Self) {
        other
            .counts
            .into_iter()
            .for_each(|(key, count)| *self.counts.entry(key).or_default() += count);
    }
}

impl Profile {
    /// The functions that ran, hottest first.
    pub fn functions(&self, images: &Images) -> Vec<FunctionCount> {
        // Generated code has many images under one path, and nothing to tell them apart by.
        let mut merged = FxHashMap::<_, u64>::default();
        for (&(id, function), &count) in &self.counts {
            let Some(image) = images.get(id) else { continue };
            let name = function
                .map_or_else(|| "[unknown]".into(), |function| image.symbols().name(function));
            *merged.entry((name, image.path(), function)).or_default() += count;
        }
        let mut rows: Vec<_> =
            merged.into_iter().map(|(key, count)| (Reverse(count), key)).collect();
        rows.sort_unstable();
        rows.into_iter()
            .map(|(Reverse(instructions), (name, module, _))| FunctionCount {
                name,
                module,
                instructions,
            })
            .collect()
    }

    /// Writes every function as a table.
    pub fn write(&self, images: &Images, out: &mut impl Write) -> io::Result<()> {
        write_table(&self.functions(images), usize::MAX, "", out)
    }

    /// Writes every function as one JSON object.
    pub fn write_json(&self, images: &Images, out: &mut impl Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Report {
            instructions: u64,
            functions: Vec<FunctionCount>,
        }
        serde_json::to_writer_pretty(
            &mut *out,
            &Report { instructions: self.counts.values().sum(), functions: self.functions(images) },
        )?;
        writeln!(out)
    }
}

/// Writes the first `limit` functions.
pub(super) fn write_table(
    functions: &[FunctionCount],
    limit: usize,
    indent: &str,
    out: &mut impl Write,
) -> io::Result<()> {
    let total = functions.iter().map(|function| function.instructions).sum();
    let shown = &functions[..limit.min(functions.len())];
    let mut table = Table::new(&[">INSTRUCTIONS", ">SHARE", "MODULE", "FUNCTION"]);
    for FunctionCount { name, module, instructions } in shown {
        let file = module.rsplit('/').next().unwrap_or(module);
        table.row([&number(*instructions), &percent(*instructions, total), file, name]);
    }
    table.write(indent, out)
}
