//! Any LLDB bundle: its description, a trace, switch records and a module.

#![no_main]

const FILES: [&str; 4] = ["trace.json", "trace", "switches", "prog"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| ptpipe_fuzz::pipeline::exercise_files(input, &FILES));
