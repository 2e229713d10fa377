//! What cannot be decoded is a gap, and decoding resumes as soon as it can.

use ptpipe_decoder::code::Origin;
use ptpipe_decoder::flow::GapCause;
use ptpipe_decoder::packet::{Ip, Packet};

use crate::case::*;

fn case() -> Case {
    Case::on("6/85")
        .code(0x100, &[JZ_NEXT, JMP_RAX])
        .code(0x200, &[NOP, SYSCALL])
        .code(0x300, &[RET])
}

#[test]
fn an_overflow_is_one_gap_and_decoding_resumes_at_once() {
    let ovf = Packet::Ovf;
    case()
        .psb(0x100)
        .packets(&[tnt("t"), ovf, fup(0x200), PGD])
        .gives("100 [Overflow] 200 201 [off]");
    case().psb(0x100).packets(&[ovf, ovf, pge(0x200), PGD]).gives("[Overflow] [on] 200 201 [off]");
    let inside_psb = [Packet::Psb, MODE_64, fup(0x100), ovf, fup(0x200), PGD];
    case().packets(&inside_psb).gives("[Overflow] 200 201 [off]");
}

#[test]
fn an_overflow_clears_the_return_stack() {
    case()
        .code(0x400, &[&call(0x400, 0x100)])
        .psb(0x400)
        .packets(&[tnt("t"), Packet::Ovf, fup(0x300), tnt("t")])
        .gives("400 100 [Overflow] 300 [UnknownReturn]");
}

#[test]
fn missing_code_is_one_gap_up_to_the_next_known_address() {
    let case = case().psb(0x102).packets(&[tip(0x7000)]);
    let offset = case.trace.len() as u64;
    let case = case.packets(&[tnt("tn"), tip(0x8000), tip(0x200), PGD]);
    case.gives("102 [MissingCode(Unmapped)] 200 201 [off]");
    let gap = case.flow().gaps().next().unwrap();
    assert_eq!(gap.cause, GapCause::MissingCode(Origin::Unmapped));
    assert_eq!((gap.address, gap.offset, gap.len), (Some(0x7000), offset, 8));
}

#[test]
fn the_tip_that_finds_code_missing_is_itself_usable() {
    let packets = [tip(0x7000), tip(0x200), PGD];
    let case = Case { setup: Default::default(), ..case() };
    case.psb(0x102).packets(&packets).gives("102 [MissingCode(Unmapped)] 200 201 [off]");
}

#[test]
fn a_tip_that_may_have_been_deferred_is_not_usable() {
    Case { setup: Case::on("6/92").setup, ..case() }
        .psb(0x7000)
        .packets(&[tnt("tn"), tip(0x100), PGD, pge(0x200), PGD])
        .gives("[MissingCode(Unmapped)] [on] 200 201 [off]");
}

#[test]
fn a_return_that_was_not_taken_is_a_gap() {
    case().psb(0x300).packets(&[tnt("n"), tip(0x200), PGD]).gives("300 [Mismatch] 200 201 [off]");
}

#[test]
fn an_endless_loop_is_a_gap_unless_something_interrupts_it() {
    // L: pause; jmp L
    let spin = || case().code(0x400, &[b"\xf3\x90\xeb\xfc"]).psb(0x400);
    spin().packets(&[tnt("t")]).gives("[EndlessLoop]");
    spin().packets(&[fup(0x402), PGD]).gives("400 [stopped]");
    case().code(0x400, &[&call(0x400, 0x400)]).psb(0x400).packets(&[PGD]).gives("[EndlessLoop]");
}

#[test]
fn an_unknown_instruction_is_a_named_gap() {
    let case = case().code(0x400, &[NOP, b"\x06", &[0; 16]]).psb(0x400).packets(&[tip(0x200), PGD]);
    case.gives("400 [UnknownInstruction] 200 201 [off]");
    assert_eq!(case.flow().gaps().next().unwrap().address, Some(0x401));
}

#[test]
fn after_a_bad_packet_only_a_long_ip_is_believed() {
    case()
        .psb(0x100)
        .packets(&[tnt("t")])
        .bytes(&[0xc9])
        .packets(&[
            Packet::Tip(Ip::Update16(0x100)),
            tnt("t"),
            Packet::Tip(Ip::Update32(0x200)),
            PGD,
        ])
        .gives("100 [BadPacket] 200 201 [off]");
}

#[test]
fn branches_while_tracing_is_off_are_a_gap() {
    case().psb_off().packets(&[tnt("t"), pge(0x200), PGD]).gives("[Mismatch] [on] 200 201 [off]");
}

#[test]
fn a_block_that_does_not_meet_its_successor_has_a_gap() {
    case().psb(0x100).psb(0x200).packets(&[PGD]).gives("100 [Mismatch] 200 201 [off]");
    case().psb(0x100).packets(&[tnt("t")]).psb_off().gives("100 [Mismatch]");
}
