//! The hot loop: cached steps of several blocks in turn.
//!
//! Each step waits for two loads that depend on the step before. Taking turns among blocks lets the
//! CPU overlap those waits, and since no branch depends on the trace, none is mispredicted.
//!
//! No store's address depends on its own step's loads. A load from a return stack waits for the
//! addresses of all earlier stores, so the lanes would not overlap.

#![expect(unsafe_code, reason = "bounds checks would double the instructions of a step")]

use std::hint::select_unpredictable;

use super::StepId;
use super::lane::Lane;
use super::needs::Met;
use super::return_stack::STORE;
use super::transitions::{Row, Transition, Transitions};
use crate::RETURN_STACK_DEPTH;
use crate::lexer::Token;

/// The blocks decoded at once.
pub const LANES: usize = 6;
/// The steps of each lane between two deliveries to the sink.
pub const ROUNDS: usize = 1024;

/// The step that each lane took in each round.
pub type Tapes = [[StepId; ROUNDS]; LANES];

static IDLE_TOKENS: [Token; ROUNDS] = [Token(0); ROUNDS];

/// Steps every lane once a round, from `round` on, until the tapes are full or a lane is stuck.
/// Without `RETURNS`, no state may take a return address, and the stacks are left alone.
/// Without `CHECKED`, every step must hold in the memory of every lane that has work.
///
/// Returns the next round, and the stuck lane. A lane that missed a round has an empty step there.
pub fn run<const RETURNS: bool, const CHECKED: bool>(
    lanes: &mut [Lane; LANES],
    transitions: &Transitions,
    met: &Met,
    tapes: &mut Tapes,
    mut round: usize,
) -> (usize, Option<usize>) {
    let (slots, all) = (transitions.slots(), transitions.all().as_ptr());
    let mut starts = [Transition::to(Row::IDLE); LANES];
    let mut tokens = [IDLE_TOKENS.as_ptr(); LANES];
    let mut tops = [std::ptr::null_mut(); LANES];
    for (index, lane) in lanes.iter_mut().enumerate() {
        if lane.row != Row::IDLE {
            assert!(
                lane.token < lane.batch.tokens().len()
                    && lane.row.slot(Token(u64::MAX)) < slots.len()
            );
            (starts[index].next, tokens[index]) =
                (lane.row, lane.batch.tokens()[lane.token..].as_ptr());
        }
        lane.stack.make_room();
        tops[index] = lane.stack.slots.as_mut_ptr().wrapping_add(lane.stack.top);
    }
    // One pointer to its last step takes the place of each lane's row, since registers are short.
    let mut lasts: [*const Transition; LANES] = starts.each_ref().map(|start| start as _);

    let first_round = round;
    let mut stuck = None;
    let tape = tapes.as_flattened_mut().as_mut_ptr();
    let (mut column, end) = (tape.wrapping_add(round), tape.wrapping_add(ROUNDS));
    'rounds: while column < end {
        for lane in 0..LANES {
            // SAFETY:
            // - A lane only moves past a token that has a transition. `Token::END`, which is a
            //   batch's last, has none. An idle lane has a token for each round.
            // - Rows lie within the slots, and each of their slots is the id of a transition.
            // - `make_room` left space for `ROUNDS` steps that each pop one entry or push
            //   `MAX_PUSHES`, and for the stores at both ends of the live entries.
            // - `column` is in the first tape, and the others follow it.
            // - `pushes` is followed by four more initialised bytes of its transition.
            unsafe {
                let (row, top) = ((*lasts[lane]).next, tops[lane]);
                let takes_token = !RETURNS || row.takes_token();
                let token = select_unpredictable(takes_token, *tokens[lane], Token((*top).into()));
                let id = *slots.get_unchecked(row.slot(token));
                let step = all.byte_add(id.0 as usize * (size_of::<Transition>() / StepId::STRIDE));
                if (*step).token != token
                    || CHECKED && met[usize::from((*step).needs)] & 1 << lane == 0
                {
                    stuck = rarely(lane);
                    break 'rounds;
                }
                tokens[lane] = tokens[lane].add(takes_token.into());
                lasts[lane] = step;
                column.add(lane * ROUNDS).write(id);
                if RETURNS {
                    let pushes = step
                        .byte_add(std::mem::offset_of!(Transition, pushes))
                        .cast::<[u32; STORE]>();
                    top.add(takes_token.into()).cast::<[u32; STORE]>().write(pushes.read());
                    top.sub(RETURN_STACK_DEPTH + STORE - 1)
                        .cast::<[u32; STORE]>()
                        .write([0; STORE]);
                    tops[lane] = top.offset((*step).growth.into());
                }
            }
        }
        column = column.wrapping_add(1);
    }
    round = (column.addr() - tape.addr()) / size_of::<StepId>();

    for (index, lane) in lanes.iter_mut().enumerate() {
        let end = round + usize::from(stuck.is_some_and(|stuck| index < stuck));
        if end > first_round && lane.row != Row::IDLE {
            lane.last = tapes[index][end - 1];
            lane.row = transitions.all()[lane.last.index()].next;
            lane.token =
                (tokens[index].addr() - lane.batch.tokens().as_ptr().addr()) / size_of::<Token>();
            if RETURNS {
                lane.stack.settle(
                    (tops[index].addr() - lane.stack.slots.as_ptr().addr()) / size_of::<u32>(),
                );
            }
        }
    }
    if let Some(first) = stuck {
        tapes[first..].iter_mut().for_each(|tape| tape[round] = StepId::EMPTY);
        round += 1;
    }
    (round, stuck)
}

/// Keeps the work of leaving the loop out of it.
#[cold]
#[inline(never)]
fn rarely(lane: usize) -> Option<usize> {
    Some(std::hint::black_box(lane))
}
