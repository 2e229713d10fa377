//! pt-dump

fn main() -> std::process::ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Dump>()
}
