//! LLDB's messages, on the wire.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use ptpipe_collector::hardware::live::{ControlSocket, StartRequest};
use ptpipe_collector::hardware::{Error, Mode, Options};
use ptpipe_decoder::clock::{Nanos, TscConversion};
use ptpipe_decoder::ids::{Stream, Thread};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::rig::puppet::{Puppet, asleep};
use crate::rig::rings::now;
use crate::rig::{cpus, eventually};
use crate::run::{Run, assert_says, is_ptraced, mode, noise};

struct Client(BufReader<UnixStream>);

impl Client {
    fn connect(path: &Path) -> Self {
        Self(BufReader::new(UnixStream::connect(path).unwrap()))
    }

    /// Sends bytes, and reads `len` bytes back.
    fn raw(&mut self, request: &[u8], len: usize) -> String {
        self.0.get_mut().write_all(request).unwrap();
        let mut reply = vec![0; len];
        self.0.read_exact(&mut reply).unwrap();
        String::from_utf8(reply).unwrap()
    }

    /// The reply to a message about intel-pt, or its error's text.
    fn send(&mut self, name: &str, mut fields: Value) -> Result<Vec<u8>, String> {
        fields.as_object_mut().unwrap().entry("type").or_insert("intel-pt".into());
        let sum = |bytes: &[u8]| {
            format!("{:02x}", bytes.iter().map(|&b| u32::from(b)).sum::<u32>() % 256)
        };
        let payload = format!("jLLDBTrace{name}:{fields}").replace('}', "}]");
        assert_eq!(self.raw(format!("${payload}#{}", sum(payload.as_bytes())).as_bytes(), 2), "+$");
        let mut escaped = Vec::new();
        self.0.read_until(b'#', &mut escaped).unwrap();
        escaped.pop();
        assert_eq!(self.raw(b"+", 2), sum(&escaped));
        assert!(!escaped.contains(&b'$') && !escaped.contains(&b'*'));
        let mut parts = escaped.split(|&byte| byte == b'}');
        let mut reply = parts.next().unwrap().to_vec();
        parts.for_each(|part| reply.extend([part[0] ^ 0x20].iter().chain(&part[1..])));
        match reply.strip_prefix(b"Eff;") {
            Some(text) => Err(String::from_utf8(hex::decode(text).unwrap()).unwrap()),
            None => Ok(reply),
        }
    }

    #[track_caller]
    fn ok(&mut self, name: &str, fields: Value) {
        assert_eq!(self.send(name, fields), Ok(b"OK".to_vec()));
    }

    fn json(&mut self, name: &str) -> Value {
        serde_json::from_slice(&self.send(name, json!({})).unwrap()).unwrap()
    }

    fn traced(&mut self) -> Vec<(u64, Value)> {
        let state = self.json("GetState");
        let threads = state["tracedThreads"].as_array().unwrap().iter();
        threads.map(|t| (t["tid"].as_u64().unwrap(), t["binaryData"][0]["size"].clone())).collect()
    }
}

struct Live {
    run: Run,
    puppet: Puppet,
    main: Thread,
    client: Client,
    _socket: (ControlSocket, TempDir),
}

fn live() -> Live {
    let dir = tempfile::tempdir().unwrap();
    let socket = ControlSocket::bind(&dir.path().join("control")).unwrap();
    let (puppet, main, run) = Run::launch(mode(Mode::Live(None)));
    socket.serve(run.session.clone()).unwrap();
    Live {
        client: Client::connect(&dir.path().join("control")),
        run,
        puppet,
        main,
        _socket: (socket, dir),
    }
}

#[test]
fn the_socket_is_its_owners_alone_and_goes_away() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("control");
    let socket = ControlSocket::bind(&path).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_says(ControlSocket::bind(&path).unwrap_err(), "cannot create the control socket");
    assert!(path.exists());
    drop(socket);
    assert!(!path.exists());
}

#[test]
fn the_framing_is_gdb_remotes() {
    require!(perf);
    let Live { client, .. } = &mut live();
    assert_eq!(
        client.json("Supported"),
        json!({"name": "intel-pt", "description": "Intel Processor Trace"})
    );
    assert_eq!(client.raw(b"+$qC#b4", 5), "+$#00");
    assert_eq!(client.raw(b"$qC#00", 1), "-");
    assert_eq!(client.raw(b"$QStartNoAckMode#b0", 7), "+$OK#9a");
    assert_eq!(client.raw(b"-", 6), "$OK#9a");
    assert_eq!(client.raw(b"$jLLDBTraceStop:{\"type\":\"intel-pt\"}#00", 6), "$OK#9a");
    let endless = [&b"$"[..], &[b'x'; 1 << 20]].concat();
    assert_eq!(client.raw(&endless, 5), "$Eff;");
}

