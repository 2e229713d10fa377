//! The table from (state, token) to step.

use super::StepId;
use crate::lexer::Token;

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
    pub pop: bool,
    pub pushed: u8,
}

/// Transitions by step id, and an open-addressed index of them.
///
/// The lockstep loop only looks at a key's home slot. The index is sparse, and `find` moves what it
/// finds to the home slot, so that is nearly always enough.
#[derive(Debug)]
pub struct Transitions {
    /// The first never matches, and stands for an empty slot.
    all: Vec<Transition>,
    slots: Vec<u32>,
    shift: u32,
}

/// The fewest slots for each transition.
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
            pop: false,
            pushed: 0,
        };
        let empty = Transition { token: Token::END, ..idle };
        let mut table = Self { all: vec![empty, idle], slots: Vec::new(), shift: 0 };
        table.reindex(1 << 14);
        table
    }
}

/// The home slot of a key, in a table of `2^(64 - shift)` slots.
#[inline(always)]
pub fn home(state: StateId, token: Token, shift: u32) -> usize {
    let key = token.0 ^ u64::from(state.0) << 36;
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> shift) as usize
}

impl Transitions {
    pub fn all(&self) -> &[Transition] {
        &self.all
    }

    /// The slots, each an index into `all`, and the shift for `home`.
    pub fn index(&self) -> (&[u32], u32) {
        (&self.slots, self.shift)
    }

    /// The step for this key that `holds`.
    pub fn find(
        &mut self,
        state: StateId,
        token: Token,
        mut holds: impl FnMut(StepId) -> bool,
    ) -> Option<StepId> {
        let slot = self.variants(state, token).find(|&slot| holds(StepId(self.slots[slot])))?;
        Some(self.promote(slot))
    }

    pub fn insert(&mut self, transition: Transition) -> StepId {
        assert!(usize::from(transition.pushed) <= MAX_PUSHES);
        if self.all.len() * SPARSENESS > self.slots.len() {
            self.reindex(self.slots.len() * 4);
        }
        self.all.push(transition);
        self.place(self.all.len() - 1)
    }

    fn place(&mut self, id: usize) -> StepId {
        let Transition { state, token, .. } = self.all[id];
        let stale = self.variants(state, token).nth(MAX_VARIANTS - 1);
        let slot = stale.or_else(|| self.probe(state, token).find(|&slot| self.slots[slot] == 0));
        let slot = slot.expect("the index is never full");
        self.slots[slot] = id as u32;
        self.promote(slot)
    }

    /// Swaps a slot with its home. Both lie in one run of full slots, so probing still finds both.
    fn promote(&mut self, slot: usize) -> StepId {
        let id = self.slots[slot];
        let Transition { state, token, .. } = self.all[id as usize];
        self.slots.swap(slot, home(state, token, self.shift));
        StepId(id)
    }

    fn probe(&self, state: StateId, token: Token) -> impl Iterator<Item = usize> + use<> {
        let mask = self.slots.len() - 1;
        (home(state, token, self.shift)..).map(move |slot| slot & mask)
    }

    /// The slots that have this key.
    fn variants(&self, state: StateId, token: Token) -> impl Iterator<Item = usize> {
        self.probe(state, token).take_while(|&slot| self.slots[slot] != 0).filter(move |&slot| {
            let transition = &self.all[self.slots[slot] as usize];
            (transition.state, transition.token) == (state, token)
        })
    }

    fn reindex(&mut self, slots: usize) {
        self.slots = vec![0; slots];
        self.shift = u64::BITS - slots.ilog2();
        for id in 1..self.all.len() {
            self.place(id);
        }
    }
}
