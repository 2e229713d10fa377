//! Records Intel Processor Trace on Linux.
#![allow(dead_code)]

pub mod hardware;
mod images;
mod machine;
mod maps;
mod signals;
mod sink;
mod snapshot;

pub use sink::{Content, Record, Sink};
pub use snapshot::Snapshot;
