//! Reports: what `pt-decode --format` chooses among.

mod gaps;
mod ips;
mod profile;
mod summary;
mod summary_json;
mod table;

pub use ips::Ips;
pub use profile::{FunctionCount, Profile};
pub use summary::write_summary;
pub use summary_json::write_summary_json;
