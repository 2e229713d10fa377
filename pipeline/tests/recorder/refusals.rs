//! What the recorder cannot do is a clear error, after a trace that is right as far as it goes.

use std::io::{self, ErrorKind};
use std::process::Command;

use ptpipe_collector::software::{self, Error, Unsupported};
use ptpipe_collector::{Record, Sink};

use crate::harness::{BARE, Program, record};

#[test]
fn a_program_that_cannot_be_followed() {
    let Some(program) = Program::build(BARE, "refused.c") else { return };
    for (deed, words) in [
        ("ptrace", "uses ptrace"),
        ("gs", "GS segment"),
        ("int80", "32-bit system call"),
        ("trap-flag", "single-steps"),
        ("sandbox", "seccomp filter"),
        ("unmap", "recorder's memory"),
    ] {
        let recorded = record(program.command(&[deed]), None);
        let message = recorded.result.as_ref().unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
        assert!(recorded.flow().len() > 3);
    }
}

#[test]
fn a_32_bit_program() {
    let Some(program) = Program::build("cc -m32 -static -nostdlib", "bits32.s") else { return };
    if program.command(&[]).status().is_err() {
        return eprintln!("skipped: this kernel runs no 32-bit programs");
    }
    let result = record(program.command(&[]), None).result;
    assert!(matches!(result, Err(Error::Unsupported(Unsupported::Bits32))), "{result:?}");
}

#[test]
fn a_command_that_does_not_exist() {
    let result = record(Command::new("/nonexistent"), None).result;
    assert!(matches!(result, Err(Error::Start(error)) if error.kind() == ErrorKind::NotFound));
}

#[test]
fn a_closed_pipe_ends_a_command_that_is_asleep() {
    /// It breaks after some watermarks, which must therefore keep coming.
    struct Breaks(u32);
    impl Sink for Breaks {
        fn record(&mut self, record: Record<'_>) -> io::Result<()> {
            self.0 += u32::from(matches!(record, Record::Watermark(_)));
            if self.0 < 6 { Ok(()) } else { Err(ErrorKind::BrokenPipe.into()) }
        }
    }
    let mut command = Command::new("sleep");
    command.arg("1000");
    let result = software::record(command, None, &mut Breaks(0));
    assert!(matches!(result, Err(Error::Sink(error)) if error.kind() == ErrorKind::BrokenPipe));
}
