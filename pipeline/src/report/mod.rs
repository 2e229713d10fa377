//! Reports: what `pt-decode --format` chooses among. docs/reports.md is their manual.

mod axis;
mod bolt;
mod branches;
mod calls;
mod digits;
mod folded;
mod gaps;
mod hits;
mod inclusive;
mod insns;
mod ips;
mod latency;
mod lcov;
mod listing;
mod locate;
mod marks;
pub mod perfetto;
mod profile;
mod sessions;
pub mod stacks;
mod style;
mod summary;
mod summary_json;
mod table;
mod tables;

pub use axis::{Axis, Length, Moment};
pub use bolt::write_bolt;
pub use calls::CallTree;
pub use folded::{Folded, Rendering};
pub use hits::Hits;
pub use inclusive::InclusiveProfile;
pub use ips::Ips;
pub use latency::Latency;
pub use lcov::Coverage;
pub use listing::{Listed, Listing};
pub use marks::Marker;
pub use profile::{FunctionCount, Grouping, Profile, View, write_line_profile};
pub use style::Style;
pub use summary::write_summary;
pub use summary_json::write_summary_json;
pub use tables::Tables;

/// The output buffer of a report that streams.
const BUFFER_LEN: usize = 256 << 10;
