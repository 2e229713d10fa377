//! Records Intel Processor Trace on Linux.

mod sink;

pub use sink::{Content, Record, Sink};
