//! The kernel's list of its symbols.

use std::ops::Range;

/// The size of the last symbol, or of one that a wide hole follows, is unknown.
const MAX_FUNCTION_LEN: u64 = 1 << 20;

/// A function of the kernel or of a module.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelFunction<'a> {
    /// Its addresses, up to the next symbol.
    pub range: Range<u64>,
    /// Its name.
    pub name: &'a [u8],
    /// Whether other files can refer to it.
    pub global: bool,
}

/// The functions in lines of `ADDRESS TYPE NAME [MODULE]`, in order. Without the right to see
/// addresses they all read as zero, and there are none.
pub fn functions(text: &[u8]) -> Vec<KernelFunction<'_>> {
    let symbols = text.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
        let address = u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?;
        (address != 0).then_some((address, fields.next()?, fields.next()?))
    });
    let mut symbols: Vec<_> = symbols.collect();
    symbols.sort_by_key(|&(address, ..)| address);
    let code = symbols.iter().filter(|(_, kind, _)| matches!(*kind, b"t" | b"T" | b"w" | b"W"));
    code.map(|&(start, kind, name)| {
        let next = symbols.get(symbols.partition_point(|&(address, ..)| address <= start));
        let end = next
            .map_or(u64::MAX, |&(address, ..)| address)
            .min(start.saturating_add(MAX_FUNCTION_LEN));
        KernelFunction { range: start..end, name, global: kind == b"T" }
    })
    .collect()
}
