//! pt-decode

fn main() -> std::process::ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Decode>()
}
