//! The lexer's output.

use super::boundaries::OVERSHOOT;
use super::symbol::{Symbol, Token};
use crate::clock::Tsc;
use crate::flow::Event;

/// The trace bytes that go into one batch. Small, so that the lanes' batches stay in the CPU's caches.
pub const BATCH_BYTES: usize = 4096;
/// No packet gives more tokens than it has bytes.
const CAPACITY: usize = BATCH_BYTES + 2 * OVERSHOOT;

/// The tokens of a short stretch of trace.
#[derive(Debug)]
pub struct Batch {
    /// The offset of the stretch in its block.
    pub(super) base: usize,
    pub(super) len: usize,
    pub(super) tokens: [Token; CAPACITY],
    /// The offset from `base` of each token's packet.
    pub(super) offsets: [u16; CAPACITY],
    pub notes: Vec<Note>,
}

/// Something between two tokens that has no bearing on the flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    /// The index of the token that follows.
    pub token: usize,
    /// The packet's offset in its block.
    pub offset: usize,
    pub content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Time(Tsc, TimeSource),
    /// A TSC packet is earlier than the one before it.
    ClockError,
    Event(Event),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeSource {
    /// An MTC, or the TSC of a PSB+.
    Periodic,
    /// A TSC outside PSB+.
    Restart,
    /// A CYC.
    Estimate,
}

impl Batch {
    pub fn new() -> Box<Self> {
        let (tokens, offsets) = ([Token::END; CAPACITY], [0; CAPACITY]);
        Box::new(Self { base: 0, len: 0, tokens, offsets, notes: Vec::new() })
    }

    /// Makes this an empty batch at the block offset `base`.
    pub fn reset(&mut self, base: usize) {
        (self.base, self.len, self.tokens[0]) = (base, 0, Token::END);
        self.notes.clear();
    }

    /// Appends the symbol of the packet at the block offset `offset`.
    pub fn push(&mut self, symbol: Symbol, offset: usize) {
        self.tokens[self.len] = Token::of(symbol);
        self.offsets[self.len] = (offset - self.base) as u16;
        self.len += 1;
        self.tokens[self.len] = Token::END;
    }

    #[inline]
    pub(super) fn note(&mut self, content: Content, offset: usize) {
        self.notes.push(Note { token: self.len, offset, content });
    }

    /// The tokens, and `Token::END` after them.
    #[inline]
    pub fn tokens(&self) -> &[Token] {
        &self.tokens[..=self.len]
    }

    /// The block offset of a token's packet.
    pub fn offset(&self, token: usize) -> usize {
        self.base + usize::from(self.offsets[token])
    }
}
