//! The kernel's interfaces, behind safe ones.
#![expect(unsafe_code, reason = "ptrace, seccomp and shared memory have no safe interface")]

mod events;
mod filter;
mod launch;
mod shared;
mod tracee;

pub use events::{Event, Events};
pub use filter::{ARCH_GS, TRAP_SYSCALL};
pub use launch::launch;
pub use shared::Shared;
pub use tracee::{GADGET, Injector, Registers, Tracee};
