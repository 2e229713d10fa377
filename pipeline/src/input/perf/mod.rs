//! perf.data, in file and pipe mode, with per-thread or per-CPU buffers.
//!
//! The container is walked here, so that the trace is used in place and no length field makes us
//! allocate. The kernel's records are left to linux-perf-event-reader.

mod buffers;
pub mod file;
pub mod pt_info;
pub mod records;

use anyhow::{Context, Result, anyhow, bail};
use bytes::{Buf, Bytes};
use linux_perf_event_reader::RecordType;
use ptpipe_decoder::clock::{Nanos, Tsc};
use ptpipe_decoder::ids::{Pid, Tid};
use ptpipe_decoder::sideband::{self, Change, Sideband};
use rustc_hash::FxHashMap;

use super::merge::Indexed;
use crate::Recording;
use crate::frame::{Ending, Header};
use buffers::Buffers;
use file::Metadata;
use records::{Record, kind};

pub const MAGIC: &[u8] = b"PERFILE2";
/// What perf calls the kernel's image.
pub const KERNEL: &[u8] = b"[kernel.kallsyms]";

pub fn read(bytes: &Bytes) -> Result<Recording> {
    let (metadata, mut records) = file::open(bytes)?;
    let mut perf =
        PerfData { metadata, info: None, buffers: Buffers::default(), changes: Vec::new() };
    // What comes before damage is still worth decoding.
    let mut outcome = records.try_for_each(|record| {
        let record = record?;
        perf.add(&record).with_context(|| record.malformed())
    });
    if outcome.is_ok() && !perf.metadata.finished {
        outcome = Err(anyhow!("the file is cut short: perf did not finish it"));
    }
    let Some(info) = perf.info.take() else {
        outcome?;
        bail!("it has no Intel PT trace: record with `perf record -e intel_pt//u`");
    };
    perf.into_recording(
        &info,
        outcome.map_or_else(|error| error.context("perf.data").into(), |()| Ending::default()),
    )
}

struct PerfData {
    metadata: Metadata,
    info: Option<Bytes>,
    buffers: Buffers,
    /// Each with perf's time, which is zero for what held before the trace began.
    changes: Vec<(Nanos, Change)>,
}

impl PerfData {
    fn add(&mut self, record: &Record) -> Result<()> {
        match record.kind {
            kind::HEADER_ATTR => self.metadata.add_event(&record.body, None)?,
            kind::BUILD_ID => self.metadata.add_build_id(record)?,
            kind::FEATURE => {
                let mut body = record.body.clone();
                self.metadata.add_feature(body.try_get_u64_le()?, &body)?;
            }
            kind::AUXTRACE_INFO => self.info = Some(record.body.clone()),
            kind::AUXTRACE => self.buffers.add_auxtrace(record)?,
            kind::COMPRESSED | kind::COMPRESSED2 => bail!("it is compressed: record without -z"),
            kind if RecordType(kind).is_builtin_type() => {
                let event = self.metadata.event_record(record)?;
                if event.record_type == RecordType::AUX {
                    let common = event.common_data()?;
                    self.buffers.add_aux(&record.body, common.cpu, common.tid)?;
                }
                let time = Nanos(event.timestamp().unwrap_or_default());
                sideband::perf::changes(&event, |change| self.changes.push((time, change)))?;
            }
            _ => {}
        }
        Ok(())
    }

    fn into_recording(mut self, info: &[u8], ending: Ending) -> Result<Recording> {
        let mut setup = pt_info::setup(info, &self.metadata)?;
        self.changes.sort_by_key(|(time, _)| *time);
        let mut processes = FxHashMap::<Tid, Pid>::default();
        let mut sideband = Vec::with_capacity(self.changes.len());
        for (order, (time, mut change)) in (1..).zip(self.changes) {
            match &mut change {
                Change::Map(mapping) if mapping.image.build_id.is_empty() => {
                    mapping.image.build_id = self
                        .metadata
                        .build_ids
                        .get(&mapping.image.path)
                        .cloned()
                        .unwrap_or_default();
                }
                Change::Name { thread, .. } | Change::Fork { child: thread, .. } => {
                    _ = processes.insert(thread.tid, thread.pid)
                }
                _ => {}
            }
            let time = match setup.conversion {
                None => Tsc(order),
                Some(_) if time == Nanos(0) => Tsc::MIN,
                Some(conversion) => conversion.to_tsc(time),
            };
            sideband.push(Sideband { time, change });
        }
        let latest = sideband
            .last()
            .map(|change| change.time)
            .filter(|&time| time != Tsc::MIN && setup.conversion.is_some());
        setup.clock.reference = latest.or(self.buffers.reference()).unwrap_or_default();
        let tracks =
            self.buffers.into_tracks(|tid| processes.get(&tid).copied().unwrap_or(Pid(tid.0)));
        let header = Header { setup, ..Header::default() };
        Ok(Indexed { header, images: Vec::new(), sideband, tracks, ending }.into_recording())
    }
}
