//! The return stack, laid out so that a step needs no branch to update it.

use super::lockstep::ROUNDS;
use super::transitions::MAX_PUSHES;
use crate::RETURN_STACK_DEPTH as DEPTH;

/// The slots that one vector store writes.
pub const STORE: usize = 4;
/// Between runs of the lockstep loop the top is within `SLACK` of `CENTRE`.
const SLACK: usize = 128;
const CENTRE: usize = DEPTH + STORE + ROUNDS + SLACK;
const SLOTS: usize = CENTRE + SLACK + MAX_PUSHES * ROUNDS + STORE + 1;

/// The live entries are the `DEPTH` slots up to the top. Those below are zero, which stands for no
/// entry, so popping an empty stack needs no care. Those above hold anything.
#[derive(Debug)]
pub struct ReturnStack {
    pub slots: Box<[u32; SLOTS]>,
    pub top: usize,
}

impl Default for ReturnStack {
    fn default() -> Self {
        Self { slots: Box::new([0; SLOTS]), top: CENTRE }
    }
}

impl ReturnStack {
    /// The entries, oldest first.
    pub fn live(&mut self) -> &mut [u32] {
        &mut self.slots[self.top + 1 - DEPTH..=self.top]
    }

    pub fn peek(&self) -> u32 {
        self.slots[self.top]
    }

    pub fn clear(&mut self) {
        self.live().fill(0);
    }

    pub fn pop(&mut self) {
        self.make_room();
        self.top -= 1;
    }

    pub fn push(&mut self, entry: u32) {
        self.make_room();
        self.top += 1;
        self.slots[self.top] = entry;
        self.slots[self.top - DEPTH] = 0;
    }

    /// Takes the top that the lockstep loop left. That loop drops old entries one step late.
    pub fn settle(&mut self, top: usize) {
        self.top = top;
        self.slots[top + 1 - DEPTH - STORE..][..STORE].fill(0);
    }

    /// Makes sure that `ROUNDS` steps of any kind stay within the slots.
    #[inline]
    pub fn make_room(&mut self) {
        if self.top.abs_diff(CENTRE) > SLACK {
            let (old, new) = (self.top + 1 - DEPTH, CENTRE + 1 - DEPTH);
            self.slots.copy_within(old..old + DEPTH, new);
            self.slots[old.min(new)..new].fill(0);
            self.top = CENTRE;
        }
    }
}
