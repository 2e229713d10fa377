//! The hot loop: cached steps of several blocks in turn.
//!
//! Each step waits for two loads that depend on the step before. Taking turns among blocks lets the
//! CPU overlap those waits, and since no branch depends on the trace, none is mispredicted.

#![expect(unsafe_code, reason = "bounds checks would double the instructions of a step")]

use std::hint::select_unpredictable;

use super::StepId;
use super::lane::Lane;
use super::return_stack::STORE;
use super::transitions::{NeedsId, Transition, Transitions, home};
use crate::RETURN_STACK_DEPTH;
use crate::lexer::Token;

/// The blocks decoded at once.
pub const LANES: usize = 4;
/// The steps of each lane between two deliveries to the sink.
pub const ROUNDS: usize = 1024;

/// The step that each lane took in each round.
pub type Tapes = [[StepId; ROUNDS]; LANES];
/// For each set of needs, a bit for each lane whose memory is known to meet it.
pub type Met = [u8; NeedsId::MAX as usize + 1];

/// Steps every lane once a round, from `round` on, until the tapes are full or a lane is stuck.
///
/// Returns the next round, and the stuck lane. A lane that missed a round has an empty step there.
pub fn run(
    lanes: &mut [Lane; LANES],
    transitions: &Transitions,
    met: &Met,
    tapes: &mut Tapes,
    mut round: usize,
) -> (usize, Option<usize>) {
    let (slots, shift) = transitions.index();
    let all = transitions.all();
    let mut states = lanes.each_ref().map(|lane| lane.state);
    let mut tokens = lanes.each_ref().map(|lane| {
        let rest = &lane.batch.tokens()[lane.token..];
        assert_eq!(rest.last(), Some(&Token::END));
        rest.as_ptr()
    });
    let mut tops = lanes.each_mut().map(|lane| {
        lane.stack.make_room();
        lane.stack.slots.as_mut_ptr().wrapping_add(lane.stack.top)
    });

    let mut stuck = None;
    'rounds: while round < ROUNDS {
        for lane in 0..LANES {
            let (state, top) = (states[lane], tops[lane]);
            // SAFETY:
            // - A lane only moves past a token that has a transition. No transition from a state
            //   that takes tokens has `Token::END`, which is the last one.
            // - `home` is below the number of slots, and each slot is an index into `all`.
            // - `make_room` left space for `ROUNDS` steps that each pop one entry or push
            //   `MAX_PUSHES`, and for the stores at both ends of the live entries.
            // - `pushes` is followed by four more initialised bytes of its transition.
            unsafe {
                let token =
                    select_unpredictable(state.takes_token(), *tokens[lane], Token((*top).into()));
                let id = *slots.get_unchecked(home(state, token, shift));
                let step: &Transition = all.get_unchecked(id as usize);
                if step.token != token
                    || step.state != state
                    || met[usize::from(step.needs)] & 1 << lane == 0
                {
                    stuck = Some(lane);
                    break 'rounds;
                }
                tokens[lane] = tokens[lane].add(state.takes_token().into());
                states[lane] = step.next;
                tapes[lane][round] = StepId(id);

                let pushes = (&raw const *step).byte_add(std::mem::offset_of!(Transition, pushes));
                let top = top.sub(step.pop.into());
                top.add(1).cast::<[u32; STORE]>().write(pushes.cast::<[u32; STORE]>().read());
                let top = top.add(step.pushed.into());
                top.sub(RETURN_STACK_DEPTH + STORE - 1).cast::<[u32; STORE]>().write([0; STORE]);
                tops[lane] = top;
            }
        }
        round += 1;
    }

    for (index, lane) in lanes.iter_mut().enumerate() {
        lane.state = states[index];
        lane.token =
            (tokens[index].addr() - lane.batch.tokens().as_ptr().addr()) / size_of::<Token>();
        lane.stack.top = (tops[index].addr() - lane.stack.slots.as_ptr().addr()) / size_of::<u32>();
    }
    if let Some(first) = stuck {
        tapes[first..].iter_mut().for_each(|tape| tape[round] = StepId::default());
        round += 1;
    }
    (round, stuck)
}
