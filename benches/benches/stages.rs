//! The throughput of each stage, in trace bytes a second, on simulated traces.

use std::hint::black_box;
use std::io::{self, Cursor};
use std::time::Duration;

use bytes::Bytes;
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput, criterion_group, criterion_main};
use ptpipe::decode::Options;
use ptpipe::frame::Frame;
use ptpipe::image::Images;
use ptpipe::report::{Ips, Profile};
use ptpipe::{Hints, Recording};
use ptpipe_corpus::{Scenario, Simulation, Timing};
use ptpipe_decoder::flow::{Decoder, EdgeMap};
use ptpipe_decoder::packet::Packets;
use ptpipe_decoder::scan;

fn scenario() -> Scenario {
    Scenario {
        functions: 400,
        instructions: 30_000_000,
        slice: 300_000,
        keep_truth: false,
        ..Scenario::default()
    }
}

/// Eight threads of two programs, migrating over four CPUs.
fn machine() -> Simulation {
    Scenario { cpus: 4, threads: 8, processes: 2, ..scenario() }.run()
}

fn group<'a>(
    criterion: &'a mut Criterion,
    name: &str,
    simulation: &Simulation,
) -> BenchmarkGroup<'a, WallTime> {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::BytesDecimal(
        simulation.traces.iter().map(|trace| trace.bytes.len() as u64).sum(),
    ));
    group
}

/// Makes the recording again and again, without running its stages again.
fn replay(recording: Recording) -> impl Fn() -> Recording {
    let (header, frames) = (recording.header.clone(), recording.frames().collect::<Vec<Frame>>());
    move || Recording::new(header.clone(), frames.clone())
}

fn one_thread(criterion: &mut Criterion) {
    for (name, timing, return_compression) in
        [("plain", Timing::None, false), ("mtc", Timing::Mtc, true), ("cyc", Timing::Cyc, true)]
    {
        let simulation = Scenario { timing, return_compression, ..scenario() }.run();
        let (trace, code, setup) =
            (&simulation.traces[0].bytes, simulation.code(), &simulation.setup);

        let mut packets = group(criterion, &format!("packets/{name}"), &simulation);
        packets.bench_function("grammar", |b| {
            b.iter(|| Packets::new(trace, 0).map(black_box).count())
        });
        packets.bench_function("count", |b| b.iter(|| scan::census(trace)));
        packets.finish();

        let mut flow = group(criterion, &format!("flow/{name}"), &simulation);
        let images = Images::default();
        flow.bench_function("cold", |b| {
            b.iter(|| ptpipe_benches::profile(&mut Decoder::new(setup), trace, &code, &images))
        });
        let (mut edges, mut map) = (EdgeMap::new(setup), vec![0; 1 << 16]);
        flow.bench_function("warm", |b| b.iter(|| edges.add(trace, &code, &mut map)));
    }
}

fn stages(criterion: &mut Criterion) {
    let simulation = machine();
    let (recorded, split) =
        (replay(simulation.recording()), replay(simulation.recording().split()));
    let mut file = Vec::new();
    recorded().write(&mut file).unwrap();
    let file = Bytes::from(file);
    let read = || Recording::read(Cursor::new(file.clone()), &Hints::default()).unwrap();

    let mut stages = group(criterion, "stages", &simulation);
    stages.bench_function("split", |b| b.iter(|| recorded().split().frames().count()));
    stages.bench_function("correlate", |b| b.iter(|| split().correlate().frames().count()));
    stages.bench_function("write frames", |b| b.iter(|| recorded().write(io::sink()).unwrap()));
    stages.bench_function("read frames", |b| b.iter(|| read().frames().count()));
    stages.finish();

    let (mut pipeline, options) = (group(criterion, "pipeline", &simulation), Options::default());
    pipeline.bench_function("profile", |b| b.iter(|| read().count::<Profile>(&options).unwrap()));
    pipeline.bench_function("ips", |b| {
        b.iter(|| read().follow(&options, &mut Ips::new(io::sink(), io::sink())).unwrap())
    });
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(20).warm_up_time(Duration::from_millis(500)).measurement_time(Duration::from_secs(2));
    targets = one_thread, stages
}
criterion_main!(benches);
