//! A folder of inputs, and the binaries at work in it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::encoder::Encoder;
use serde_json::Value;

pub const AT: u64 = 0x40_1000;
pub const NOTHING: [u64; 0] = [];
/// `nop; syscall`, and `xor eax, eax; syscall`: the same packets give other addresses.
pub const A: &[u8] = b"\x90\x0f\x05";
pub const B: &[u8] = b"\x31\xc0\x0f\x05";
/// `L: dec eax; jnz L; syscall`
pub const LOOP: &[u8] = b"\xff\xc8\x75\xfc\x0f\x05";

/// A trace with a run from each address to the next far transfer, at each time.
pub fn runs(starts: &[(u64, u64)]) -> Vec<u8> {
    let mut cpu = Encoder::default();
    cpu.psb(Some(Tsc(starts[0].0)), None);
    for &(time, address) in starts {
        cpu.time(Tsc(time));
        cpu.enable(address);
        cpu.disable();
        cpu.time(Tsc(time + 1));
    }
    cpu.take()
}

/// It is the working directory and the home of what runs in it.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), bytes).unwrap();
        self
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    /// `None`, with the reason on stderr, if the program is not installed.
    pub fn try_run(&self, program: impl AsRef<Path>, args: &[&str]) -> Option<Output> {
        let mut command = Command::new(program.as_ref());
        command.args(args).current_dir(&self.0).env("HOME", self.0.path());
        let output = command.env_remove("PERF_BUILDID_DIR").output();
        output
            .inspect_err(|error| eprintln!("skipped: {}: {error}", program.as_ref().display()))
            .ok()
    }

    /// Runs a command line of words that starts with one of the binaries.
    pub fn run(&self, line: &str) -> Output {
        let words: Vec<_> = line.split(' ').collect();
        let program = Path::new(env!("CARGO_BIN_EXE_pt-decode")).with_file_name(words[0]);
        self.try_run(program, &words[1..]).unwrap()
    }

    /// The stdout and the stderr of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, line: &str) -> (String, String) {
        let output = self.run(line);
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
        assert!(output.status.success(), "{line}: {stderr}");
        (stdout, stderr)
    }

    /// The message of a command that must fail with status 1.
    #[track_caller]
    pub fn error(&self, line: &str) -> String {
        let output = self.run(line);
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}: {stderr}");
        stderr
    }

    /// The addresses that ran, and the lines about gaps.
    #[track_caller]
    pub fn flow(&self, args: &str) -> (Vec<u64>, String) {
        let (ips, gaps) = self.ok(&format!("pt-decode --format ips {args}"));
        (ips.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect(), gaps)
    }

    /// The addresses of a flow that must have no gap.
    #[track_caller]
    pub fn ips(&self, args: &str) -> Vec<u64> {
        let (ips, gaps) = self.flow(args);
        assert_eq!(gaps, "");
        ips
    }

    #[track_caller]
    pub fn summary(&self, args: &str) -> Value {
        serde_json::from_str(&self.ok(&format!("pt-decode --json {args}")).0).unwrap()
    }

    #[track_caller]
    pub fn profile(&self, args: &str) -> String {
        self.ok(&format!("pt-decode --format profile {args}")).0
    }
}

#[track_caller]
pub fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in:\n{text}");
}

/// Little-endian words, end to end.
pub fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// Two 32-bit fields as one word.
pub fn pair(first: u32, second: u32) -> u64 {
    u64::from(second) << 32 | u64::from(first)
}
