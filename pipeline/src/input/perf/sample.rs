//! The trace in a sample (`perf record --aux-sample`).

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use linux_perf_event_reader::{BranchSampleFormat, PerfEventAttr, SampleFormat as Has};

const READ_TIMES: u64 = 0b11;
/// The id and the count of lost samples, which come with each value.
const READ_PER_VALUE: u64 = 0b1_0100;
const READ_GROUP: u64 = 0b1000;
const BRANCH_COUNTERS: u64 = 1 << 19;

pub struct AuxSample {
    pub tid: Option<u32>,
    pub cpu: Option<u32>,
    pub trace: Bytes,
}

/// The trace comes last, so every field before it has to be stepped over.
pub fn aux(body: &Bytes, attr: &PerfEventAttr, raw: RawFormats) -> Result<AuxSample> {
    let format = attr.sample_format;
    let count = |fields: Has| u64::from((format & fields).bits().count_ones());
    let fields = &mut Fields(body.clone());

    fields.words(count(Has::IDENTIFIER | Has::IP))?;
    let tid = fields.word_if(format.contains(Has::TID))?.map(|ids| (ids >> 32) as u32);
    fields.words(count(Has::TIME | Has::ADDR | Has::ID | Has::STREAM_ID))?;
    let cpu = fields.word_if(format.contains(Has::CPU))?.map(|cpu| cpu as u32);
    fields.words(count(Has::PERIOD))?;
    if format.contains(Has::READ) {
        let values = fields.word_if(raw.read & READ_GROUP != 0)?.unwrap_or(1);
        fields.words((raw.read & READ_TIMES).count_ones().into())?;
        fields.words(
            values.saturating_mul(1 + u64::from((raw.read & READ_PER_VALUE).count_ones())),
        )?;
    }
    if let Some(entries) = fields.word_if(format.contains(Has::CALLCHAIN))? {
        fields.words(entries)?;
    }
    if format.contains(Has::RAW) {
        let len = fields.0.try_get_u32_le()?;
        fields.bytes(len.into())?;
    }
    if let Some(entries) = fields.word_if(format.contains(Has::BRANCH_STACK))? {
        fields.words(attr.branch_sample_format.contains(BranchSampleFormat::HW_INDEX).into())?;
        fields.words(entries.saturating_mul(3 + u64::from(raw.branch & BRANCH_COUNTERS != 0)))?;
    }
    fields.registers(format.contains(Has::REGS_USER), attr.sample_regs_user)?;
    if let Some(len @ 1..) = fields.word_if(format.contains(Has::STACK_USER))? {
        fields.bytes(len.saturating_add(8))?;
    }
    fields.words(format.intersects(Has::WEIGHT | Has::WEIGHT_STRUCT).into())?;
    fields.words(count(Has::DATA_SRC | Has::TRANSACTION))?;
    fields.registers(format.contains(Has::REGS_INTR), attr.sample_regs_intr)?;
    fields
        .words(count(Has::PHYS_ADDR | Has::CGROUP | Has::DATA_PAGE_SIZE | Has::CODE_PAGE_SIZE))?;
    let len = fields.0.try_get_u64_le()?;
    Ok(AuxSample { tid, cpu, trace: fields.bytes(len)? })
}

/// `read_format` and `branch_sample_type`, with the bits that the attribute parser drops.
#[derive(Clone, Copy)]
pub struct RawFormats {
    read: u64,
    branch: u64,
}

impl RawFormats {
    pub fn of(attr: &[u8]) -> Self {
        let word = |at| attr.get(at..).and_then(|mut rest: &[u8]| rest.try_get_u64_le().ok());
        Self { read: word(32).unwrap_or(0), branch: word(72).unwrap_or(0) }
    }
}

struct Fields(Bytes);

impl Fields {
    fn bytes(&mut self, len: u64) -> Result<Bytes> {
        let len = usize::try_from(len).ok().filter(|&len| len <= self.0.len());
        Ok(self.0.split_to(len.context("a field is longer than the sample")?))
    }

    fn words(&mut self, count: u64) -> Result<()> {
        self.bytes(count.saturating_mul(8)).map(drop)
    }

    fn word_if(&mut self, present: bool) -> Result<Option<u64>> {
        Ok(present.then(|| self.0.try_get_u64_le()).transpose()?)
    }

    /// An ABI of zero says that no registers follow.
    fn registers(&mut self, present: bool, mask: u64) -> Result<()> {
        let abi = self.word_if(present)?.unwrap_or(0);
        self.words(if abi == 0 { 0 } else { mask.count_ones().into() })
    }
}
