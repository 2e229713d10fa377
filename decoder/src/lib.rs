//! Intel Processor Trace packets, time and instruction flow.

pub mod clock;
pub mod cpu;
pub mod encoder;
pub mod ids;
pub mod packet;
pub mod setup;
pub mod sideband;

/// The most return addresses that a CPU keeps for return compression.
const RETURN_STACK_DEPTH: usize = 64;