#[test]
fn a_process_is_traced_fetched_and_stopped() {
    require!(perf);
    let Live { run, puppet, main, client, .. } = &mut live();
    assert!(client.traced().is_empty() && run.pmu.events().is_empty());
    // As LLDB writes it.
    client.ok(
        "Start",
        json!({
            "tids": null, "iptTraceSize": 4096, "enableTsc": true, "psbPeriod": null,
            "processBufferSizeLimit": 8192, "perCpuTracing": false, "disableCgroupTracing": false,
        }),
    );
    let (second, third) = (puppet.thread("thread"), puppet.thread("thread"));
    let mut traced = [main.tid, second.tid].map(|tid| (u64::from(tid.0), json!(4096)));
    traced.sort_by_key(|thread| thread.0);
    assert_eq!(client.traced(), traced);
    let state = client.json("GetState");
    assert_says(&state["warnings"][0], &format!("thread {} runs untraced", third.tid));
    assert_eq!((&state["cpus"], &state["usingCgroupFiltering"]), (&json!(null), &json!(false)));
    let cpuinfo = client.send("GetBinaryData", json!({"kind": "procfsCpuInfo"})).unwrap();
    assert!(cpuinfo.starts_with(b"processor"));
    assert_eq!(
        state["processBinaryData"],
        json!([{"kind": "procfsCpuInfo", "size": cpuinfo.len()}])
    );

    let (event, trace) = (run.event_of(*main), [&noise(1, 5000)[..], b"#$*}"].concat());
    assert_eq!(event.attr.config, 0xe601);
    asleep(*main);
    let fetch = json!({"kind": "iptTrace", "tid": main.tid.0, "cpuId": null});
    event.rings(|rings| rings.write(&trace[..3000]));
    assert!(
        client.send("GetBinaryData", fetch.clone()).unwrap()
            == [&[0; 1096], &trace[..3000]].concat()
    );
    event.rings(|rings| rings.write(&trace[3000..]));
    assert!(client.send("GetBinaryData", fetch.clone()).unwrap() == trace[trace.len() - 4096..]);

    client.ok("Stop", json!({"tids": [second.tid.0]}));
    assert_eq!(client.traced().len(), 1);
    client.ok("Stop", json!({"tids": null}));
    assert!(client.traced().is_empty() && run.pmu.open_events().is_empty());
    assert_says(client.send("GetBinaryData", fetch).unwrap_err(), "has no trace buffer");
    eventually(|| (!is_ptraced(main.pid)).then_some(()));
    run.finish();
    assert!(run.log().trace[&Stream::Thread(*main)] == [trace]);
    assert_eq!(run.log().trace[&Stream::Thread(third)].len(), 2, "a gap");
    assert_says(client.send("GetState", json!({})).unwrap_err(), "has ended");
}

#[test]
fn chosen_threads_keep_their_own_settings_and_are_outside_the_process_limit() {
    require!(perf);
    let Live { run, puppet, main, client, .. } = &mut live();
    client.ok(
        "Start",
        json!({"tids": [main.tid.0], "iptTraceSize": 65536, "enableTsc": false, "psbPeriod": 2}),
    );
    assert_eq!(run.event_of(*main).attr.config, 0x200e001);
    let later = puppet.thread("thread");
    assert_eq!(client.traced().len(), 1);
    client.ok("Start", json!({"iptTraceSize": 4096, "processBufferSizeLimit": 4096}));
    assert_eq!(
        [*main, later].map(|thread| run.event_of(thread).rings(|rings| rings.size)),
        [65536, 4096]
    );
}

