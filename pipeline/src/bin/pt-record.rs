//! pt-record

use std::process::ExitCode;

#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn main() -> ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Record>()
}

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
fn main() -> ExitCode {
    eprintln!("pt-record: error: recording needs Linux on x86-64; the other tools work here");
    ExitCode::FAILURE
}
