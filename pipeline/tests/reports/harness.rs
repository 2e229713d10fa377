//! Running pt-decode on a saved recording.

use std::path::PathBuf;
use std::process::{Command, Output};

use ptpipe::Recording;
use serde_json::Value;
use tempfile::TempDir;

/// A recording in a folder of its own.
pub struct Saved(pub TempDir);

impl Saved {
    pub fn new(recording: Recording) -> Self {
        let saved = Self(tempfile::tempdir().unwrap());
        recording.write(std::fs::File::create(saved.path("trace.ptf")).unwrap()).unwrap();
        saved
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, options: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_pt-decode"));
        command.current_dir(&self.0).args(options.split_whitespace());
        command
    }

    pub fn run(&self, options: &str) -> Output {
        self.command(options).arg("trace.ptf").output().unwrap()
    }

    #[track_caller]
    pub fn bytes(&self, options: &str) -> Vec<u8> {
        let output = self.run(options);
        assert!(output.status.success(), "{options}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    pub fn text(&self, options: &str) -> String {
        String::from_utf8(self.bytes(options)).unwrap()
    }

    #[track_caller]
    pub fn json(&self, options: &str) -> Value {
        serde_json::from_slice(&self.bytes(&format!("{options} --json"))).unwrap()
    }

    #[track_caller]
    pub fn json_lines(&self, options: &str) -> Vec<Value> {
        let text = self.text(&format!("{options} --json"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The status and the messages of a command that must fail.
    #[track_caller]
    pub fn failure(&self, options: &str) -> (i32, String) {
        let output = self.run(options);
        assert!(!output.status.success(), "{options}");
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    /// Each folded stack without its thread, and its weight.
    pub fn stacks(&self, options: &str) -> Vec<(String, u64)> {
        let text = self.text(&format!("-f folded {options}"));
        let lines =
            text.lines().map(|line| line.split_once(';').unwrap().1.rsplit_once(' ').unwrap());
        lines.map(|(stack, weight)| (stack.into(), weight.parse().unwrap())).collect()
    }

    /// The last column of the call tree, with its indentation.
    pub fn tree(&self, options: &str) -> Vec<String> {
        let text = self.text(&format!("-f calls {options}"));
        let column = text.find("CALL").unwrap();
        text.lines().skip(1).map(|line| line[column..].into()).collect()
    }
}

/// The row of a report that has this name.
#[track_caller]
pub fn row<'a>(rows: &'a Value, name: &str) -> &'a Value {
    let found = rows.as_array().unwrap().iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {rows}"))
}
