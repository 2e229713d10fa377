//! The grammar and its encoder.

use proptest::prelude::*;
use ptpipe_decoder::packet::{Ip, PSB, Packet, PacketError, PacketErrorKind, Packets, Tnt, Word};
use ptpipe_decoder::{psb, scan};

/// Any packet that needs no block around it.
fn packet() -> impl Strategy<Value = Packet> {
    (0..29, any::<u64>(), any::<[u8; 3]>(), any::<[bool; 3]>()).prop_map(
        |(kind, n, [a, b, c], [x, y, z])| {
            let low = |bits: u32| n & ((1 << bits) - 1);
            let tnt = |len: u32| Tnt::from_bits(1 << len | low(len)).unwrap();
            let forms = [Ip::Suppressed, Ip::Update16(n as u16), Ip::Update32(n as u32)];
            let ip = [forms, [Ip::Sext48(low(48)), Ip::Update48(low(48)), Ip::Full(n)]].concat()
                [usize::from(a % 6)];
            let payload = if y { Word::Narrow(n as u32) } else { Word::Wide(n) };
            match kind {
                0 => Packet::Pad,
                1 => Packet::Psb,
                2 => Packet::PsbEnd,
                3 => Packet::Ovf,
                4 => Packet::TraceStop,
                5 => Packet::Tnt8(tnt(1 + u32::from(a) % Tnt::SHORT)),
                6 => Packet::Tnt64(tnt(1 + u32::from(a) % Tnt::LONG)),
                7 => Packet::Tip(ip),
                8 => Packet::TipPge(ip),
                9 => Packet::TipPgd(ip),
                10 => Packet::Fup(ip),
                11 => Packet::ModeExec { cs_l: x, cs_d: y, interrupts: z },
                12 => Packet::ModeTsx { in_transaction: x, aborted: y },
                13 => Packet::Pip { cr3: low(47) << 5, non_root: x },
                14 => Packet::Vmcs(low(40) << 12),
                15 => Packet::Tsc(low(56)),
                16 => Packet::Tma { ctc: (n >> 9) as u16, fast_counter: low(9) as u16 },
                17 => Packet::Mtc(a),
                18 => Packet::Cyc(n >> (a % 64)),
                19 => Packet::Cbr(a),
                20 => Packet::Mnt(n),
                21 => Packet::Ptw { payload, fup: x },
                22 => Packet::Exstop { fup: x },
                23 => Packet::Mwait { hints: n as u32, extensions: (n >> 32) as u32 },
                24 => Packet::Pwre { state: a % 16, sub_state: b % 16, by_hardware: x },
                25 => Packet::Pwrx { last: a % 16, deepest: b % 16, reasons: c % 16 },
                26 => Packet::Cfe { kind: a % 32, vector: b, fup: x },
                27 => Packet::Evd { kind: a % 64, payload: n },
                _ => Packet::Trig {
                    triggers: a,
                    fup: x,
                    multiple: y,
                    instructions: z.then_some(n as u16),
                },
            }
        },
    )
}

fn packets() -> impl Strategy<Value = Vec<Packet>> {
    let block =
        (0..32u8, any::<bool>(), any::<u64>(), any::<bool>()).prop_map(|(id, narrow, n, fup)| {
            let payload = if narrow { Word::Narrow(n as u32) } else { Word::Wide(n) };
            vec![
                Packet::Bbp { kind: id, narrow },
                Packet::Mtc(id),
                Packet::Bip { id, payload },
                Packet::Bep { fup },
            ]
        });
    let group = prop_oneof![20 => packet().prop_map(|packet| vec![packet]), 1 => block];
    prop::collection::vec(group, 0..200).prop_map(|groups| groups.concat())
}

fn encode(packets: &[Packet]) -> Vec<u8> {
    let mut bytes = Vec::new();
    packets.iter().for_each(|packet| packet.encode(&mut bytes));
    bytes
}

fn parse(bytes: &[u8]) -> Result<Vec<Packet>, PacketError> {
    Packets::new(bytes, 0x1000).map(|packet| Ok(packet?.1)).collect()
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn packets_survive_a_round_trip(packets in packets()) {
        prop_assert_eq!(parse(&encode(&packets)), Ok(packets));
    }

    #[test]
    fn a_cut_packet_is_truncated(packet in packet()) {
        let bytes = encode(&[packet]);
        for len in 1..bytes.len() {
            prop_assert_eq!(parse(&bytes[..len]), Err(PacketError { offset: 0x1000, kind: PacketErrorKind::Truncated }));
        }
    }

    #[test]
    fn the_census_counts_what_the_grammar_parses(packets in packets(), tail: Vec<u8>) {
        let bytes = [encode(&packets), tail].concat();
        let parsed: Vec<_> = Packets::new(&bytes, 0).collect();
        let census = scan::census(&bytes);
        prop_assert_eq!(census.error, parsed.last().and_then(|last| last.err()));
        let counted = parsed.iter().flatten().filter(|(_, packet)| *packet != Packet::Pad);
        prop_assert_eq!(census.packets, counted.count() as u64);
    }

    #[test]
    fn compression_keeps_the_address(address: u64, noise: u64, shift in 0..64u32) {
        let last = address ^ noise >> shift;
        prop_assert_eq!(Ip::compress(address, last).resolve(last), Some(address));
    }
}

#[test]
fn bytes_are_laid_out_as_in_the_sdm() {
    let listing = |bytes: &[u8]| {
        parse(bytes).unwrap().iter().map(|packet| format!("{packet}\n")).collect::<String>()
    };
    assert_eq!(listing(b"\x2c"), "tnt.8      .!!.\n");
    assert_eq!(listing(b"\x2d\x34\x12"), "tip        1: ????????????1234\n");
    assert_eq!(listing(b"\x7d\x00\x10\x00\x81\xff\xff"), "fup        3: ffffffff81001000\n");
    assert_eq!(listing(b"\x01\x99\x01"), "tip.pgd    0: ????????????????\nmode.exec  cs.l\n");
    assert_eq!(listing(b"\x07\x32\x59\xe4"), "cyc        320\nmtc        e4\n");
    assert_eq!(listing(b"\x02\x73\x1e\x00\x00\x01\x01"), "tma        1e, 101\n");
    assert_eq!(listing(b"\x02\x22\x80\x51"), "pwre       c6.2, hw\n");
}

#[test]
fn errors_name_the_cause_and_the_offset() {
    let message = |bytes| parse(bytes).unwrap_err().to_string();
    assert_eq!(message(b"\x00\x02\x04"), "unknown opcode 0x204 at trace offset 0x1001");
    assert_eq!(message(b"\x06\x06\xad"), "malformed IP packet at trace offset 0x1002");
    assert_eq!(message(&[0xff; 12]), "malformed CYC packet at trace offset 0x1000");
}

#[test]
fn a_psb_after_a_payload_that_looks_like_one_is_the_last_16_bytes() {
    let trace = [&b"\x4d\x02\x82\x02\x82"[..], &PSB, b"\x02\x23"].concat();
    assert_eq!(psb::find(&trace), Some(5));
}
