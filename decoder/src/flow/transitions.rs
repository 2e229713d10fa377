//! The table from (state, token) to step.
//!
//! Each state has a small hash table of its own, its row. Rows lie in the order in which they were
//! made, which keeps those of one piece of code close together in a large program.

use super::StepId;
use super::needs::{NEEDS_NOTHING, NeedsId};
use crate::lexer::Token;

/// An interned state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub u32);

/// Where a state's slots are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Row {
    /// The first slot. It is odd if the state takes a token next, and even if a return address.
    base: u32,
    /// One less than the number of slots.
    mask: u32,
}

impl Row {
    /// The row of a lane with nothing to do. It steps to itself for ever, to no effect.
    pub const IDLE: Self = Self { base: 1, mask: 0 };

    pub fn takes_token(self) -> bool {
        self.base & 1 != 0
    }

    #[inline(always)]
    pub fn slot(self, token: Token) -> usize {
        (self.base + (token.0 as u32 & self.mask)) as usize
    }
}

/// The most return addresses that a transition pushes by itself.
pub const MAX_PUSHES: usize = 3;

/// What the lockstep loop needs of a step, in half a cache line.
#[derive(Clone, Copy, Debug)]
#[repr(C, align(32))]
pub struct Transition {
    /// `Token::NEVER` for a step that the loop must hand back.
    pub token: Token,
    /// It may be a row that its state has outgrown. That lacks newer steps, but has no wrong ones.
    pub next: Row,
    pub pushes: [u32; MAX_PUSHES],
    pub needs: NeedsId,
    /// What is added to the depth of the return stack. A state that takes a return address has
    /// popped it before the pushes. Any other pops only if it pushes nothing.
    pub growth: i16,
}

impl Transition {
    /// One that only leads to `next`.
    pub fn to(next: Row) -> Self {
        Self { token: Token(0), next, pushes: [0; MAX_PUSHES], needs: NEEDS_NOTHING, growth: 0 }
    }
}

/// Transitions by step, and the rows that find them. Each slot heads a chain.
///
/// The lockstep loop only looks at the head of a chain. Rows grow when two tokens meet in a slot,
/// and `find` moves what it finds to the head, so that is nearly always enough.
#[derive(Debug)]
pub struct Transitions {
    /// The first is never taken, and ends each chain.
    all: Vec<Transition>,
    /// Each one's real token, and the next in its chain.
    links: Vec<(Token, StepId)>,
    /// Each row's slots, after one that holds the number of its state.
    slots: Vec<StepId>,
    /// By state, its latest row and the number of its transitions.
    rows: Vec<(Row, u32)>,
}

const FIRST_ROW_LEN: u32 = 4;
/// A row stops growing when it has this many slots for each transition.
const SPARSENESS: u32 = 32;
/// The most steps kept for one key, each for other code. Rewritten code would else pile them up.
const MAX_VARIANTS: usize = 4;

impl Default for Transitions {
    fn default() -> Self {
        let idle = Transition::to(Row::IDLE);
        let all = vec![Transition { token: Token::NEVER, ..idle }, idle];
        Self {
            all,
            links: vec![(Token(0), StepId::EMPTY); 2],
            slots: vec![StepId::EMPTY, StepId::at(1)],
            rows: Vec::new(),
        }
    }
}

impl Transitions {
    pub fn all(&self) -> &[Transition] {
        &self.all
    }

    /// Every row lies within these, and all of its slots are ids of transitions.
    pub fn slots(&self) -> &[StepId] {
        &self.slots
    }

    #[inline]
    pub fn token(&self, step: StepId) -> Token {
        self.links[step.index()].0
    }

    pub fn add_state(&mut self, takes_token: bool) -> StateId {
        let state = StateId(self.rows.len() as u32);
        let row = self.add_row(state, takes_token, FIRST_ROW_LEN);
        self.rows.push((row, 0));
        state
    }

    pub fn row(&self, state: StateId) -> Row {
        self.rows[state.0 as usize].0
    }

    pub fn state(&self, row: Row) -> StateId {
        StateId(self.slots[row.base as usize - 1].0)
    }

    /// Points `step` at the latest row of the state that it leads to.
    pub fn refresh(&mut self, step: StepId) {
        let next = self.all[step.index()].next;
        if next != Row::IDLE {
            self.all[step.index()].next = self.row(self.state(next));
        }
    }

    /// The step for this key that `holds`.
    pub fn find(
        &mut self,
        state: StateId,
        token: Token,
        mut holds: impl FnMut(&Transition) -> bool,
    ) -> Option<StepId> {
        let (mut before, mut id, mut variants) =
            (None::<StepId>, self.slots[self.row(state).slot(token)], 0);
        while id != StepId::EMPTY {
            let matches = self.token(id) == token;
            let found = matches && holds(&self.all[id.index()]);
            variants += usize::from(matches);
            let next = self.links[id.index()].1;
            match before {
                None if found => return Some(id),
                Some(before) if found || matches && variants >= MAX_VARIANTS => {
                    self.links[before.index()].1 = next
                }
                _ => before = Some(id),
            }
            if found {
                self.put_first(state, id);
                return Some(id);
            }
            id = next;
        }
        None
    }

    pub fn insert(&mut self, state: StateId, token: Token, transition: Transition) -> StepId {
        assert!(
            (-1..=MAX_PUSHES as i16).contains(&transition.growth) && transition.token != Token::END
        );
        let id = StepId::at(self.all.len());
        self.all.push(transition);
        self.links.push((token, StepId::EMPTY));
        self.rows[state.0 as usize].1 += 1;
        self.put_first(state, id);
        id
    }

    /// Makes a step that is in no chain the head of its own.
    fn put_first(&mut self, state: StateId, id: StepId) {
        let ((row, count), token) = (self.rows[state.0 as usize], self.token(id));
        let head = self.slots[row.slot(token)];
        if head != StepId::EMPTY && self.token(head) != token && row.mask / SPARSENESS < count {
            let larger = self.add_row(state, row.takes_token(), 4 * (row.mask + 1));
            self.rows[state.0 as usize].0 = larger;
            for slot in row.base..=row.base + row.mask {
                let mut moving = self.slots[slot as usize];
                while moving != StepId::EMPTY {
                    moving = self.link(larger, moving);
                }
            }
        }
        self.link(self.row(state), id);
    }

    /// Returns what came after `id` in the chain that it was in.
    fn link(&mut self, row: Row, id: StepId) -> StepId {
        let slot = row.slot(self.token(id));
        let head = std::mem::replace(&mut self.slots[slot], id);
        std::mem::replace(&mut self.links[id.index()].1, head)
    }

    fn add_row(&mut self, state: StateId, takes_token: bool, len: u32) -> Row {
        let first_free = self.slots.len() as u32 + 1;
        let base = first_free + u32::from((first_free & 1 != 0) != takes_token);
        self.slots.resize((base + len) as usize, StepId::EMPTY);
        self.slots[base as usize - 1] = StepId(state.0);
        Row { base, mask: len - 1 }
    }
}
