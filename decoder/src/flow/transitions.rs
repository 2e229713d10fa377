//! The table from (state, token) to step.

use super::StepId;
use crate::lexer::Token;

/// A number as an id whose low bits are a hash, and tell apart all numbers that fit them. The
/// lowest bit stays, and so does zero.
pub fn scramble(number: usize) -> u32 {
    (number as u32).wrapping_mul(SCRAMBLE)
}

pub fn unscramble(id: u32) -> usize {
    id.wrapping_mul(UNSCRAMBLE) as usize
}

const SCRAMBLE: u32 = 0x9e37_79b1;
const UNSCRAMBLE: u32 = 0x0e8b_2f51;
const _: () = assert!(SCRAMBLE.wrapping_mul(UNSCRAMBLE) == 1);

/// An interned state. The low bit is set if it takes a token next, and clear if a return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct StateId(pub u32);

impl StateId {
    /// The state of a lane with nothing to do. It steps to itself for ever, to no effect.
    pub const IDLE: Self = Self(0);

    pub fn takes_token(self) -> bool {
        self.0 & 1 != 0
    }
}

/// An interned set of regions that a memory must have for a step to hold in it.
pub type NeedsId = u16;
/// The empty set, which every memory has.
pub const NEEDS_NOTHING: NeedsId = 0;
/// Never marked as met, so that the lockstep loop hands the step back.
pub const NEEDS_ATTENTION: NeedsId = 1;

/// The most return addresses that a transition pushes by itself.
pub const MAX_PUSHES: usize = 3;

/// What the lockstep loop needs of a step, in half a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(32))]
pub struct Transition {
    pub token: Token,
    pub state: StateId,
    pub next: StateId,
    pub pushes: [u32; MAX_PUSHES],
    pub needs: NeedsId,
    /// What is added to the depth of the return stack. A state that takes a return address has
    /// popped it before the pushes. Any other pops only if it pushes nothing.
    pub growth: i16,
}

/// Transitions by step, and a hash table of them with a chain for each slot.
///
/// The lockstep loop only looks at the head of a chain. The table is sparse, and `find` moves what
/// it finds to the head, so that is nearly always enough.
#[derive(Debug)]
pub struct Transitions {
    /// The first never matches, and ends each chain.
    all: Vec<Transition>,
    /// The next in each one's chain.
    links: Vec<StepId>,
    heads: Vec<StepId>,
}

/// The fewest slots for each transition, and for each state.
const SPARSENESS: usize = 8;
/// The most steps kept for one key, each for other code. Rewritten code would else pile them up.
const MAX_VARIANTS: usize = 4;

impl Default for Transitions {
    fn default() -> Self {
        let idle = Transition {
            token: Token(0),
            state: StateId::IDLE,
            next: StateId::IDLE,
            pushes: [0; MAX_PUSHES],
            needs: NEEDS_NOTHING,
            growth: 0,
        };
        let all = vec![Transition { needs: NEEDS_ATTENTION, ..idle }];
        let mut table =
            Self { all, links: vec![StepId::EMPTY], heads: vec![StepId::EMPTY; 1 << 15] };
        table.insert(idle);
        table
    }
}

/// The slot of a key, in a table of `mask + 1` slots.
///
/// There are more slots than state ids, so one token puts each state in another slot, and what is
/// found in the right slot with the right token has the right state.
#[inline(always)]
pub fn slot(state: StateId, token: Token, mask: u32) -> usize {
    ((token.0 as u32 ^ state.0) & mask) as usize
}

impl Transitions {
    pub fn all(&self) -> &[Transition] {
        &self.all
    }

    /// The head of each slot's chain. Their number is a power of two.
    pub fn heads(&self) -> &[StepId] {
        &self.heads
    }

    /// The step for this key that `holds`.
    pub fn find(
        &mut self,
        state: StateId,
        token: Token,
        mut holds: impl FnMut(StepId) -> bool,
    ) -> Option<StepId> {
        let slot = slot(state, token, self.heads.len() as u32 - 1);
        let (mut before, mut id, mut variants) = (None::<StepId>, self.heads[slot], 0);
        while id != StepId::EMPTY {
            let next = self.links[id.index()];
            if self.all[id.index()].token == token {
                let found = holds(id);
                variants += 1;
                if let Some(before) = before.filter(|_| found || variants >= MAX_VARIANTS) {
                    self.links[before.index()] = next;
                    if !found {
                        id = next;
                        continue;
                    }
                    self.links[id.index()] = std::mem::replace(&mut self.heads[slot], id);
                }
                if found {
                    return Some(id);
                }
            }
            (before, id) = (Some(id), next);
        }
        None
    }

    /// Each transition may bring one new state, which has two ids.
    pub fn insert(&mut self, transition: Transition) -> StepId {
        assert!((-1..=MAX_PUSHES as i16).contains(&transition.growth));
        self.all.push(transition);
        self.links.push(StepId::EMPTY);
        let mut unlinked = self.all.len() - 1..self.all.len();
        if self.all.len() * SPARSENESS > self.heads.len() {
            self.heads = vec![StepId::EMPTY; self.heads.len() * 4];
            unlinked.start = 1;
        }
        for index in unlinked {
            let Transition { state, token, .. } = self.all[index];
            let slot = slot(state, token, self.heads.len() as u32 - 1);
            self.links[index] = std::mem::replace(&mut self.heads[slot], StepId::at(index));
        }
        StepId::at(self.all.len() - 1)
    }
}
