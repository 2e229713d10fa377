//! A recording in a file, and what pt-decode makes of it.

use std::path::PathBuf;
use std::process::Command;

use ptpipe_decoder::ids::Thread;
use serde_json::Value;
use tempfile::TempDir;

pub struct Saved(TempDir);

impl Saved {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> PathBuf {
        self.beside("recording.ptf")
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn try_decode(&self, arguments: &[&str]) -> Result<String, String> {
        let mut decode = Command::new(env!("CARGO_BIN_EXE_pt-decode"));
        let output = decode.arg(self.path()).args(arguments).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    }

    pub fn summary(&self) -> Value {
        serde_json::from_str(&self.try_decode(&["--json"]).unwrap()).unwrap()
    }

    pub fn flow(&self, thread: Thread) -> Vec<u64> {
        let ips = self.try_decode(&["--format", "ips", "--tid", &thread.tid.to_string()]).unwrap();
        ips.lines().map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
    }
}
