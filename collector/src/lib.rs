//! Records Intel Processor Trace on Linux.

pub mod hardware;
mod images;
mod machine;
mod maps;
pub mod sampling;
mod signals;
mod sink;
mod snapshot;
pub mod software;

pub use sink::{Content, Record, Sink};
pub use snapshot::Snapshot;
