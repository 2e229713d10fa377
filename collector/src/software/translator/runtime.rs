//! The routines at the start of every cache.
//!
//! Translated code calls for the recorder with a system call that the seccomp filter reports. A
//! breakpoint would not do: the kernel resets the handler of a blocked signal that it must force.

use super::Stage;
use super::asm::Asm;
use super::asm::Reg::{R11, Rax, Rcx, Rdx};
use super::layout::{CODE, CURSOR, ENTER, RETURN, SCRATCH, Slot, TARGET};
use crate::software::linux::{GADGET, TRAP_SYSCALL};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
const RDTSC: [u8; 2] = [0x0f, 0x31];

/// Offsets of routines in the cache, and addresses at which threads stop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runtime {
    /// Traps, with no register saved.
    pub trap: u32,
    /// Traps, with RCX saved.
    pub trap_with_rcx: u32,
    /// Makes the program's system call, with RCX saved, and goes on at the target slot.
    pub syscall: u32,
    /// Where a thread is while it is in one of the program's system calls.
    pub in_syscall: u64,
    /// Where a thread is when it has trapped at [`Runtime::MISS`].
    pub missed: u64,
    /// The address of a [`GADGET`].
    pub gadget: u64,
    /// Where blocks begin.
    pub end: u32,
}

impl Runtime {
    /// Traps, with RAX and RCX saved, for an indirect target. Empty table entries lead here.
    pub const MISS: u32 = 0;

    pub fn write(asm: &mut Asm) -> Self {
        let missed = trap_with_rax_and_rcx(asm);
        let trap = asm.here();
        asm.borrow(Stage::Logged, &[Rcx]);
        let trap_with_rcx = asm.here();
        asm.store(Rax.slot(), Rax);
        trap_with_rax_and_rcx(asm);

        // The log must have room for both ends, and for the next exit. Then the sum is negative.
        let syscall = asm.here();
        asm.mark(Stage::Logged, &[Rcx]);
        asm.load(Rcx, CURSOR);
        asm.raw(&[0x48, 0x8d, 0x49, 24]); // lea rcx, [rcx + 24]
        asm.store(SCRATCH, Rcx);
        asm.with_slot(&[0x0f, 0xb6], Rcx, Slot(SCRATCH.0 + 7)); // movzx ecx, byte
        let roomy = asm.unless_rcx_is_zero(Asm::forward_jump);
        asm.jump(trap_with_rcx);
        asm.bind(roomy);
        asm.store(Rax.slot(), Rax);
        asm.store(Rdx.slot(), Rdx);
        asm.mark(Stage::Logged, &[Rax, Rcx, Rdx]);
        asm.raw(&RDTSC);
        asm.log(ENTER, true);
        asm.mark(Stage::Entering, &[Rax, Rcx, Rdx]);
        asm.restore(&[Rax, Rdx]);
        // The kernel comes back here to restart a call, perhaps with another number in RAX.
        asm.mark(Stage::Entering, &[Rcx]);
        asm.raw(&SYSCALL);

        let in_syscall = CODE + u64::from(asm.here());
        asm.borrow(Stage::Returned, &[Rax, Rdx]);
        asm.raw(&RDTSC);
        asm.log(RETURN, true);
        asm.restore(&[Rdx]);
        // SYSCALL leaves the address of the next instruction in RCX.
        asm.load(Rcx, TARGET);
        asm.store(Rcx.slot(), Rcx);
        asm.mark(Stage::Logged, &[Rax, Rcx]);
        asm.look_up();

        let gadget = CODE + u64::from(asm.here());
        asm.raw(&GADGET);
        Self { trap, trap_with_rcx, syscall, in_syscall, missed, gadget, end: asm.here() }
    }
}

/// Returns the address at which the thread stops. The recorder never lets it go on from there.
fn trap_with_rax_and_rcx(asm: &mut Asm) -> u64 {
    asm.mark(Stage::Logged, &[Rax, Rcx]);
    asm.store(R11.slot(), R11);
    asm.mark(Stage::Logged, &[Rax, Rcx, R11]);
    asm.set(Rax as u8, TRAP_SYSCALL as u64);
    asm.raw(&SYSCALL);
    let stop = CODE + u64::from(asm.here());
    asm.raw(&[0x0f, 0x0b]); // ud2
    stop
}
