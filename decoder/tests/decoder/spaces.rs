//! Code that differs between processes, and over time.

use std::sync::Arc;

use proptest::prelude::*;
use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::code::{AddressSpace, Extent, Image, ImageId, Origin};
use ptpipe_decoder::flow::{Decoder, Flow};

use crate::case::*;

#[derive(Debug)]
struct Sparse(ImageId, Vec<Extent>);

impl Image for Sparse {
    fn id(&self) -> ImageId {
        self.0
    }

    fn extents(&self) -> &[Extent] {
        &self.1
    }
}

fn image(extents: &[(u64, &[u8])]) -> Arc<Sparse> {
    let extents =
        extents.iter().map(|&(offset, bytes)| Extent { offset, bytes: bytes.to_vec().into() });
    Arc::new(Sparse(ImageId::fresh(), extents.collect()))
}

fn addresses(decoder: &mut Decoder, trace: &[u8], code: &AddressSpace) -> Vec<u64> {
    let mut flow = Flow::default();
    decoder.decode(trace, code, &mut flow);
    flow.addresses().collect()
}

#[test]
fn one_decoder_keeps_apart_programs_at_the_same_address() {
    let trace = Case::default().psb(0x100).packets(&[PGD]).trace;
    let mut decoder = Decoder::new(&Default::default());
    let programs: Vec<_> = (0..9)
        .map(|nops| Case::default().code(0x100, &[&NOP.repeat(nops), SYSCALL]).code)
        .collect();
    for (nops, code) in (0..).zip(&programs).cycle().take(30) {
        assert_eq!(
            addresses(&mut decoder, &trace, code),
            (0x100..=0x100 + nops).collect::<Vec<_>>()
        );
    }
}

#[test]
fn steps_outlive_other_mappings_and_are_shared_with_forks() {
    let mut case = Case::default().code(0x100, &[NOP, SYSCALL]).psb(0x100).packets(&[PGD]);
    let mut decoder = Decoder::new(&case.setup);
    addresses(&mut decoder, &case.trace, &case.code);
    let steps = decoder.cache().len();
    case.code.load(0x9000, RET);
    assert_eq!(addresses(&mut decoder, &case.trace, &case.code.fork()), [0x100, 0x101]);
    assert_eq!(decoder.cache().len(), steps);
}

#[test]
fn replaced_code_is_ambiguous_only_across_the_replacement() {
    let mut space = AddressSpace::default();
    space.map(Tsc(10), 0x100, 2, 0, image(&[(0, b"AA")]));
    space.map(Tsc(20), 0x101, 1, 0, image(&[(0, b"B")]));
    let during = |address, from, to| space.region_during(address, &(Tsc(from)..=Tsc(to)));
    assert_eq!(during(0x101, 0, 9).origin, Origin::Unmapped);
    assert_eq!(during(0x101, 0, 19).bytes, "A");
    assert_eq!(during(0x101, 19, 20).origin, Origin::Ambiguous);
    assert_eq!(during(0x101, 20, 99).bytes, "B");
    assert_eq!(during(0x100, 0, 99).bytes, "A");
    assert!(
        space.replaces_code(&(Tsc(19)..=Tsc(20))) && !space.replaces_code(&(Tsc(20)..=Tsc(99)))
    );
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn regions_agree_with_a_byte_map(
        base in prop::sample::select(&[0, u64::MAX - 63][..]),
        maps in prop::collection::vec((0..64usize, 0..40usize, 0..20usize), 0..8),
    ) {
        let mut space = AddressSpace::default();
        let mut states = vec![[None; 64]];
        for (time, (start, len, offset)) in (1..).zip(maps) {
            let content: Vec<u8> = (0..30).map(|i| 30 * time + i).collect();
            let image = image(&[(2, &content[2..10]), (15, &content[15..])]);
            space.map(Tsc(time.into()), base + start as u64, len as u64, offset as u64, image);
            let mut state = states[states.len() - 1];
            for (slot, at) in state[start..].iter_mut().zip(offset..offset + len) {
                *slot = matches!(at, 2..10 | 15..30).then(|| content[at]);
            }
            states.push(state);
        }
        for (time, state) in (0..).zip(states) {
            for (address, byte) in (base..=base + 63).zip(state) {
                let region = space.region_during(address, &(Tsc(time)..=Tsc(time)));
                prop_assert!((region.first..=region.last).contains(&address));
                prop_assert_eq!(region.bytes.get((address - region.first) as usize).copied(), byte);
            }
        }
    }
}
