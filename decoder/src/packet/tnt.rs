//! Taken/not-taken bits.

/// A queue of branch outcomes, held as on the wire: a stop bit, then the oldest outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tnt(u64);

impl Tnt {
    /// No outcomes.
    pub const EMPTY: Self = Self(1);
    /// The most outcomes in a short TNT packet.
    pub const SHORT: u32 = 6;
    /// The most outcomes in a long TNT packet.
    pub const LONG: u32 = 47;

    /// The outcomes below the highest set bit of `bits`, or `None` if no bit is set.
    pub const fn from_bits(bits: u64) -> Option<Self> {
        if bits == 0 { None } else { Some(Self(bits)) }
    }

    /// The outcomes with their stop bit.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// The number of outcomes.
    pub const fn len(self) -> u32 {
        self.0.ilog2()
    }

    /// Whether there are no outcomes.
    pub const fn is_empty(self) -> bool {
        self.0 == 1
    }

    /// Adds a newer outcome. The queue holds 63.
    pub const fn push(&mut self, taken: bool) {
        self.0 = self.0 << 1 | taken as u64;
    }
}

/// Yields the outcomes, oldest first.
impl Iterator for Tnt {
    type Item = bool;

    fn next(&mut self) -> Option<bool> {
        let oldest = 1 << self.len().checked_sub(1)?;
        let taken = self.0 & oldest != 0;
        self.0 = self.0 & (oldest - 1) | oldest;
        Some(taken)
    }
}

impl Extend<bool> for Tnt {
    fn extend<I: IntoIterator<Item = bool>>(&mut self, outcomes: I) {
        outcomes.into_iter().for_each(|taken| self.push(taken));
    }
}

impl FromIterator<bool> for Tnt {
    fn from_iter<I: IntoIterator<Item = bool>>(outcomes: I) -> Self {
        let mut tnt = Self::EMPTY;
        tnt.extend(outcomes);
        tnt
    }
}
