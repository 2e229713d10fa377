//! pt-convert

fn main() -> std::process::ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Convert>()
}
