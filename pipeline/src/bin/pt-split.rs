//! pt-split

fn main() -> std::process::ExitCode {
    ptpipe::cli::main::<ptpipe::cli::Split>()
}
