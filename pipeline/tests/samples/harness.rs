//! Running the commands in a folder of their own, and reading the tables.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use parquet::file::reader::{FileReader, SerializedFileReader};
use serde_json::Value;

pub const FIB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../corpus/format-1.ptf");

pub struct Desk(tempfile::TempDir);

pub fn binary(name: &str) -> PathBuf {
    Path::new(env!("CARGO_BIN_EXE_pt-decode")).with_file_name(name)
}

impl Desk {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with(name: &str, bytes: &[u8]) -> Self {
        let desk = Self::new();
        fs::write(desk.path(name), bytes).unwrap();
        desk
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command line of words. A program that starts with `pt-` is one of ours.
    pub fn command(&self, line: &str) -> Command {
        let mut words = line.split(' ');
        let program = words.next().unwrap();
        let mut command =
            Command::new(if program.starts_with("pt-") { binary(program) } else { program.into() });
        command.args(words).current_dir(self.0.path());
        command
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        stdout(self.command(line).output().unwrap())
    }

    /// The status and the message of a command that must fail.
    #[track_caller]
    pub fn fail(&self, line: &str) -> (i32, String) {
        let output = self.command(line).output().unwrap();
        assert!(!output.status.success(), "{line}");
        (output.status.code().unwrap(), String::from_utf8_lossy(&output.stderr).into())
    }

    #[track_caller]
    pub fn summary(&self, input: &str) -> Value {
        serde_json::from_str(&self.run(&format!("pt-decode --json {input}"))).unwrap()
    }

    /// Writes the tables that [`Desk::rows`] reads.
    #[track_caller]
    pub fn tabulate(&self, input: &str) -> &Self {
        self.run(&format!("pt-decode --format tables -o tables {input}"));
        self
    }

    /// Some columns of each row, with a space between them.
    pub fn rows(&self, table: &str, columns: &str) -> Vec<String> {
        let file = File::open(self.path(&format!("tables/{table}.parquet"))).unwrap();
        let reader = SerializedFileReader::new(file).unwrap();
        let text = |row: parquet::record::Row| {
            let cells: BTreeMap<_, _> = row.into_columns().into_iter().collect();
            let cells = columns.split(' ').map(|name| cells[name].to_string().replace('"', ""));
            cells.collect::<Vec<_>>().join(" ")
        };
        reader.get_row_iter(None).unwrap().map(|row| text(row.unwrap())).collect()
    }

    pub fn sum(&self, table: &str, column: &str) -> u64 {
        self.rows(table, column).iter().map(|cell| cell.parse::<u64>().unwrap()).sum()
    }

    /// The Python that has `module`: that of `PTPIPE_PYTHON`, or else `python3`.
    pub fn python_with(&self, module: &str) -> Option<String> {
        let python = std::env::var("PTPIPE_PYTHON").unwrap_or("python3".into());
        let trial = self.command(&python).args(["-c", &format!("import {module}")]).output();
        let python = trial.is_ok_and(|output| output.status.success()).then_some(python);
        python.or_else(|| skipped(&format!("needs `pip install {module}`, or PTPIPE_PYTHON")))
    }
}

pub fn skipped<T>(why: &str) -> Option<T> {
    eprintln!("skipped: {why}");
    None
}

#[track_caller]
pub fn stdout(output: Output) -> String {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}
