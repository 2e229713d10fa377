//! Any perf.data, and any content in the files that it leads to.

#![no_main]

const FILES: [&str; 7] = [
    "data",
    "prog",
    "jit-7.dump",
    "tmp/perf-7.map",
    "m.ko",
    "kcore_dir/kcore",
    "kcore_dir/kallsyms",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| ptpipe_fuzz::pipeline::exercise_files(input, &FILES));
