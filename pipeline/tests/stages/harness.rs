//! Running the stages.

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use ptpipe::Recording;
use ptpipe::decode::{Entry, Ledger, Options, OrderedReport, Preparer, Run};
use ptpipe::frame::{Chunk, Frame};
use ptpipe::image::Images;
use ptpipe::report::{self, Ips, Profile};
use ptpipe_decoder::flow::{Step, StepCache};
use ptpipe_decoder::ids::Thread;

/// The same cases on every run, and no files left behind.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Default::default()
    }
}

/// The address of each instruction of each thread.
#[derive(Clone, Default)]
struct Flows(BTreeMap<Thread, Vec<u64>>);

impl Preparer for Flows {
    type Step = Vec<u64>;

    fn wants_time(&self) -> bool {
        false
    }

    fn prepare(&mut self, step: Step<'_>, cache: &StepCache, _: &Images) -> Vec<u64> {
        step.spans.iter().flat_map(|span| cache.addresses(span)).collect()
    }
}

impl OrderedReport for Flows {
    type Preparer = Self;

    fn preparer(&self) -> Self {
        Self::default()
    }

    fn run(&mut self, run: &Run<Vec<u64>>, _: &Ledger) -> anyhow::Result<()> {
        run.try_for_each(|entry| {
            if let (Entry::Step(addresses), Some(thread)) = (entry, run.thread) {
                self.0.entry(thread).or_default().extend(addresses.iter());
            }
            Ok(())
        })
    }

    fn flush(&mut self) -> anyhow::Result<()> {
        Ok(())
    }
}

pub fn flows(recording: Recording) -> (Ledger, BTreeMap<Thread, Vec<u64>>) {
    let mut flows = Flows::default();
    let ledger = recording.follow(&Options::default(), &mut flows).unwrap();
    flows.0.retain(|_, flow| !flow.is_empty());
    (ledger, flows.0)
}

/// The JSON summary, then `ips`, then the gaps that go with that.
pub fn reports(recording: impl Fn() -> Recording, jobs: usize) -> [String; 3] {
    let options = Options { jobs: NonZeroUsize::new(jobs), ..Options::default() };
    let [mut summary, mut ips, mut gaps] = Default::default();
    let (ledger, profile) = recording().count::<Profile>(&options).unwrap();
    report::write_summary_json(&ledger, &profile, &mut summary).unwrap();
    recording().follow(&options, &mut Ips::new(&mut ips, &mut gaps)).unwrap();
    [summary, ips, gaps].map(|bytes: Vec<u8>| String::from_utf8(bytes).unwrap())
}

/// The same frames, with each chunk cut into pieces of these lengths in turn.
pub fn recut(frames: &[Frame], lens: &[usize]) -> Vec<Frame> {
    let (mut lens, mut out) = (lens.iter().cycle(), Vec::new());
    for frame in frames {
        let mut frame = frame.clone();
        while let Frame::Chunk(chunk) = &mut frame
            && let Some(&len) = lens.next().filter(|&&len| len < chunk.bytes.len())
        {
            out.push(Frame::Chunk(Chunk { bytes: chunk.bytes.split_to(len), ..*chunk }));
            chunk.offset += len as u64;
        }
        out.push(frame);
    }
    out
}

pub fn to_bytes(recording: Recording) -> Vec<u8> {
    let mut bytes = Vec::new();
    recording.write(&mut bytes).unwrap();
    bytes
}

/// One of the binaries.
pub fn binary(name: &str) -> Command {
    Command::new(Path::new(env!("CARGO_BIN_EXE_pt-decode")).with_file_name(name))
}

/// Runs a command line of words, with `input` arriving through a pipe.
pub fn run(line: &str, input: &[u8]) -> Output {
    let mut words = line.split(' ');
    let mut command = binary(words.next().unwrap());
    let mut child = command
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        // A command that fails need not read all of it.
        scope.spawn(move || _ = stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// The output of a command that must succeed.
#[track_caller]
pub fn stdout(output: Output) -> Vec<u8> {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The one line of a command that must fail with status 1.
#[track_caller]
pub fn error(output: &Output) -> String {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!((output.status.code(), stderr.lines().count()), (Some(1), 1), "{stderr}");
    stderr.trim_end().into()
}
