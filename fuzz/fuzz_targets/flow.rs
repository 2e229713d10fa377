//! Any trace through any code. The input is a byte of setup, the length of the code in a byte, the
//! code, and the trace.

#![no_main]

use ptpipe_decoder::code::AddressSpace;
use ptpipe_decoder::flow::{Decoder, Flow};
use ptpipe_fuzz::{BASE, setup};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [choice, len, rest @ ..] = input else { return };
    let Some((code, trace)) = rest.split_at_checked(usize::from(*len)) else { return };
    let mut memory = AddressSpace::default();
    // Also where addresses wrap, in each mode.
    for address in [0, BASE, 0xff80, 0xffff_ff80, u64::MAX - 0x7f] {
        memory.load(address, code.to_vec());
    }
    let mut flow = Flow::default();
    Decoder::new(&setup(*choice)).decode(trace, &memory, &mut flow);
    assert!(flow.gaps().all(|gap| gap.offset + gap.len <= trace.len() as u64));
});
