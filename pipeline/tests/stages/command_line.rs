//! The binaries, as users run them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use proptest::prelude::*;
use ptpipe::frame::{Frame, Writer};
use ptpipe_corpus::{Scenario, Simulation};
use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::ids::Thread;
use ptpipe_decoder::sideband::{Change, Sideband};
use serde_json::Value;

use crate::harness::*;

fn machine() -> Simulation {
    Scenario {
        cpus: 2,
        threads: 3,
        processes: 2,
        instructions: 30_000,
        slice: 2000,
        psb_period: 500,
        ..Scenario::default()
    }
    .run()
}

fn json(output: &[u8]) -> Value {
    serde_json::from_slice(output).unwrap()
}

fn lines(addresses: &[u64]) -> Vec<u8> {
    addresses.iter().flat_map(|address| format!("{address:x}\n").into_bytes()).collect()
}

proptest! {
    #![proptest_config(seeded(6))]

    #[test]
    fn the_pipeline_equals_the_single_process(lens in prop::collection::vec(1..2000usize, 1..5), jobs in 1..5) {
        let simulation = machine();
        let frames = simulation.live_frames(10_000);
        let whole = to_bytes(simulation.recording_of(frames.clone()));
        let cut = to_bytes(simulation.recording_of(recut(&frames, &lens)));
        let correlated = stdout(run("pt-correlate", &stdout(run("pt-split", &cut))));
        for format in ["summary", "summary --json", "ips", "profile"] {
            let piped = stdout(run(&format!("pt-decode --jobs {jobs} --format {format}"), &correlated));
            prop_assert!(piped == stdout(run(&format!("pt-decode --format {format}"), &whole)), "{}", format);
        }
    }
}

#[test]
fn tid_and_pid_select_threads() {
    let simulation = machine();
    let file = to_bytes(simulation.recording());
    let truth = &simulation.truth[&Thread::new(101, 101)];
    assert!(stdout(run("pt-decode --format ips --tid 101", &file)) == lines(truth));
    assert_eq!(
        json(&stdout(run("pt-decode --format profile --json --pid 101", &file)))["instructions"],
        truth.len()
    );
    assert!(error(&run("pt-decode --tid 7", &file)).contains("no traced thread has that --tid"));
}

#[test]
fn what_one_stage_is_told_travels_on() {
    let simulation = Scenario::default().run();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("code"), &simulation.programs[0].code).unwrap();
    let place = format!("{}/code:{:#x}", folder.path().display(), Simulation::BASE);
    let split =
        stdout(run(&format!("pt-split --cpu 6/85 --raw {place}"), &simulation.traces[0].bytes));
    let summary = json(&stdout(run("pt-decode --json", &split)));
    assert_eq!((&summary["instructions"], &summary["cpu"]), (&100_000.into(), &"6/85/0".into()));
}

#[test]
fn without_its_code_a_trace_is_gaps_and_no_failure() {
    let trace = Scenario { slice: u64::MAX, functions: 2, psb_period: 500, ..Scenario::default() }
        .run()
        .traces
        .remove(0)
        .bytes;
    let summary = json(&stdout(run("pt-decode --json", &trace)));
    let pauses =
        String::from_utf8(stdout(run("pt-dump", &trace))).unwrap().matches("tip.pge").count();
    // A gap that goes on in the next block counts once.
    assert!(summary["psb_blocks"].as_u64().unwrap() > pauses as u64);
    assert_eq!((&summary["instructions"], &summary["gaps"]), (&0.into(), &pauses.into()));
    let text = String::from_utf8(stdout(run("pt-decode", &trace))).unwrap();
    assert!(text.contains("missing code") && text.contains("--elf"), "{text}");
}

#[test]
fn a_missing_file_and_one_of_the_wrong_kind_are_errors() {
    for stage in ["pt-split", "pt-correlate", "pt-decode", "pt-dump"] {
        assert!(
            error(&run(&format!("{stage} no-such.ptf"), b""))
                .starts_with(&format!("{stage}: error: no-such.ptf: No such file"))
        );
        assert!(
            error(&run(stage, b"\x7fELF and so on"))
                .contains("not a kind of input that ptpipe reads")
        );
        assert!(error(&run(stage, b"")).ends_with("the input is empty"));
        assert_eq!(run(&format!("{stage} --cpu six"), b"").status.code(), Some(2));
    }
}

