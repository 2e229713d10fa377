//! The tables of the flow, and shards.

use std::collections::BTreeMap;
use std::fs::{self, File};

use ptpipe::frame::Frame;
use ptpipe_corpus::{Scenario, Timing};
use ptpipe_decoder::clock::Nanos;
use ptpipe_decoder::sample::{Count, Sample, Samples, Session};

use crate::harness::*;

/// Five threads that migrate, and a sample in the middle. With a `period`, watermarks cut blocks.
fn simulated(cpus: u32, period: Option<u64>) -> Desk {
    let scenario = Scenario {
        seed: 7,
        cpus,
        threads: 5,
        processes: 3,
        functions: 20,
        instructions: 60_000,
        slice: 1500,
        timing: Timing::Mtc,
        return_compression: true,
        psb_period: 500,
        keep_truth: true,
    };
    let (simulation, desk) = (scenario.run(), Desk::new());
    let mut frames = period.map_or_else(|| simulation.frames(), |it| simulation.live_frames(it));
    let counts = vec![Count { total: 3, delta: 3 }];
    let conversion = simulation.recording_of(Vec::new()).header.setup.conversion.unwrap();
    let time: Nanos = conversion.to_nanos(Default::default());
    let samples = Samples {
        sessions: vec![Session { id: 0, events: vec!["page-faults".into()] }],
        samples: vec![Sample { time, counts, ..Sample::default() }],
        ..Samples::default()
    };
    frames.insert(frames.len() / 2, Frame::Samples(samples));
    simulation.recording_of(frames).write(File::create(desk.path("in.ptf")).unwrap()).unwrap();
    desk
}

/// The instructions and the calls of each function, summed over some inputs.
fn counts(desk: &Desk, inputs: &[String]) -> BTreeMap<String, [u64; 2]> {
    let mut totals = BTreeMap::<_, [u64; 2]>::new();
    for input in inputs {
        for row in desk.tabulate(input).rows("functions", "instructions calls module name") {
            let cells: Vec<_> = row.splitn(3, ' ').collect();
            let total = totals.entry(cells[2].to_owned()).or_default();
            (0..2).for_each(|at| total[at] += cells[at].parse().unwrap_or(0));
        }
    }
    totals
}

fn shards(desk: &Desk, input: &str, size: u64) -> Vec<String> {
    desk.run(&format!("pt-convert {input} --to shards --shard-size {size} -o shards"));
    let files = fs::read_dir(desk.path("shards")).unwrap();
    files.map(|file| file.unwrap().path().to_str().unwrap().into()).collect()
}

#[test]
fn the_tables_agree_with_the_summary_and_do_not_depend_on_jobs() {
    let desk = simulated(3, Some(20_000));
    let summary = desk.summary("in.ptf");
    desk.tabulate("in.ptf --jobs 1");
    for (table, column) in
        [("functions", "instructions"), ("threads", "instructions"), ("calls", "self_instructions")]
    {
        assert_eq!(summary["instructions"], desk.sum(table, column), "{table}");
    }
    assert_eq!(summary["executions"], desk.rows("executions", "cpu").len());
    assert_eq!((desk.sum("counter", "value"), desk.rows("gaps", "cause").len()), (3, 0));
    assert!(desk.sum("calls", "dur") > 0);

    desk.run("pt-decode in.ptf --format tables --jobs 4 -o other");
    let names: Vec<_> = fs::read_dir(desk.path("other")).unwrap().flatten().collect();
    assert_eq!(names.len(), 10);
    for file in names {
        let twin = desk.path("tables").join(file.file_name());
        assert!(fs::read(file.path()).unwrap() == fs::read(twin).unwrap(), "{file:?}");
    }
}

#[test]
fn calls_and_gaps_have_a_row_each() {
    let desk = Desk::new();
    desk.tabulate(&format!("{FIB} --function fib"));
    let calls = desk.rows("calls", "name").len();
    assert!(calls > 1 && desk.rows("functions", "name calls").contains(&format!("fib {calls}")));

    let trace = [&[2, 0x82].repeat(8)[..], &[0x99, 1, 2, 0x23, 0x31, 0, 0x10, 6]].concat();
    let desk = Desk::with("in.pt", &trace);
    assert_eq!(desk.tabulate("in.pt").rows("gaps", "ts cause address"), ["null missing_code 4096"]);
    assert_eq!(desk.fail("pt-decode in.pt --format tables").0, 2);
}

#[test]
fn the_counts_of_shards_add_up_to_those_of_the_whole() {
    for (cpus, period) in [(3, None), (3, Some(3000)), (0, Some(3000))] {
        let desk = simulated(cpus, period);
        let summary = desk.summary("in.ptf");
        let size = summary["trace_bytes"].as_u64().unwrap() / 6;
        let (many, shards) =
            (shards(&desk, "in.ptf", size / 2).len(), shards(&desk, "in.ptf", size));
        assert!((3..8).contains(&shards.len()) && many > shards.len(), "{shards:?}");
        assert_eq!(counts(&desk, &shards), counts(&desk, &["in.ptf".into()]));
        let parts: Vec<_> = shards.iter().map(|shard| desk.summary(shard)).collect();
        for key in ["instructions", "gaps", "psb_blocks", "executions", "samples"] {
            let sum: u64 = parts.iter().map(|part| part[key].as_u64().unwrap()).sum();
            assert_eq!(summary[key], sum, "{key}");
        }
    }
}

/// `PTPIPE_SPARK_INPUT` gives the arguments of another recording to try.
#[test]
#[ignore = "it starts a Spark cluster, which takes Java and pyspark"]
fn spark_gives_the_counts_of_one_decoder() {
    let desk = simulated(3, Some(20_000));
    let Some(python) = desk.python_with("pyspark") else { return };
    let input = std::env::var("PTPIPE_SPARK_INPUT").unwrap_or("in.ptf".into());
    let size = desk.summary(&input)["trace_bytes"].as_u64().unwrap() / 6;
    let job = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/spark/functions.py");
    let cluster = "--master local-cluster[2,1,1024] --conf spark.ui.enabled=false \
                   --conf spark.driver.host=127.0.0.1 --conf spark.driver.bindAddress=127.0.0.1 \
                   --conf spark.sql.shuffle.partitions=1 pyspark-shell";
    let mut command = desk.command(&python);
    command.args([job, "out", "--pt-decode"]).arg(binary("pt-decode"));
    command.args(shards(&desk, &input, size)).env("PYSPARK_PYTHON", &python);
    command.envs([("SPARK_LOCAL_IP", "127.0.0.1"), ("SPARK_LOCAL_HOSTNAME", "127.0.0.1")]);
    command.env("SPARK_SCALA_VERSION", "2.13").env("PYSPARK_SUBMIT_ARGS", cluster);
    eprintln!("{}", stdout(command.output().unwrap()));

    let rows = || {
        let mut rows = desk.rows("functions", "module name instructions calls");
        rows.sort();
        rows
    };
    desk.tabulate(&format!("{input} --max-depth 1"));
    let whole = rows();
    let mut parts = fs::read_dir(desk.path("out/functions")).unwrap().map(|it| it.unwrap().path());
    let merged = parts.find(|path| path.extension().is_some_and(|it| it == "parquet")).unwrap();
    fs::rename(merged, desk.path("tables/functions.parquet")).unwrap();
    assert!(!whole.is_empty() && rows() == whole);
}
