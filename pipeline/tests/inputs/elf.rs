//! The smallest ELF files that will do.

use object::write::{Object, Relocation, StandardSection, Symbol, SymbolSection};
use object::{
    Architecture, BinaryFormat, Endianness, RelocationFlags, SymbolFlags, SymbolKind, SymbolScope,
};

use crate::harness::{pair, words};

/// The offset of the code in the file.
pub const CODE_AT: u64 = 0x100;

/// An executable with `code` at `address`, all of it in the function `name`.
pub fn executable(address: u64, code: &[u8], name: &str, build_id: u8) -> Vec<u8> {
    let len = code.len() as u64;
    let note = [words(&[pair(4, 20), pair(3, u32::from_le_bytes(*b"GNU\0"))]), vec![build_id; 20]]
        .concat();
    let symbols = words(&[0, 0, 0, pair(38, 0x12 | 1 << 16), address, len]);
    let strings = format!("\0.text\0.symtab\0.strtab\0.note.gnu.b-id\0{name}\0");
    let symbols_at = (CODE_AT + len).next_multiple_of(8);
    let strings_at = symbols_at + symbols.len() as u64;
    let sections_at = (strings_at + strings.len() as u64).next_multiple_of(8);

    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    file.extend(words(&[pair(2 | 62 << 16, 1), address, 64, sections_at]));
    file.extend(words(&[pair(0, 64 | 56 << 16), pair(2 | 64 << 16, 5 | 3 << 16)]));
    file.extend(words(&[pair(1, 5), CODE_AT, address, address, len, len, 1]));
    file.extend(words(&[pair(4, 4), 0xb0, 0, 0, 36, 36, 4]));
    let sections = words(
        [
            [0; 8],
            [pair(1, 1), 6, address, CODE_AT, len, 0, 1, 0],
            [pair(7, 2), 0, 0, symbols_at, symbols.len() as u64, pair(3, 1), 8, 24],
            [pair(15, 3), 0, 0, strings_at, strings.len() as u64, 0, 1, 0],
            [pair(23, 7), 0, 0, 0xb0, 36, 0, 4, 0],
        ]
        .as_flattened(),
    );
    let parts = [(0xb0, &note[..]), (CODE_AT, code), (symbols_at, &symbols)];
    for (at, bytes) in
        parts.into_iter().chain([(strings_at, strings.as_bytes()), (sections_at, &sections)])
    {
        file.resize(at as usize, 0);
        file.extend(bytes);
    }
    file
}

/// A kernel module whose function `probe` calls each of `callees`, and then makes a far transfer.
pub fn module(callees: &[&str]) -> Vec<u8> {
    let mut object = Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little);
    let text = object.section_id(StandardSection::Text);
    let code = [&b"\xe8\0\0\0\0".repeat(callees.len())[..], b"\x0f\x05"].concat();
    object.append_section_data(text, &code, 1);
    let symbol = |name: &str, section, size| Symbol {
        name: name.into(),
        value: 0,
        size,
        kind: SymbolKind::Text,
        scope: SymbolScope::Dynamic,
        weak: false,
        section,
        flags: SymbolFlags::None,
    };
    object.add_symbol(symbol("probe", SymbolSection::Section(text), code.len() as u64));
    for (callee, offset) in callees.iter().zip((1..).step_by(5)) {
        let symbol = object.add_symbol(symbol(callee, SymbolSection::Undefined, 0));
        let flags = RelocationFlags::Elf { r_type: object::elf::R_X86_64_PLT32 };
        object.add_relocation(text, Relocation { offset, symbol, addend: -4, flags }).unwrap();
    }
    object.write().unwrap()
}

/// The folder of a build id in perf's cache.
pub fn cache_entry(build_id: u8) -> String {
    format!(".debug/.build-id/{build_id:02x}/{}", format!("{build_id:02x}").repeat(19))
}
