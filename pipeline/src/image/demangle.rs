//! Symbol names as people read them.

use std::fmt::{self, Write};

/// Names are repeated on every line of some reports, so longer ones are cut.
const MAX_LEN: usize = 4096;

/// Refuses text past the limit, which also stops a name that expands without end.
struct Limited(String);

impl Write for Limited {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let room = MAX_LEN.saturating_sub(self.0.len());
        self.0.extend(text.char_indices().take_while(|&(at, _)| at < room).map(|(_, c)| c));
        if text.len() > room { Err(fmt::Error) } else { Ok(()) }
    }
}

/// A Rust or C++ name as its source has it, and any other as it is. Past 4,096 bytes it ends in `...`.
pub fn demangle(raw: &[u8]) -> String {
    let raw = String::from_utf8_lossy(raw);
    // `@plt` is no part of the mangling.
    let (name, suffix) = raw.split_at(raw.find('@').unwrap_or(raw.len()));
    let mut out = Limited(String::new());
    let demangled = match rustc_demangle::try_demangle(name) {
        Ok(rust) => write!(out, "{rust:#}"),
        Err(_) if name.starts_with("_Z") => cpp_demangle::Symbol::new(name.as_bytes())
            .map_or(Err(fmt::Error), |cpp| cpp.structured_demangle(&mut out, &Default::default())),
        Err(_) => Err(fmt::Error),
    };
    let written = match demangled {
        Ok(()) => out.write_str(suffix),
        Err(error) if out.0.len() >= MAX_LEN => Err(error),
        Err(_) => {
            out.0.clear();
            out.write_str(&raw)
        }
    };
    if written.is_ok() { out.0 } else { out.0 + "..." }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_as_in_their_source() {
        for (raw, name) in [
            ("_ZN4core3fmt5write17h0123456789abcdefE", "core::fmt::write"),
            ("_RNvCs1234_7mycrate3foo", "mycrate::foo"),
            ("_ZN3geo5Point4moveEii", "geo::Point::move(int, int)"),
            ("_Znwm@plt", "operator new(unsigned long)@plt"),
            ("_Z", "_Z"),
            ("f", "f"),
        ] {
            assert_eq!(demangle(raw.as_bytes()), name);
        }
        assert_eq!(demangle("é".repeat(1 << 19).as_bytes()), "é".repeat(MAX_LEN / 2) + "...");
    }
}
