//! Reading each kind of input, finding its code, converting it, and surviving its damage.

mod bundle;
mod code;
mod convert;
mod damage;
mod elf;
mod harness;
mod jit;
mod kernel;
mod perf;
mod perf_data;
mod samples;
