//! Lists of symbols as text: the kernel's kallsyms, and a JIT compiler's perf map.

use std::collections::BTreeMap;

use bstr::ByteSlice;

use crate::frame::Function;

/// The size of the last symbol, or of one that a wide hole follows, is unknown.
const MAX_KERNEL_FUNCTION_LEN: u64 = 1 << 20;

/// The functions in lines of `ADDRESS TYPE NAME [MODULE]`, with their addresses as offsets. Each
/// reaches to the next symbol. Without the right to see addresses, they all read as zero.
pub fn kallsyms(text: &[u8]) -> Vec<Function> {
    let symbols = text.lines().filter_map(|line| {
        let mut fields = line.fields_with(|c| c.is_ascii_whitespace());
        let address = hex(fields.next()?).filter(|&address| address != 0)?;
        Some((address, matches!(fields.next()?, b"t" | b"T" | b"w" | b"W"), fields.next()?))
    });
    let mut symbols: Vec<_> = symbols.collect();
    symbols.sort_by_key(|&(address, ..)| address);
    let functions = symbols.iter().filter(|(_, is_code, _)| *is_code).map(|&(offset, _, name)| {
        let next = symbols.get(symbols.partition_point(|&(address, ..)| address <= offset));
        let end = next.map_or(u64::MAX, |&(address, ..)| address);
        Function { offset, len: (end - offset).min(MAX_KERNEL_FUNCTION_LEN), name: name.into() }
    });
    functions.collect()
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
