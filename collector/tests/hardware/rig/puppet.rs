//! Runs and commands the program of `program.rs`.

use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::LazyLock;

use ptpipe_collector::hardware::Target;
use ptpipe_decoder::encoder::Encoder;
use ptpipe_decoder::ids::{Pid, Thread};

use super::eventually;
use super::rings::now;

pub static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_PKG_NAME"));
    let build = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let (source, built) = (build.path().join("puppet.rs"), build.path().join("puppet"));
    std::fs::write(&source, include_str!("program.rs")).unwrap();
    let mut rustc = Command::new("rustc");
    rustc.args(["--edition=2024", "-Cstrip=debuginfo", "-o"]).args([&built, &source]);
    assert!(rustc.status().unwrap().success());
    std::fs::create_dir_all(&dir).unwrap();
    std::fs::rename(built, dir.join("puppet")).unwrap();
    dir.join("puppet").canonicalize().unwrap()
});

pub struct Puppet {
    orders: Option<PipeWriter>,
    answers: BufReader<PipeReader>,
    child: Option<Child>,
}

impl Puppet {
    /// A puppet that is yet to run, and its command.
    fn command(program: &Path) -> (Self, Command) {
        let ((input, orders), (answers, output)) =
            (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let mut command = Command::new(program);
        command.stdin(input).stdout(output);
        (Self { orders: Some(orders), answers: BufReader::new(answers), child: None }, command)
    }

    /// A puppet for the recorder to launch.
    pub fn launched() -> (Self, Target) {
        let (puppet, command) = Self::command(&PROGRAM);
        (puppet, Target::Command(command.into()))
    }

    /// A running puppet for the recorder to attach to.
    pub fn running() -> (Self, Target) {
        let mut puppet = Self::running_as(&PROGRAM);
        let target = Target::Process(puppet.pid());
        (puppet, target)
    }

    pub fn running_as(program: &Path) -> Self {
        let (mut puppet, mut command) = Self::command(program);
        puppet.child = Some(command.spawn().unwrap());
        puppet
    }

    pub fn ask(&mut self, order: &str) -> u64 {
        writeln!(self.orders.as_mut().unwrap(), "{order}").unwrap();
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        answer.trim().parse().expect("the puppet answers")
    }

    pub fn pid(&mut self) -> Pid {
        Pid(self.ask("pid") as u32)
    }

    /// The thread whose id is the answer to `order`.
    pub fn thread(&mut self, order: &str) -> Thread {
        Thread::new(self.pid().0, self.ask(order) as u32)
    }

    /// Has it exit.
    pub fn dismiss(&mut self) {
        self.orders = None;
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}

/// A PSB block in which the `known_loop` at `start` goes round, and the instructions that it runs.
pub fn known_loop(start: u64, rounds: usize) -> (Vec<u8>, Vec<u64>) {
    let mut encoder = Encoder::default();
    encoder.psb(Some(now()), None);
    encoder.enable(start);
    // As MTCs would, this pins the run to a time.
    encoder.time(now());
    for round in 1..=rounds {
        encoder.call(start + 5);
        encoder.ret(start + 5);
        encoder.branch(round < rounds);
    }
    encoder.interrupt(start + 9);
    (encoder.take(), [start, start + 10, start + 5, start + 7].repeat(rounds))
}

/// Waits until a thread sleeps, and so has left its CPU.
pub fn asleep(thread: Thread) {
    let path = format!("/proc/{}/task/{}/syscall", thread.pid, thread.tid);
    let waits = |call: &str| call.starts_with("0 ") || call.starts_with("202 ");
    eventually(|| waits(&std::fs::read_to_string(&path).unwrap()).then_some(()));
}
