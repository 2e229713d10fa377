//! Copies a program's code into a cache, with instructions that log each way out of a block.
//!
//! A block runs through conditional branches that are not taken, so one log entry stands for
//! several branches. Added code changes no flag and touches no stack, and each of its
//! instructions has a [`Mark`] from which the program's own state can be recovered.

mod asm;
mod block;
mod cache;
mod emit;
mod guards;
pub mod layout;
mod runtime;

pub use asm::{Reg, Saved};
pub use block::Block;
pub use cache::Cache;

/// One way out of a block. The log holds indices of these.
#[derive(Clone, Copy, Debug)]
pub struct Exit {
    /// The first address of the block, and so the target of an indirect branch before it.
    pub block: u64,
    /// The address of the instruction that leaves.
    pub from: u64,
    /// Where it goes. Unused if that is in the thread's target slot.
    pub to: u64,
    /// The length of the instruction.
    pub len: u8,
    /// The conditional branches that were not taken on the way.
    pub passed: u8,
    pub kind: ExitKind,
}

impl Exit {
    /// The address after the instruction that leaves.
    pub fn next(&self) -> u64 {
        self.from + u64::from(self.len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitKind {
    /// A conditional branch was taken.
    Taken,
    /// A direct jump, or the end of a block that was cut short.
    Jump,
    Call,
    IndirectJump,
    IndirectCall,
    /// A return that drops this many bytes of arguments.
    Return(u16),
    /// The system call at `to` comes next.
    Syscall,
    /// A software interrupt ran.
    Interrupt,
    /// The code at `to` is no longer what was translated.
    Stale,
}

impl ExitKind {
    pub fn is_indirect(self) -> bool {
        matches!(self, Self::IndirectJump | Self::IndirectCall | Self::Return(_))
    }
}

/// How far the program has come, from one address in the cache up to the next mark.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    /// The offset in the cache.
    pub at: u32,
    /// The registers whose values are in the thread's slots.
    pub saved: Saved,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The instruction at `pc` is next, after `passed` untaken branches that are not in the log.
    Before { pc: u64, passed: u8 },
    /// As `Before`, in code that was copied byte for byte, so `pc` moves along.
    Copied { pc: u64, passed: u8 },
    /// This exit's instruction has run, but is not in the log.
    Leaving(u32),
    /// The log tells all.
    Logged,
    /// The log holds a system call that has not been made.
    Entering,
    /// A system call has been made.
    Returned,
}
