//! Any bytes as packets: the grammar, the encoder, the listing and the hot lexer must agree.

#![no_main]

use ptpipe_decoder::packet::{Packet, Packets};
use ptpipe_decoder::psb;
use ptpipe_decoder::scan::{self, Scanner};

libfuzzer_sys::fuzz_target!(|trace: &[u8]| {
    let (mut packets, mut error) = (Vec::new(), None);
    for packet in Packets::new(trace, 0) {
        match packet {
            Ok((_, packet)) => packets.push(packet),
            Err(found) => {
                error = Some(found);
                break;
            }
        }
    }
    let count = packets.iter().filter(|&&packet| packet != Packet::Pad).count() as u64;
    assert_eq!(scan::census(trace), scan::Census { packets: count, error });

    let mut encoded = Vec::new();
    for packet in &packets {
        packet.encode(&mut encoded);
        assert!(!packet.to_string().is_empty());
    }
    let again: Vec<_> = Packets::new(&encoded, 0).map(|packet| packet.unwrap().1).collect();
    assert_eq!(again, packets);

    let setup = ptpipe_fuzz::setup(trace.last().copied().unwrap_or(0));
    for (_, block) in psb::blocks(trace) {
        psb::Status::parse(block);
        Scanner::new(&setup).scan(block, |offset, _| assert!(offset <= block.len()));
    }
});
