//! Random programs of real x86-64 instructions, and a thread that runs one.

use fastrand::Rng;

use crate::cpu::Cpu;

/// Every program is here, just below a boundary of IP compression.
pub(crate) const BASE: u64 = 0x7f00_ffff_f000;
/// The instructions of a function, the last of which returns.
const FUNCTION_LEN: usize = 40;

/// Functions that loop, branch, and call those after them. The first is an endless loop.
#[derive(Clone, Debug)]
pub struct Program {
    /// The machine code.
    pub code: Vec<u8>,
    ops: Vec<Op>,
    addresses: Vec<u64>,
}

/// Targets are indices of instructions.
#[derive(Clone, Copy, Debug)]
enum Op {
    Nop(usize),
    /// It is taken this many times in 256.
    Branch(usize, u8),
    Jump(usize),
    Call(usize),
    /// To one of the next few instructions.
    Switch(usize),
    /// To one of a few functions from this one on.
    Dispatch(usize, usize),
    Return,
    Syscall,
}

impl Program {
    pub(crate) fn random(rng: &mut Rng, functions: usize) -> Self {
        let functions = functions.max(2);
        let mut ops = Vec::new();
        for function in 0..functions {
            let (first, last) = (function * FUNCTION_LEN, (function + 1) * FUNCTION_LEN - 1);
            for index in first..last {
                let callee = (function + 1 < functions).then(|| rng.usize(function + 1..functions));
                let ahead = rng.usize(index + 1..=last.min(index + 6));
                ops.push(match (rng.u8(..100), callee) {
                    (0..14, _) => {
                        Op::Branch(ahead, rng.choice([0, 0, 0, 255, 255, 4, 250, 128]).unwrap_or(0))
                    }
                    (14..16, _) => {
                        Op::Branch(rng.usize(first.max(index.saturating_sub(5))..=index), 160)
                    }
                    (16..18, _) => Op::Jump(ahead),
                    (18..20, Some(callee)) => Op::Call(callee * FUNCTION_LEN),
                    (20, _) => Op::Switch(ahead),
                    (21, Some(callee)) => Op::Dispatch(callee, functions.min(callee + 3)),
                    (22, _) if rng.u8(..16) == 0 => Op::Syscall,
                    _ if function == 0 => Op::Dispatch(1, functions),
                    _ => Op::Nop(rng.usize(1..=4)),
                });
            }
            ops.push(if function == 0 { Op::Switch(0) } else { Op::Return });
        }
        let lens = ops.iter().map(|op| op.assemble(|_| 0).len() as u64);
        let addresses: Vec<_> = lens
            .chain([0])
            .scan(BASE, |next, len| Some(std::mem::replace(next, *next + len)))
            .collect();
        let assemble = |(op, next): (&Op, &u64)| {
            op.assemble(|target| addresses[target].wrapping_sub(*next) as u32)
        };
        Self { code: ops.iter().zip(&addresses[1..]).flat_map(assemble).collect(), ops, addresses }
    }
}

impl Op {
    fn assemble(self, displacement: impl Fn(usize) -> u32) -> Vec<u8> {
        let relative =
            |opcode: &[u8], target| [opcode, &displacement(target).to_le_bytes()].concat();
        match self {
            Self::Nop(len) => [&b"\x66\x66\x66"[..len - 1], b"\x90"].concat(),
            Self::Branch(target, _) => relative(b"\x0f\x84", target),
            Self::Jump(target) => relative(b"\xe9", target),
            Self::Call(target) => relative(b"\xe8", target),
            Self::Switch(_) => b"\xff\xe0".into(),
            Self::Dispatch(..) => b"\xff\xd3".into(),
            Self::Return => b"\xc3".into(),
            Self::Syscall => b"\x0f\x05".into(),
        }
    }
}

/// A thread's registers and stack.
#[derive(Clone, Debug, Default)]
pub(crate) struct Context {
    next: usize,
    stack: Vec<usize>,
}

impl Context {
    pub fn ip(&self, program: &Program) -> u64 {
        program.addresses[self.next]
    }

    /// Runs one instruction. Returns false if that was a system call, which pauses tracing.
    pub fn step(&mut self, program: &Program, rng: &mut Rng, cpu: &mut Cpu) -> bool {
        let (op, after) = (program.ops[self.next], self.next + 1);
        let mut taken = false;
        self.next = match op {
            Op::Nop(_) | Op::Syscall => after,
            Op::Branch(target, odds) => {
                taken = odds == u8::MAX || rng.u8(..) < odds;
                if taken { target } else { after }
            }
            Op::Jump(target) | Op::Call(target) => target,
            Op::Switch(last) => rng.usize(after.min(last)..=last),
            Op::Dispatch(first, end) => rng.usize(first..end) * FUNCTION_LEN,
            Op::Return => {
                // Now and then it unwinds further, as longjmp does.
                if rng.u16(..1000) == 0 {
                    self.stack.truncate(1);
                }
                self.stack.pop().unwrap_or(0)
            }
        };
        let ip = self.ip(program);
        if let Op::Call(_) | Op::Dispatch(..) = op {
            self.stack.push(after);
            // The CPU does not count a direct call to the next instruction.
            if matches!(op, Op::Dispatch(..)) || self.next != after {
                cpu.call(program.addresses[after]);
            }
        }
        match op {
            Op::Branch(..) => cpu.encoder.branch(taken),
            Op::Switch(_) | Op::Dispatch(..) => cpu.encoder.indirect(ip),
            Op::Return => cpu.encoder.ret(ip),
            Op::Syscall => cpu.encoder.disable(),
            Op::Nop(_) | Op::Jump(_) | Op::Call(_) => {}
        }
        !matches!(op, Op::Syscall)
    }
}
