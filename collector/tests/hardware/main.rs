//! The hardware recorder, against the real kernel and a simulated PMU.

#[macro_use]
mod rig;

mod config;
mod continuous;
mod limits;
mod live;
mod per_cpu;
mod run;
mod snapshots;
mod targets;
