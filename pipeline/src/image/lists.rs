//! Lists of symbols as text: the kernel's kallsyms, and a JIT compiler's perf map.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use ptpipe_decoder::sideband::kallsyms::{self, KernelFunction};

use crate::frame::Function;

/// The functions in a kallsyms, with their addresses as offsets.
pub fn kallsyms(text: &[u8]) -> Vec<Function> {
    let function = |KernelFunction { range, name, .. }| Function {
        offset: range.start,
        len: range.end - range.start,
        name: name.into(),
    };
    kallsyms::functions(text).into_iter().map(function).collect()
}

/// The functions in lines of `ADDRESS SIZE NAME`, with their addresses as offsets. Of those at one
/// address, the last counts.
pub fn perf_map(text: &[u8]) -> Vec<Function> {
    let functions = text.lines().filter_map(|line| {
        let (address, rest) = line.trim_ascii().split_once_str(" ")?;
        let (len, name) = rest.trim_ascii_start().split_once_str(" ")?;
        let (offset, len, name) = (hex(address)?, hex(len)?, name.trim_ascii_start().into());
        Some((offset, Function { offset, len, name }))
    });
    BTreeMap::from_iter(functions).into_values().collect()
}

fn hex(digits: &[u8]) -> Option<u64> {
    u64::from_str_radix(digits.strip_prefix(b"0x").unwrap_or(digits).to_str().ok()?, 16).ok()
}
