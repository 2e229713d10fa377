//! pt-correlate

fn main() -> std::process::ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Correlate>()
}
