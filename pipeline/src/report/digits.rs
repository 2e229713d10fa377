//! Numbers for the reports that have millions of lines, where `write!` would take most of the time.

use std::io;

use super::axis::Axis;
use super::style::Style;

pub const POSITION_WIDTH: usize = 15;
/// More than any number or column takes. A copy of a fixed length needs no call of memcpy.
const FIELD_LEN: usize = 32;
const PREFIX_LEN: usize = 96;

/// Appends `value / 10^decimals`, right-aligned.
#[inline]
pub fn push_decimal(line: &mut Vec<u8>, mut value: u64, decimals: usize, width: usize) {
    let digits = (value.checked_ilog10().unwrap_or(0) as usize).max(decimals) + 1;
    let len = digits + usize::from(decimals > 0);
    let end = line.len() + len.max(width);
    line.extend_from_slice(&[b' '; FIELD_LEN]);
    line.truncate(end);
    for (index, byte) in line[end - len..].iter_mut().rev().enumerate() {
        if index == decimals && decimals > 0 {
            *byte = b'.';
        } else {
            (*byte, value) = (b'0' + (value % 10) as u8, value / 10);
        }
    }
}

/// The start of a thread's lines: some text, and then a position.
pub struct Prefix {
    text: [u8; PREFIX_LEN],
    len: usize,
    lead: String,
    position: u64,
    decimals: usize,
    width: usize,
}

impl Prefix {
    /// As text, a time is in seconds, as `perf script --ns` has it.
    pub fn new(lead: String, axis: Axis, style: Style) -> Self {
        let (decimals, width) = match style {
            Style::Json => (0, 0),
            _ => (if axis.is_time() { 9 } else { 0 }, POSITION_WIDTH),
        };
        Self { text: [0; PREFIX_LEN], len: 0, lead, position: 0, decimals, width }
    }

    /// Appends it to `out`, for a line at `position`.
    #[inline(always)]
    pub fn push(&mut self, position: u64, out: &mut Vec<u8>) {
        if position != self.position || self.len == 0 {
            self.move_to(position);
        }
        let end = out.len() + self.len;
        out.extend_from_slice(&self.text);
        out.truncate(end);
    }

    /// From one line to the next, it is seldom that more than the last digits change.
    fn move_to(&mut self, position: u64) {
        if position / 10_000 != self.position / 10_000 || position < 10_000 {
            return self.rewrite(position);
        }
        let last = (position % 10_000) as u16;
        let digits =
            [last / 1000, last / 100, last / 10, last].map(|part| b'0' + (part % 10) as u8);
        self.text[self.len - 4..self.len].copy_from_slice(&digits);
        self.position = position;
    }

    #[cold]
    fn rewrite(&mut self, position: u64) {
        let mut text = self.lead.clone().into_bytes();
        push_decimal(&mut text, position, self.decimals, self.width);
        self.text[..text.len()].copy_from_slice(&text);
        (self.len, self.position) = (text.len(), position);
    }
}

/// Lines on their way to a writer.
pub struct Buffer<W> {
    pub text: Vec<u8>,
    out: W,
}

impl<W: io::Write> Buffer<W> {
    pub fn new(out: W) -> Self {
        Self { text: Vec::new(), out }
    }

    /// Appends the rest of a line.
    #[inline]
    pub fn end(&mut self, rest: &[u8]) -> io::Result<()> {
        self.text.extend_from_slice(rest);
        if self.text.len() >= super::BUFFER_LEN { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.text)?;
        self.text.clear();
        self.out.flush()
    }
}
