//! The bulk lexer against the grammar.

use proptest::prelude::*;

use super::batch::Note;
use super::boundaries::{self, Found, OVERSHOOT};
use super::*;
use crate::clock::ClockConfig;

/// Bytes that are mostly common packets, with some of everything else.
fn trace() -> impl Strategy<Value = Vec<u8>> {
    let ip_header = (0..5u8, prop::sample::select(&[0x0d, 0x11, 0x01, 0x1d][..]));
    let packet = prop_oneof![
        20 => (2..128u8).prop_map(|tnt| vec![tnt << 1]),
        10 => (ip_header, any::<[u8; 6]>()).prop_map(|((form, opcode), payload)| {
            [&[form << 5 | opcode], &payload[..[0, 2, 4, 6, 6][usize::from(form)]]].concat()
        }),
        5 => (1..40usize).prop_map(|len| vec![0; len]),
        5 => (0..40u32, any::<u64>()).prop_map(|(bits, n)| encoded(Packet::Cyc(n % (1 << (bits / 2))))),
        3 => any::<u8>().prop_map(|ctc| encoded(Packet::Mtc(ctc))),
        1 => any::<u32>().prop_map(|tsc| {
            [encoded(Packet::Tsc(tsc.into())), encoded(Packet::Tma { ctc: 0, fast_counter: 0 })].concat()
        }),
        1 => prop::collection::vec(any::<u8>(), 1..3),
    ];
    prop::collection::vec(packet, 0..1500).prop_map(|packets| packets.concat())
}

fn encoded(packet: Packet) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.encode(&mut bytes);
    bytes
}

/// The symbols and notes of `trace`, each with its offset.
fn lex(
    trace: &[u8],
    mut lexer: Lexer,
    advance: impl Fn(&mut Lexer, &mut Batch),
) -> (Vec<(usize, Symbol)>, Vec<Note>) {
    let (mut symbols, mut notes, mut batch) = (Vec::new(), Vec::new(), Batch::new());
    while lexer.position() < trace.len() {
        advance(&mut lexer, &mut batch);
        notes.extend(
            batch.notes.iter().map(|note| Note { token: symbols.len() + note.token, ..*note }),
        );
        symbols.extend((0..batch.len).map(|i| (batch.offset(i), batch.tokens[i].symbol())));
    }
    (symbols, notes)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn bulk_lexing_equals_the_grammar(trace in trace(), timed: bool, skd007: bool) {
        let ratio = std::num::NonZeroU32::new(50).zip(std::num::NonZeroU32::new(1));
        let config = ClockConfig { mtc_period: Some(3), tsc_to_ctc: ratio, ..ClockConfig::default() };
        let lexer = Lexer::new(Quirks { skd007, ..Quirks::default() }, timed.then(|| Clock::new(config)));
        let by_grammar = lex(&trace, lexer.clone(), |lexer, batch| {
            batch.reset(lexer.position);
            lexer.single(&trace, batch);
        });
        prop_assert_eq!(lex(&trace, lexer, |lexer, batch| lexer.fill(&trace, batch)), by_grammar);
    }

    #[test]
    fn vector_and_scalar_searches_agree(trace in trace(), from in 0..200usize, timed: bool) {
        let wanted = if timed { Wanted::FlowAndTime } else { Wanted::Flow };
        let (mut vector, mut scalar) = (vec![0; trace.len() + OVERSHOOT], vec![0; trace.len()]);
        let found = boundaries::find(&trace, from, trace.len(), wanted, &mut vector);
        let start = Found { count: 0, next: from };
        prop_assert_eq!(found, boundaries::resume(&trace, start, trace.len(), wanted, &mut scalar));
        prop_assert_eq!(&vector[..found.count], &scalar[..found.count]);
    }
}
