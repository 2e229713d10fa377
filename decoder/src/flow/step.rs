//! The definition of the decoder: what one symbol does in one state.
//!
//! Code is walked lazily, only as far as a symbol proves that it ran.

use super::basic_block::Exit;
use super::program::Reader;
use super::state::{Phase, State};
use super::walk::{Goal, Walk};
use super::{Far, GapCause, Pause, Span, Transfer};
use crate::cpu::Quirks;
use crate::lexer::Symbol;
use crate::setup::Filter;

/// What the recording's setup adds to the SDM's rules.
#[derive(Clone, Debug)]
pub struct Rules {
    pub quirks: Quirks,
    pub compresses_returns: bool,
    pub filters: Vec<Filter>,
}

/// What a step did, in the order of the fields.
#[derive(Debug, Default)]
pub struct Effect {
    pub spans: Vec<Span>,
    /// Whether the return stack loses its top.
    pub pop: bool,
    pub pushes: Vec<u64>,
    /// A gap opens, which also empties the return stack.
    pub gap: Option<Fault>,
    pub pause: Option<Pause>,
}

/// Why the flow was lost, and at which instruction.
pub type Fault = (GapCause, Option<u64>);

/// Takes one step. Returns the next state, and replaces `effect`.
pub fn step(
    state: State,
    symbol: Symbol,
    rules: &Rules,
    code: &mut Reader,
    effect: &mut Effect,
) -> State {
    effect.spans.clear();
    effect.pushes.clear();
    (effect.pop, effect.gap, effect.pause) = (false, None, None);
    let mut walk = Walk { state, rules, code, effect };
    match symbol {
        Symbol::Mode(mode) => walk.state.next_mode = mode,
        Symbol::Overflow if state.phase == Phase::Overflowed => {}
        Symbol::Overflow => walk.lose((GapCause::Overflow, None), Phase::Overflowed),
        _ if state.phase.in_gap() => walk.recover(symbol),
        _ => {
            let followed =
                if state.phase == Phase::Off { walk.wake(symbol) } else { walk.follow(symbol) };
            if let Err(fault) = followed {
                let pending = !walk.state.outcomes.is_empty() && rules.quirks.defers_tips;
                walk.lose(fault, if pending { Phase::LostAfterTnt } else { Phase::Lost });
                walk.recover(symbol);
            }
        }
    }
    if !rules.compresses_returns {
        walk.effect.pop = false;
        walk.effect.pushes.clear();
    }
    walk.state
}

