//! The code that the decoder has seen, and one memory's view of it.

use rustc_hash::FxHashMap;

use super::basic_block::{BasicBlock, Unreadable};
use super::{ExecMode, GapCause};
use crate::code::{Memory, Origin, Region};

const MAX_INSTRUCTION_LEN: usize = 15;

/// An index into [`Program::regions`].
pub type RegionId = u32;

/// Regions and basic blocks. Both are facts that hold whichever process maps them.
#[derive(Debug, Default)]
pub struct Program {
    pub regions: Vec<Region>,
    region_ids: FxHashMap<(u64, u64, Origin), RegionId>,
    block_ids: FxHashMap<(u64, RegionId, ExecMode), u32>,
    blocks: Vec<BasicBlock>,
    /// The length of each instruction of each block.
    pub lengths: Vec<u8>,
}

impl Program {
    /// Roughly the memory in use.
    pub fn bytes(&self) -> usize {
        128 * self.regions.len() + 96 * self.blocks.len() + self.lengths.len()
    }
}

/// The regions that one memory is known to have, as `(first, last, id)` by last address.
pub type Known = std::collections::BTreeMap<u64, (u64, RegionId)>;

/// Reads code from one memory, and notes which regions it looked at.
pub struct Reader<'a> {
    program: &'a mut Program,
    memory: &'a dyn Memory,
    known: &'a mut Known,
    seen: &'a mut Vec<RegionId>,
}

impl<'a> Reader<'a> {
    pub fn new(
        program: &'a mut Program,
        memory: &'a dyn Memory,
        known: &'a mut Known,
        seen: &'a mut Vec<RegionId>,
    ) -> Self {
        seen.clear();
        Self { program, memory, known, seen }
    }

    pub fn lengths(&self) -> &[u8] {
        &self.program.lengths
    }

    pub fn region_at(&mut self, address: u64) -> RegionId {
        if let Some(&id) = self.seen.last()
            && let region = &self.program.regions[id as usize]
            && (region.first..=region.last).contains(&address)
        {
            return id;
        }
        let id = match self.known.range(address..).next() {
            Some((_, &(first, id))) if first <= address => id,
            _ => {
                let region = self.memory.region(address);
                let key @ (first, last, _) = (region.first, region.last, region.origin);
                let Program { regions, region_ids, .. } = self.program;
                let id = *region_ids.entry(key).or_insert_with(|| {
                    regions.push(region);
                    regions.len() as RegionId - 1
                });
                self.known.insert(last, (first, id));
                id
            }
        };
        self.seen.push(id);
        id
    }

    /// Whether the memory has this very region.
    pub fn has(&mut self, id: RegionId) -> bool {
        self.region_at(self.program.regions[id as usize].first) == id
    }

    pub fn region(&mut self, address: u64) -> &Region {
        let id = self.region_at(address);
        &self.program.regions[id as usize]
    }

    pub fn block(&mut self, ip: u64, mode: ExecMode) -> Result<BasicBlock, GapCause> {
        let id = self.region_at(ip);
        let Program { regions, block_ids, blocks, lengths, .. } = self.program;
        let slot = match block_ids.entry((ip, id, mode)) {
            std::collections::hash_map::Entry::Occupied(known) => {
                return Ok(blocks[*known.get() as usize]);
            }
            std::collections::hash_map::Entry::Vacant(slot) => slot,
        };
        match BasicBlock::decode(bytes_from(&regions[id as usize], ip)?, (ip, mode), id, lengths) {
            Ok(block) => {
                slot.insert(blocks.len() as u32);
                blocks.push(block);
                Ok(block)
            }
            Err(Unreadable::Invalid) => Err(GapCause::UnknownInstruction),
            Err(Unreadable::Truncated) => self.straddling(ip, mode, id),
        }
    }

    /// An instruction that goes on in the next region. It depends on both, so it is not kept.
    fn straddling(
        &mut self,
        ip: u64,
        mode: ExecMode,
        region: RegionId,
    ) -> Result<BasicBlock, GapCause> {
        let mut bytes = Vec::new();
        while bytes.len() < MAX_INSTRUCTION_LEN {
            let address = ip.wrapping_add(bytes.len() as u64);
            bytes.push(bytes_from(self.region(address), address)?[0]);
            if let Ok(block) =
                BasicBlock::decode(&bytes, (ip, mode), region, &mut self.program.lengths)
            {
                return Ok(block);
            }
        }
        Err(GapCause::UnknownInstruction)
    }
}

/// The bytes from `address` to the region's end, of which there is at least one.
pub fn bytes_from(region: &Region, address: u64) -> Result<&[u8], GapCause> {
    let bytes = region.bytes.get(address.wrapping_sub(region.first) as usize..);
    bytes.filter(|bytes| !bytes.is_empty()).ok_or(GapCause::MissingCode(region.origin))
}
