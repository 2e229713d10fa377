//! iptr: its packet counter, and its cached edge analyzer with the fuzzing bitmap.

use std::convert::Infallible;

use anyhow::{Result, anyhow};
use iptr_decoder::DecodeOptions;
use iptr_decoder::packet_handler::packet_counter::PacketCounter;
use iptr_edge_analyzer::EdgeAnalyzer;
use iptr_edge_analyzer::control_flow_handler::fuzz_bitmap::FuzzBitmapControlFlowHandler;
use iptr_edge_analyzer::memory_reader::ReadMemory;
use ptpipe_decoder::code::{AddressSpace, Memory, Region};

pub const MAP_LEN: usize = 1 << 16;

pub fn count(trace: &[u8]) -> Result<()> {
    let mut counter = PacketCounter::new();
    iptr_decoder::decode(trace, DecodeOptions::default(), &mut counter)?;
    std::hint::black_box(counter.packet_count());
    Ok(())
}

pub struct Edges<'a>(EdgeAnalyzer<FuzzBitmapControlFlowHandler<Vec<u8>>, Code<'a>>);

impl<'a> Edges<'a> {
    pub fn new(space: &'a AddressSpace) -> Self {
        let handler = FuzzBitmapControlFlowHandler::new(vec![0; MAP_LEN], None);
        Self(EdgeAnalyzer::new(handler, Code { space, last: space.region(0) }))
    }

    pub fn decode(&mut self, trace: &[u8]) -> Result<()> {
        iptr_decoder::decode(trace, DecodeOptions::default(), &mut self.0)
            .map_err(|error| anyhow!("{error}"))
    }
}

struct Code<'a> {
    space: &'a AddressSpace,
    last: Region,
}

impl ReadMemory for Code<'_> {
    type Error = Infallible;

    fn at_decode_begin(&mut self) -> Result<(), Infallible> {
        Ok(())
    }

    fn read_memory<T>(
        &mut self,
        address: u64,
        size: usize,
        callback: impl FnOnce(&[u8]) -> T,
    ) -> Result<T, Infallible> {
        if !(self.last.first..=self.last.last).contains(&address) {
            self.last = self.space.region(address);
        }
        let bytes = self.last.bytes.get((address - self.last.first) as usize..).unwrap_or_default();
        Ok(callback(&bytes[..size.min(bytes.len())]))
    }
}