#[test]
fn wrong_requests_are_errors_that_change_nothing() {
    require!(perf);
    let Live { run, main, client, .. } = &mut live();
    let tid = main.tid.0;
    let mut refuses = |name, fields: Value, expected| {
        let before = run.pmu.open_events().len();
        assert_says(client.send(name, fields).unwrap_err(), expected);
        assert_eq!(run.pmu.open_events().len(), before);
    };
    for (fields, expected) in [
        (json!({"threadBufferSize": 4096}), "the current key is `iptTraceSize`"),
        (json!({"iptTraceSize": 4096, "counters": {}}), "`tscPerfZeroConversion`"),
        (json!({}), "missing field `iptTraceSize`"),
        (json!({"iptTraceSize": -1}), "iptTraceSize: invalid value"),
        (json!({"iptTraceSize": 2048}), "powers of two from 4.0 KiB"),
        (json!({"iptTraceSize": 1u64 << 63}), "powers of two"),
        (json!({"iptTraceSize": 4096, "type": "arm-etm"}), "expected `intel-pt`"),
        (json!({"iptTraceSize": 4096, "psbPeriod": 9}), "valid values are 0-5"),
        (json!({"iptTraceSize": 4096, "processBufferSizeLimit": 4095}), "total buffer limit"),
        (json!({"iptTraceSize": 4096, "tids": [tid, 1 << 30]}), "no thread 1073741824"),
        (
            json!({"iptTraceSize": 4096, "tids": [tid], "perCpuTracing": true}),
            "`perCpuTracing` is for process",
        ),
        (
            json!({"iptTraceSize": 4096, "tids": [tid], "processBufferSizeLimit": 1}),
            "cannot go with `tids`",
        ),
        (
            json!({"iptTraceSize": 4096, "tids": [tid], "disableCgroupFiltering": true}),
            "cannot go with `tids`",
        ),
    ] {
        refuses("Start", fields, expected);
    }
    refuses("Stop", json!({"tids": [tid]}), "has no trace buffer");
    refuses("GetBinaryData", json!({"kind": "iptTrace"}), "either `tid` or `cpuId`");
    refuses("GetBinaryData", json!({"kind": "iptTrace", "cpuId": 0}), "CPU 0 is not traced");
    refuses("GetBinaryData", json!({"kind": "other"}), "`perfContextSwitchTrace`");

    let request = StartRequest { ipt_trace_size: 4096, ..StartRequest::default() };
    run.session.start(StartRequest { tids: Some(vec![tid]), ..request.clone() }).unwrap();
    refuses("Start", json!({"iptTraceSize": 4096, "tids": [tid]}), "is traced already");
    refuses(
        "Start",
        json!({"iptTraceSize": 4096, "perCpuTracing": true}),
        "while threads are traced",
    );
    run.session.start(request).unwrap();
    refuses("Start", json!({"iptTraceSize": 4096}), "the process is traced already");
}

#[test]
fn per_cpu_tracing_serves_switches_as_lldb_reads_them() {
    require!(cpu_wide);
    let Live { run, puppet, main, client, .. } = &mut live();
    let cpu = cpus()[0].0;
    puppet.ask(&format!("cpu {cpu}"));
    let request = json!({"iptTraceSize": 8192, "enableTsc": false, "perCpuTracing": true});
    require!(client.send("Start", request).is_ok(), "a cgroup to filter by");
    assert_eq!(run.pmu.events()[0].attr.config, 0xe601);
    let (before, thread, after) = (now(), puppet.thread("brief"), now());
    let state = client.json("GetState");
    puppet.thread("brief");
    assert_eq!(state["usingCgroupFiltering"], true);
    assert!(
        state["tracedThreads"]
            .as_array()
            .unwrap()
            .contains(&json!({"tid": main.tid.0, "binaryData": []}))
    );
    let data = &state["cpus"].as_array().unwrap().iter().find(|state| state["id"] == cpu).unwrap()
        ["binaryData"];
    let fetch = json!({"kind": "perfContextSwitchTrace", "cpuId": cpu});
    let announced = client.send("GetBinaryData", fetch.clone()).unwrap().len();
    assert_eq!(
        *data,
        json!([{"kind": "iptTrace", "size": 8192}, {"kind": "perfContextSwitchTrace", "size": announced}])
    );

    let parts = &state["tscPerfZeroConversion"];
    let zero = parts["timeZero"].as_str().unwrap().parse().unwrap();
    let clock = TscConversion::new(
        parts["timeMult"].as_u64().unwrap(),
        parts["timeShift"].as_u64().unwrap(),
        zero,
    );
    let records = client.send("GetBinaryData", fetch).unwrap();
    let ours =
        records.chunks(32).find(|record| record[20..24] == thread.tid.0.to_le_bytes()).unwrap();
    assert_eq!(
        (&ours[..8], &ours[16..20]),
        (&[15, 0, 0, 0, 0, 0, 32, 0][..], &main.pid.0.to_le_bytes()[..])
    );
    let time = clock.unwrap().to_tsc(Nanos(u64::from_le_bytes(ours[24..].try_into().unwrap())));
    assert!((before..after).contains(&time));

    assert_eq!(
        client.send("GetBinaryData", json!({"kind": "iptTrace", "cpuId": cpu})).unwrap().len(),
        8192
    );
    let tids = json!({"tids": [main.tid.0], "iptTraceSize": 4096});
    assert_says(client.send("Start", tids).unwrap_err(), "beside per-CPU tracing");
    assert_says(client.send("Stop", json!({"tids": [main.tid.0]})).unwrap_err(), "for one thread");
    for key in ["disableCgroupTracing", "disableCgroupFiltering"] {
        client.ok("Stop", json!({}));
        client.ok("Start", json!({"iptTraceSize": 4096, "perCpuTracing": true, key: true}));
        assert_eq!(client.json("GetState")["usingCgroupFiltering"], false);
        assert!(run.pmu.open_events().iter().all(|event| event.cgroup.is_none()));
    }
}

#[test]
fn a_plain_recording_takes_no_live_requests() {
    require!(perf);
    let (_puppet, _, run) = Run::launch(Options::default());
    assert!(matches!(run.session.state(), Err(Error::Invalid(_))));
}