impl Walk<'_, '_> {
    /// Takes a symbol while tracing is off.
    fn wake(&mut self, symbol: Symbol) -> Result<(), Fault> {
        match symbol {
            Symbol::Enable(Some(ip)) => self.begin(ip),
            Symbol::Start(ip) => self.go(Phase::Synced, ip),
            Symbol::Garbage => return Err((GapCause::BadPacket, None)),
            Symbol::Tnt(_) | Symbol::MoreTnt(_) | Symbol::Tip(_) | Symbol::Enable(None) => {
                return Err((GapCause::Mismatch, None));
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes a symbol in a gap, and resumes if it gives a usable address.
    fn recover(&mut self, symbol: Symbol) {
        let phase = self.state.phase;
        match symbol {
            Symbol::Tnt(_) | Symbol::MoreTnt(_) | Symbol::Return(_) | Symbol::Garbage
                if self.rules.quirks.defers_tips =>
            {
                self.state.phase = Phase::LostAfterTnt;
            }
            Symbol::Disable(_) | Symbol::ReachOff => self.stop(Phase::Off),
            Symbol::Enable(Some(ip)) if phase == Phase::Overflowed => self.begin(ip),
            Symbol::Fup(ip) if phase == Phase::Overflowed => self.go(Phase::Synced, ip),
            // An event's FUP does not say that tracing is on.
            Symbol::Reach(_) if phase == Phase::Overflowed => {}
            Symbol::Tip(_) if phase == Phase::LostAfterTnt => {}
            Symbol::Tip(Some(ip))
            | Symbol::Enable(Some(ip))
            | Symbol::Fup(ip)
            | Symbol::Abort(ip)
            | Symbol::Reach(ip)
            | Symbol::Start(ip)
                if self.code.region(ip).bytes.is_empty() =>
            {
                self.stop(Phase::Lost);
            }
            Symbol::Enable(Some(ip)) => self.begin(ip),
            Symbol::Tip(Some(ip)) | Symbol::Reach(ip) | Symbol::Start(ip) => {
                self.go(Phase::Running, ip)
            }
            Symbol::Fup(ip) | Symbol::Abort(ip) => self.go(Phase::Interrupted, ip),
            _ => {}
        }
    }

    /// Takes a symbol while the next instruction is known.
    fn follow(&mut self, symbol: Symbol) -> Result<(), Fault> {
        let State { phase, ip, .. } = self.state;
        let ahead = std::mem::take(&mut self.state.ahead);
        match (phase, symbol) {
            (_, Symbol::Garbage) => return Err((GapCause::BadPacket, None)),
            (_, Symbol::Return(address)) => {
                let block = self.walk_to(Goal::Branch)?;
                self.leave(block, Transfer::Return, address);
                self.effect.pop = true;
                self.state.ip = address
                    .ok_or((GapCause::UnknownReturn, Some(self.code.block(block).span.last())))?;
                self.follow_outcomes()?;
            }
            (Phase::AwaitingTip, Symbol::MoreTnt(more)) => self.state.outcomes.extend(more),
            (Phase::AwaitingTip, Symbol::Tip(target)) => self.follow_tip(target)?,
            (Phase::AwaitingTip | Phase::Interrupted, Symbol::Ptwrite | Symbol::Count(_)) => {}
            (Phase::AwaitingTip, _) => {
                let block = self.walk_to(Goal::Branch)?;
                return Err(self.mismatch(block));
            }
            (Phase::Interrupted, Symbol::Tip(target)) => {
                self.jump_from(ip, Transfer::Interrupt, target);
                self.go(Phase::Running, target.ok_or((GapCause::Mismatch, Some(ip)))?);
            }
            (Phase::Interrupted, Symbol::Disable(target)) => self.interrupt(target),
            (Phase::Synced, Symbol::Enable(Some(ip))) => self.begin(ip),
            (Phase::Synced, Symbol::ReachOff) => self.stop(Phase::Off),
            (_, Symbol::Enable(_) | Symbol::ReachOff) => {
                return Err((GapCause::Mismatch, Some(ip)));
            }
            (_, Symbol::Tnt(outcomes) | Symbol::MoreTnt(outcomes)) => {
                self.state.outcomes = outcomes;
                self.follow_outcomes()?;
            }
            (_, Symbol::Tip(target)) => self.follow_tip(target)?,
            (_, Symbol::Disable(target)) => self.disable(target)?,
            (_, Symbol::Abort(ip)) if self.rules.quirks.bdm64 => {
                self.attempt(|walk| walk.reach(ip));
                self.go(Phase::Interrupted, ip);
            }
            (_, Symbol::Fup(ip) | Symbol::Abort(ip)) => {
                self.reach(ip)?;
                self.state.phase = Phase::Interrupted;
            }
            (_, Symbol::Reach(ip) | Symbol::Start(ip)) => {
                self.reach(ip)?;
                self.go(Phase::Running, ip);
            }
            // These only place an event in the flow, which the next packet decides either way.
            (_, Symbol::Ptwrite) => {
                self.attempt(Self::ptwrite);
                self.state.ahead =
                    u16::try_from(usize::from(ahead) + self.instructions()).unwrap_or(u16::MAX);
            }
            (_, Symbol::Count(count)) => {
                self.attempt(|walk| walk.count(count.saturating_sub(ahead).into()))
            }
            (_, Symbol::Mode(_) | Symbol::Overflow) => {}
        }
        Ok(())
    }

    /// Uses up the outcomes, or stops before a basic block whose branch needs an address.
    fn follow_outcomes(&mut self) -> Result<(), Fault> {
        self.state.phase = Phase::Running;
        while !self.state.outcomes.is_empty() {
            let block = self.walk_to(Goal::Branch)?;
            if let Exit::Indirect(_) = self.exit(block) {
                self.state.phase = Phase::AwaitingTip;
                break;
            }
            match (self.exit(block), self.state.outcomes.next() == Some(true)) {
                (Exit::Conditional(target), true) => {
                    self.leave(block, Transfer::Taken, Some(target))
                }
                (Exit::Conditional(_), false) => {
                    self.leave(block, Transfer::NotTaken, Some(self.end(block)));
                }
                (_, taken) if !taken || !self.rules.compresses_returns => {
                    return Err(self.mismatch(block));
                }
                _ => match self.effect.pushes.pop() {
                    Some(address) => self.leave(block, Transfer::Return, Some(address)),
                    None => {
                        self.state.phase = Phase::AwaitingReturn;
                        break;
                    }
                },
            }
        }
        Ok(())
    }

    fn follow_tip(&mut self, target: Option<u64>) -> Result<(), Fault> {
        let block = self.walk_to(Goal::Branch)?;
        match (self.exit(block), target) {
            (Exit::Return, Some(_)) => {
                self.effect.pop = self.effect.pushes.pop().is_none();
                self.leave(block, Transfer::Return, target);
            }
            (Exit::Indirect(transfer), Some(_)) => {
                if transfer == Transfer::IndirectCall {
                    self.effect.pushes.push(self.end(block));
                }
                self.leave(block, transfer, target);
            }
            _ => return Err(self.mismatch(block)),
        }
        self.state.mode = self.state.next_mode;
        self.follow_outcomes()
    }

    /// Runs up to the instruction that pauses tracing. Its partner is not traced, so a call or a
    /// return there leaves the return stack alone.
    fn disable(&mut self, target: Option<u64>) -> Result<(), Fault> {
        let block = self.walk_to(Goal::Pause(target))?;
        let (transfer, target) = match self.exit(block) {
            Exit::Conditional(_) if target == Some(self.end(block)) => (Transfer::NotTaken, target),
            Exit::Conditional(taken) if target.is_none_or(|ip| ip == taken) => {
                (Transfer::Taken, target)
            }
            Exit::Conditional(_) => return Err(self.mismatch(block)),
            Exit::Jump(target) => (Transfer::Jump, Some(target)),
            Exit::Call(target) => (Transfer::Call, Some(target)),
            Exit::Return => (Transfer::Return, target),
            Exit::Indirect(transfer) => (transfer, target),
            Exit::Next | Exit::Ptwrite | Exit::MovCr3 => (Transfer::Next, target),
        };
        self.leave(block, transfer, target);
        self.effect.pause = Some(Pause::Hardware);
        self.stop(Phase::Off);
        Ok(())
    }

    /// Pauses before the next instruction.
    fn interrupt(&mut self, target: Option<u64>) {
        let vm_entry = Transfer::Far(Far::VmEntry);
        if self.rules.quirks.skd022
            && let Ok(block) = self.code.block_at(self.state.ip, self.state.mode)
            && (self.code.block(block).span.instructions, self.exit(block))
                == (1, Exit::Indirect(vm_entry))
        {
            self.leave(block, vm_entry, target);
            self.effect.pause = Some(Pause::Hardware);
        } else {
            self.jump_from(self.state.ip, Transfer::Interrupt, target);
            self.effect.pause = Some(Pause::Software);
        }
        self.stop(Phase::Off);
    }
}
