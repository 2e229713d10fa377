//! `pt-record` as a process: signals to it, and what other tools make of its recordings.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::harness::stages::{binary, flows};
use crate::harness::{BARE, Program, assert_same, count_threads, have, open, record};

/// Records a shell script, and returns once that has printed its first line, a process id.
fn start(path: &Path, options: &[&str], script: &str) -> (Child, Pid) {
    let mut command = binary("pt-record");
    command.args(["--backend", "software", "-o"]).arg(path).args(options);
    command.args(["--", "sh", "-c", script]).process_group(0);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    (child, Pid::from_raw(line.trim().parse().unwrap()))
}

fn signal(child: &Child, signal: Signal) {
    kill(Pid::from_raw(child.id() as i32), signal).unwrap();
}

fn wait_until(what: &str, condition: impl Fn() -> bool) {
    let met = (0..3000).any(|_| condition() || (sleep(Duration::from_millis(10)), false).1);
    assert!(met, "waited in vain until {what}");
}

#[test]
fn a_request_to_finish_reaches_the_command_and_leaves_a_whole_recording() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.ptf");
    let (mut child, _) = start(&path, &[], "trap 'exit 9' TERM; echo $$; read line");
    signal(&child, Signal::SIGTERM);
    // The shell only runs its trap between commands, should the signal come just before `read`.
    let stdin = child.stdin.take();
    sleep(Duration::from_millis(500));
    drop(stdin);
    assert_eq!(child.wait().unwrap().code(), Some(9));
    assert_eq!(count_threads(&path), 1);
}

#[test]
fn a_second_request_kills_a_command_that_ignores_the_first() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.ptf");
    let (mut child, _) = start(&path, &[], "trap '' INT TERM; echo $$; exec sleep 1000");
    signal(&child, Signal::SIGINT);
    signal(&child, Signal::SIGTERM);
    assert!(!child.wait().unwrap().success());
    assert_eq!(count_threads(&path), 1);
}

#[test]
fn a_killed_recorder_leaves_no_process_behind() {
    let folder = tempfile::tempdir().unwrap();
    let (mut child, sleeper) =
        start(&folder.path().join("trace.ptf"), &[], "sleep 1000 & echo $!; wait");
    signal(&child, Signal::SIGKILL);
    child.wait().unwrap();
    let status = format!("/proc/{sleeper}/status");
    let ended = || fs::read_to_string(&status).map_or(true, |status| status.contains("State:\tZ"));
    wait_until("the child has ended", ended);
}

#[test]
fn sigusr2_writes_a_snapshot_of_a_program_that_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace.ptf");
    let (mut child, _) = start(&path, &["--snapshot"], "echo $$; read line; exit 4");
    let instructions =
        || binary("pt-decode").args(["--format", "ips"]).arg(&path).output().unwrap().stdout.len();
    assert_eq!(instructions(), 0);
    signal(&child, Signal::SIGUSR2);
    wait_until("the snapshot is written", || instructions() > 0);
    child.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(4));
    assert_eq!(count_threads(&path), 1);
}

#[test]
fn perf_finds_the_same_addresses_in_each_thread() {
    let Some(program) = Program::build(BARE, "family.c").filter(|_| have("perf")) else { return };
    let recorded = record(program.command(&[]), None);
    let data = recorded.path.with_file_name("perf.data");
    let mut convert = binary("pt-convert");
    assert!(
        convert
            .arg(&recorded.path)
            .args(["--to", "perf", "-o"])
            .arg(&data)
            .status()
            .unwrap()
            .success()
    );
    let mut perf = Command::new("perf");
    let output =
        perf.args(["script", "--itrace=i1ie", "-F", "tid,ip", "-i"]).arg(&data).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let mut theirs = BTreeMap::<u32, Vec<u64>>::new();
    for line in str::from_utf8(&output.stdout).unwrap().lines() {
        let [tid, ip] = Vec::from_iter(line.split_whitespace())[..] else { panic!("{line}") };
        theirs.entry(tid.parse().unwrap()).or_default().push(u64::from_str_radix(ip, 16).unwrap());
    }
    let (_, ours) = flows(open(&recorded.path));
    assert_eq!((theirs.len(), ours.len()), (5, 5));
    ours.iter().for_each(|(thread, flow)| assert_same(&theirs[&thread.tid.0], flow));
}
