//! Moving through code within one step.

use super::basic_block::{Exit, empty_span};
use super::program::{BlockId, Reader};
use super::state::{Phase, State};
use super::step::{Effect, Fault, Rules};
use super::{GapCause, Span, Transfer};
use crate::packet::Tnt;

/// One step in the making.
pub struct Walk<'a, 'code> {
    pub state: State,
    pub rules: &'a Rules,
    pub code: &'a mut Reader<'code>,
    pub effect: &'a mut Effect,
}

/// Where a walk through code that needs no packets should end, besides at a branch that needs one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    Branch,
    Instruction(u64),
    /// The instruction that pauses tracing, with the target that the TIP.PGD gives.
    Pause(Option<u64>),
    Ptwrite,
    /// This many instructions into the step.
    Count(usize),
}

impl Walk<'_, '_> {
    /// Runs up to, but not including, the instruction at `ip`.
    pub fn reach(&mut self, ip: u64) -> Result<(), Fault> {
        let block = match self.walk_to(Goal::Instruction(ip)) {
            // What is at `ip` does not matter: it has not run.
            Err(_) if self.state.ip == ip => return Ok(()),
            block => block?,
        };
        let span = self
            .code
            .block(block)
            .before(ip, self.code.lengths())
            .ok_or_else(|| self.mismatch(block))?;
        self.effect.spans.extend((span.instructions > 0).then_some(span));
        self.state.ip = ip;
        Ok(())
    }

    pub fn ptwrite(&mut self) -> Result<(), Fault> {
        let block = self.walk_to(Goal::Ptwrite)?;
        if self.exit(block) != Exit::Ptwrite {
            return Err(self.mismatch(block));
        }
        self.leave(block, Transfer::Next, Some(self.end(block)));
        self.state.phase = Phase::Running;
        Ok(())
    }

    /// Runs `count` instructions.
    pub fn count(&mut self, count: usize) -> Result<(), Fault> {
        let block = self.walk_to(Goal::Count(count))?;
        let span = self.code.block(block).span;
        let lengths = &self.code.lengths()[span.lengths as usize..][..span.instructions.into()];
        let before =
            lengths.get(..count - self.instructions()).ok_or((GapCause::Mismatch, None))?;
        self.reach(span.start.wrapping_add(before.iter().copied().map(u64::from).sum()))
    }

    /// The instructions of the step so far.
    pub fn instructions(&self) -> usize {
        self.effect.spans.iter().map(|span| usize::from(span.instructions)).sum()
    }

    /// Runs `walk` as a step's first action, and undoes it if it fails.
    pub fn attempt(&mut self, walk: impl FnOnce(&mut Self) -> Result<(), Fault>) {
        let before = self.state;
        if walk(self).is_err() {
            self.state = before;
            self.effect.spans.clear();
            self.effect.pushes.clear();
        }
    }

    /// Runs the basic blocks that need no packet, and returns the first other one, not yet run.
    #[inline(always)]
    pub fn walk_to(&mut self, goal: Goal) -> Result<BlockId, Fault> {
        let spans_before = self.effect.spans.len();
        // Brent's cycle detection: without packets, coming back to an address repeats for ever.
        let (mut landmark, mut ran) = (self.state.ip, 0);
        for hops in 1usize.. {
            let State { ip, mode, .. } = self.state;
            let block = self.code.block_at(ip, mode).map_err(|cause| (cause, Some(ip)))?;
            let (transfer, target) = match self.exit(block) {
                Exit::Next | Exit::Ptwrite | Exit::MovCr3 => (Transfer::Next, self.end(block)),
                Exit::Jump(target) => (Transfer::Jump, target),
                Exit::Call(target) => (Transfer::Call, target),
                Exit::Conditional(_) | Exit::Return | Exit::Indirect(_) => return Ok(block),
            };
            let is_branch = transfer != Transfer::Next;
            if match goal {
                Goal::Branch => false,
                Goal::Instruction(ip) => {
                    self.code.block(block).before(ip, self.code.lengths()).is_some()
                }
                Goal::Pause(Some(ip)) => is_branch && target == ip,
                Goal::Pause(None) => {
                    self.exit(block) == Exit::MovCr3 || is_branch && self.is_filtered_out(target)
                }
                Goal::Ptwrite => self.exit(block) == Exit::Ptwrite,
                Goal::Count(count) => {
                    ran += usize::from(self.code.block(block).span.instructions);
                    ran > count
                }
            } {
                return Ok(block);
            }
            // A call to the next instruction only reads the IP, and the CPU does not count it.
            if transfer == Transfer::Call && target != self.end(block) {
                self.effect.pushes.push(self.end(block));
            }
            self.leave(block, transfer, Some(target));
            if target == landmark {
                break;
            }
            if hops.is_power_of_two() {
                landmark = target;
            }
        }
        self.effect.spans.truncate(spans_before);
        Err((GapCause::EndlessLoop, Some(self.state.ip)))
    }

    fn is_filtered_out(&mut self, ip: u64) -> bool {
        let filters = &self.rules.filters;
        !filters.is_empty() && !filters.iter().any(|filter| self.code.region(ip).passes(ip, filter))
    }

    #[inline]
    pub fn exit(&self, block: BlockId) -> Exit {
        self.code.block(block).exit
    }

    #[inline]
    pub fn end(&self, block: BlockId) -> u64 {
        self.code.block(block).span.end()
    }

    /// Runs a whole basic block.
    #[inline(always)]
    pub fn leave(&mut self, block: BlockId, transfer: Transfer, target: Option<u64>) {
        self.effect.spans.push(self.code.block(block).span.leaving(transfer, target));
        self.state.ip = target.unwrap_or(self.state.ip);
    }

    /// Runs a basic block whose branch does not fit the symbol.
    pub fn mismatch(&mut self, block: BlockId) -> Fault {
        self.leave(block, Transfer::Next, None);
        (GapCause::Mismatch, Some(self.code.block(block).span.last()))
    }

    /// A transfer that no instruction makes.
    pub fn jump_from(&mut self, ip: u64, transfer: Transfer, target: Option<u64>) {
        let region = self.code.region_at(ip);
        let span = Span { region, ..empty_span(ip, self.state.mode) };
        self.effect.spans.push(span.leaving(transfer, target));
    }

    pub fn begin(&mut self, ip: u64) {
        self.jump_from(ip, Transfer::Begin, Some(ip));
        self.go(Phase::Running, ip);
    }

    pub fn go(&mut self, phase: Phase, ip: u64) {
        let mode = self.state.next_mode;
        self.state = State { phase, ip, outcomes: Tnt::EMPTY, mode, next_mode: mode, ahead: 0 };
    }

    pub fn stop(&mut self, phase: Phase) {
        self.go(phase, 0);
    }

    pub fn lose(&mut self, fault: Fault, phase: Phase) {
        self.effect.gap = Some(fault);
        self.stop(phase);
    }
}
