//! LLDB's `jLLDBTrace` messages, with the names that they have on the wire.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::hardware::Error;

/// Keys that LLDB has renamed, each with its current name.
const SUPERSEDED: [(&str, &str); 6] = [
    ("threadBufferSize", "iptTraceSize"),
    ("traceBufferSize", "iptTraceSize"),
    ("perCoreTracing", "perCpuTracing"),
    ("coreId", "cpuId"),
    ("cores", "cpus"),
    ("counters", "tscPerfZeroConversion"),
];

/// Reads a message from JSON. An error names the key at fault.
pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    let invalid = |why: &dyn std::fmt::Display| Error::Invalid(format!("bad message: {why}"));
    let value: Value = serde_json::from_slice(json).map_err(|error| invalid(&error))?;
    if let Some((old, new)) = SUPERSEDED.iter().find(|(old, _)| value.get(old).is_some()) {
        return Err(invalid(&format_args!("`{old}` is superseded; the current key is `{new}`")));
    }
    serde_path_to_error::deserialize(value).map_err(|error| invalid(&error))
}

/// The tracing technology that a message is about.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Technology {
    /// Intel Processor Trace.
    #[default]
    #[serde(rename = "intel-pt")]
    IntelPt,
}

/// The reply to `jLLDBTraceSupported`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Supported {
    /// The technology.
    pub name: Technology,
    /// Its name for people.
    pub description: String,
}

/// `jLLDBTraceStart`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct StartRequest {
    /// The technology.
    pub r#type: Technology,
    /// The threads to trace. Without them, the whole process with its future threads.
    pub tids: Option<Vec<u32>>,
    /// The size of each ring: a power of two, at least 4096.
    pub ipt_trace_size: u64,
    /// Whether to write timing packets. Per-CPU tracing always does.
    #[serde(default)]
    pub enable_tsc: bool,
    /// A PSB comes about every 2^(n + 11) bytes. The default is 0.
    pub psb_period: Option<u64>,
    /// The most bytes that all rings of process tracing may take together.
    pub process_buffer_size_limit: Option<u64>,
    /// One ring for each CPU, not for each thread.
    pub per_cpu_tracing: Option<bool>,
    /// Lets per-CPU rings hold the trace of every process.
    #[serde(alias = "disableCgroupFiltering")]
    pub disable_cgroup_tracing: Option<bool>,
}

/// `jLLDBTraceStop`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StopRequest {
    /// The technology.
    pub r#type: Technology,
    /// The threads to stop tracing. Without them, all tracing stops.
    pub tids: Option<Vec<u32>>,
}

/// `jLLDBTraceGetState`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StateRequest {
    /// The technology.
    pub r#type: Technology,
}

/// `jLLDBTraceGetBinaryData`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct DataRequest {
    /// The technology.
    pub r#type: Technology,
    /// Which data.
    pub kind: DataKind,
    /// The thread, if the data is a thread's.
    pub tid: Option<u32>,
    /// The CPU, if the data is a CPU's.
    pub cpu_id: Option<u32>,
}

/// The data that a session holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum DataKind {
    /// The content of `/proc/cpuinfo`.
    ProcfsCpuInfo,
    /// A thread's or CPU's whole ring, oldest byte first.
    IptTrace,
    /// A CPU's `PERF_RECORD_SWITCH_CPU_WIDE` records, each ending with a thread and a time.
    PerfContextSwitchTrace,
}

/// The reply to `jLLDBTraceGetState`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// The traced threads. Under per-CPU tracing they have no data of their own.
    pub traced_threads: Vec<ThreadState>,
    /// The data that belongs to no thread or CPU.
    pub process_binary_data: Vec<BinaryData>,
    /// The traced CPUs, under per-CPU tracing.
    pub cpus: Option<Vec<CpuState>>,
    /// What went wrong without ending the session.
    pub warnings: Option<Vec<String>>,
    /// Relates the TSC to the times of switch records.
    pub tsc_perf_zero_conversion: Option<TscPerfZeroConversion>,
    /// Whether a cgroup filter keeps other processes out of per-CPU traces.
    pub using_cgroup_filtering: bool,
}

/// A traced thread.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ThreadState {
    /// The thread.
    pub tid: u32,
    /// Its data.
    pub binary_data: Vec<BinaryData>,
}

/// A traced CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CpuState {
    /// The CPU.
    pub id: u32,
    /// Its data.
    pub binary_data: Vec<BinaryData>,
}

/// Data that can be fetched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BinaryData {
    /// What it is.
    pub kind: DataKind,
    /// Its size in bytes.
    pub size: u64,
}

/// nanoseconds = `time_zero` + ((TSC × `time_mult`) >> `time_shift`), modulo 2^64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TscPerfZeroConversion {
    /// The factor.
    pub time_mult: u64,
    /// The shift.
    pub time_shift: u64,
    /// The offset in decimal. It is text, as in LLDB, because many JSON readers round 64 bits.
    pub time_zero: String,
}