#[test]
fn a_cut_stream_fails_and_still_reports_what_did_arrive() {
    let simulation = machine();
    let file = to_bytes(simulation.recording_of(simulation.live_frames(10_000)));
    let cut = &file[..file.len() * 3 / 4];
    let (direct, split) = (run("pt-decode --json", cut), run("pt-split", cut));
    let piped = run("pt-decode --json", &split.stdout);
    for output in [&direct, &split, &piped] {
        assert!(error(output).contains("the frame stream is cut short"));
    }
    assert_eq!(direct.stdout, piped.stdout);
    let summary = json(&direct.stdout);
    assert!((1..30_000).contains(&summary["instructions"].as_u64().unwrap()));
    assert!(summary["incomplete"].is_string());
}

#[test]
fn a_failure_does_not_replace_an_existing_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.ptf");
    let (line, file) = (format!("pt-split -o {}", path.display()), to_bytes(machine().recording()));
    stdout(run(&line, &file));
    let good = std::fs::read(&path).unwrap();
    assert!(error(&run(&line, &file[..file.len() / 2])).contains(".partial"));
    assert_eq!(std::fs::read(&path).unwrap(), good);
}

#[test]
fn results_appear_while_the_producer_runs_and_a_closed_pipe_ends_every_stage() {
    let simulation = machine();
    let mut stages = Vec::<std::process::Child>::new();
    for (name, arguments) in
        [("pt-split", &[][..]), ("pt-correlate", &[]), ("pt-decode", &["--format", "ips"])]
    {
        let stdin =
            stages.last_mut().map_or(Stdio::piped(), |last| last.stdout.take().unwrap().into());
        stages.push(
            binary(name)
                .args(arguments)
                .stdin(stdin)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        );
    }
    let mut writer =
        Writer::new(stages[0].stdin.take().unwrap(), &simulation.recording().header).unwrap();
    let frames = simulation.live_frames(10_000);
    let (early, late) = frames.split_at(frames.len() / 2);
    early.iter().for_each(|frame| writer.write(frame).unwrap());

    let mut first = String::new();
    BufReader::new(stages[2].stdout.take().unwrap()).read_line(&mut first).unwrap();
    assert_eq!(first, format!("{:x}\n", Simulation::BASE));
    // The producer never finishes: it is its pipe that breaks.
    let filler = Frame::Unknown { kind: 999, fields: "".into(), data: vec![0; 4096].into() };
    let mut endless = late[..late.len() - 1].iter().chain(std::iter::repeat(&filler));
    endless.try_for_each(|frame| writer.write(frame)).unwrap_err();
    for stage in stages {
        let output = stage.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &b""[..]));
    }
}

#[test]
fn names_from_a_trace_cannot_drive_the_terminal() {
    let simulation = machine();
    let mut frames = simulation.frames();
    let change = Change::Name { thread: Thread::new(100, 100), name: "a\x1b[2J\nb".into() };
    frames.insert(3, Frame::Sideband(vec![Sideband { time: Tsc(1), change }]));
    let file = to_bytes(simulation.recording_of(frames));
    for line in ["pt-decode", "pt-dump --frames"] {
        let text = String::from_utf8(stdout(run(line, &file))).unwrap();
        assert!(text.contains(r"a\u{1b}[2J\nb") && !text.contains('\x1b'), "{text}");
    }
}

#[test]
fn dump_lists_packets_as_ptdump_does_and_goes_on_after_an_error() {
    let mut trace = b"\x06".to_vec();
    for packets in [&b"\x02\x23\x00\x1a\xc9\x06"[..], b"\x02\x23\x2d\x34\x12"] {
        trace.write_all(&[&ptpipe_decoder::packet::PSB, packets].concat()).unwrap();
    }
    let expected = "\
0000000000000001  psb
0000000000000011  psbend
0000000000000013  pad
0000000000000014  tnt.8      !.!
[0000000000000015: error: unknown opcode 0xc9]
0000000000000017  psb
0000000000000027  psbend
0000000000000029  tip        1: ????????????1234
";
    assert_eq!(String::from_utf8(stdout(run("pt-dump --from raw", &trace))).unwrap(), expected);
    assert_eq!(stdout(run("pt-dump --from raw --count", &trace)), b"6\n");
}
