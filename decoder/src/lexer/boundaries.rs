//! Finding where the common packets start.

use super::table::{TABLE, Wanted, shape};
use crate::packet::{OVF, Parser};

/// The bytes that must be readable from a packet's start, so that one load can fetch it.
pub const LOAD: usize = 8;
/// How far beyond `limit` a search may find packets, and how many spare slots it needs.
pub const OVERSHOOT: usize = 64;

/// How far a search got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    /// How many offsets it wrote.
    pub count: usize,
    /// The offset of the first packet that it did not get past.
    pub next: usize,
}

/// Writes the offsets of the wanted packets in `bytes` to `out`, from the offset `from` on.
///
/// Stops at an unusual packet, near the end of `bytes`, or soon after `limit`, which is below
/// 2^15. `out` has `OVERSHOOT` more slots than there are bytes up to `limit`.
pub fn find(bytes: &[u8], from: usize, limit: usize, wanted: Wanted, out: &mut [u16]) -> Found {
    let found = Found { count: 0, next: from };
    #[cfg(target_arch = "x86_64")]
    let found = super::avx2::find(bytes, from, limit, wanted, out).unwrap_or(found);
    resume(bytes, found, limit, wanted, out)
}

/// The same search, one packet at a time.
pub fn resume(bytes: &[u8], from: Found, limit: usize, wanted: Wanted, out: &mut [u16]) -> Found {
    let shapes = &TABLE.shapes[wanted as usize];
    let Found { mut count, mut next } = from;
    while next < limit && next + LOAD <= bytes.len() {
        let shape = shapes[usize::from(bytes[next])];
        if shape == shape::UNUSUAL || shape & shape::EVEN_SECOND != 0 && bytes[next + 1] & 1 != 0 {
            break;
        }
        out[count] = next as u16;
        count += usize::from(shape & shape::SKIP == 0);
        next += usize::from(shape & shape::LEN);
    }
    Found { count, next }
}

/// The start of `bytes` in which, from the offset `from` on, a packet's first byte means what the
/// table says.
pub fn plain_part<'a>(bytes: &'a [u8], from: usize, parser: &Parser) -> &'a [u8] {
    let ovf = parser.quirks.skd007.then(|| memchr::memmem::find(&bytes[from..], &OVF)).flatten();
    &bytes[..if parser.in_block() { from } else { ovf.map_or(bytes.len(), |ovf| from + ovf) }]
}
