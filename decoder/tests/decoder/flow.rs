//! What packets say about the code that ran.

use ptpipe_decoder::packet::{Ip, Packet};
use ptpipe_decoder::setup::Setup;

use crate::case::*;

#[test]
fn a_deferred_tip_comes_after_the_outcomes_that_follow_it() {
    Case::default()
        .code(0x100, &[CALL_RBX, JZ_NEXT, SYSCALL])
        .code(0x200, &[RET])
        .psb(0x100)
        .packets(&[tnt("tt"), tip(0x200), PGD])
        .gives("100 200 102 104 [off]");
}

#[test]
fn several_tips_can_be_deferred_behind_one_long_tnt() {
    Case::default()
        .code(0x100, &[JZ_NEXT, JMP_RAX])
        .code(0x200, &[&JZ_NEXT.repeat(7), JMP_RAX])
        .code(0x300, &[JZ_NEXT, SYSCALL])
        .psb(0x100)
        .packets(&[tnt("ntntntntn"), tip(0x200), tip(0x300), PGD])
        .gives("100 102 200 202 204 206 208 20a 20c 20e 300 302 [off]");
}

#[test]
fn every_ip_compression_gives_the_full_address() {
    let kernel = 0xffff_8000_0001_0000;
    let case =
        [0x1234, 0x5_1234, kernel, kernel + 0x20, 0xffff_0000_0000_0040, 0x00ab_0000_0000_0080]
            .into_iter()
            .fold(Case::default(), |case, address| case.code(address, &[JMP_RAX]));
    case.code(0x100, &[JMP_RAX])
        .psb(0x100)
        .packets(&[
            Packet::Tip(Ip::Update16(0x1234)),
            Packet::Tip(Ip::Update32(0x5_1234)),
            Packet::Tip(Ip::Sext48(0x8000_0001_0000)),
            PGD,
            // The suppressed IP has left the last one alone.
            Packet::TipPge(Ip::Update16(0x20)),
            Packet::Tip(Ip::Update48(0x40)),
            Packet::Tip(Ip::Full(0x00ab_0000_0000_0080)),
            PGD,
        ])
        // PSB resets the last IP.
        .psb_off()
        .packets(&[Packet::TipPge(Ip::Update16(0x100)), PGD])
        .gives(
            "100 1234 51234 ffff800000010000 [off] [on] ffff800000010020 ffff000000000040 \
             ab000000000080 [off] [on] 100 [off]",
        );
}

#[test]
fn blocks_join_with_nothing_lost_or_repeated() {
    Case::default()
        .code(0x100, &[JZ_NEXT, NOP, &branch(0xe9, 0x103, 0x200)])
        .code(0x200, &[NOP, NOP, SYSCALL])
        .psb(0x100)
        .packets(&[tnt("t")])
        .psb(0x201)
        .packets(&[PGD])
        .gives("100 102 103 200 201 202 [off]");
}

#[test]
fn nothing_is_assumed_to_have_run_after_the_last_packet() {
    Case::default()
        .code(0x100, &[JZ_NEXT, NOP, SYSCALL])
        .psb(0x100)
        .packets(&[tnt("n")])
        .gives("100");
}

#[test]
fn an_interrupt_comes_before_the_instruction_that_it_names() {
    Case::default()
        .code(0x100, &[NOP, NOP, SYSCALL])
        .code(0x900, &[b"\x48\xcf"])
        .psb(0x100)
        .packets(&[fup(0x101), tip(0x900), tip(0x101), fup(0x102), PGD])
        .gives("100 [interrupt] 900 101 [stopped]");
}

#[test]
fn a_fault_on_a_jump_into_nothing_is_no_gap() {
    Case::default()
        .code(0x100, &[JMP_RAX])
        .psb(0x100)
        .packets(&[tip(0), fup(0), PGD])
        .gives("100 [stopped]");
}

#[test]
fn the_return_stack_survives_a_pause() {
    Case::default()
        .code(0x100, &[&call(0x100, 0x200), SYSCALL])
        .code(0x200, &[SYSCALL, RET])
        .psb(0x100)
        .packets(&[PGD, pge(0x202), tnt("t"), PGD])
        .gives("100 200 [off] [on] 202 105 [off]");
}

#[test]
fn an_uncompressed_return_pops_too() {
    Case::default()
        .code(0x100, &[&call(0x100, 0x200), SYSCALL])
        .code(0x200, &[&call(0x200, 0x300)])
        .code(0x300, &[JZ_NEXT, RET])
        .code(0x400, &[RET])
        .psb(0x100)
        .packets(&[tnt("n"), tip(0x400), tnt("t"), PGD])
        .gives("100 200 300 302 400 105 [off]");
}

#[test]
fn a_call_to_the_next_instruction_pushes_nothing() {
    Case::default()
        .code(0x100, &[&call(0x100, 0x200), SYSCALL])
        .code(0x200, &[&call(0x200, 0x205), b"\x58", RET])
        .psb(0x100)
        .packets(&[tnt("t"), PGD])
        .gives("100 200 205 206 105 [off]");
}

#[test]
fn the_return_stack_holds_64() {
    // L: jz M; call L; M: ret
    let case = |calls: usize| {
        let outcomes = ["n".repeat(calls), "t".repeat(1 + calls)].concat();
        let packets: Vec<_> =
            outcomes.as_bytes().chunks(5).map(|part| tnt(str::from_utf8(part).unwrap())).collect();
        Case::default()
            .code(0x100, &[b"\x74\x05", &call(0x102, 0x100), RET])
            .psb(0x100)
            .packets(&packets)
    };
    assert_eq!(case(64).flow().gaps().count(), 0);
    for calls in [70, 3000] {
        let flow = case(calls).flow();
        assert_eq!(flow.gaps().count(), 1);
        // One more call is undone within its own step, and the return that fails did run.
        assert_eq!(flow.addresses().filter(|&ip| ip == 0x107).count(), 64 + 2);
    }
}

#[test]
fn one_step_can_make_many_calls() {
    let calls: Vec<_> =
        (0..9).map(|i| [call(0x100 + 6 * i, 0x106 + 6 * i), RET.to_vec()].concat()).collect();
    Case::default()
        .code(0x100, &[&calls.concat(), JZ_NEXT, RET])
        .psb(0x100)
        .packets(&[tnt("n"), tnt("tttttt"), tnt("ttt"), PGD])
        .gives(
            "100 106 10c 112 118 11e 124 12a 130 136 138 135 12f 129 123 11d 117 111 10b 105 [off]",
        );
}

#[test]
fn the_mode_changes_with_the_next_ip() {
    // 0x48 is an instruction in 32-bit code, and a prefix in 64-bit code.
    let code: &[&[u8]] = &[b"\x48\x90", b"\xcb"];
    Case::default()
        .code(0x100, code)
        .psb(0x100)
        .packets(&[Packet::ModeExec { cs_l: false, cs_d: true, interrupts: false }, tip(0x100)])
        .packets(&[MODE_64, tip(0x100), PGD])
        .gives("100 102 100 101 102 100 102 [off]");
}

#[test]
fn an_instruction_can_straddle_two_mappings() {
    let jump = branch(0xe9, 0x101, 0x200);
    Case::default()
        .code(0x100, &[NOP, &jump[..2]])
        .code(0x103, &[&jump[2..]])
        .code(0x200, &[SYSCALL])
        .psb(0x100)
        .packets(&[PGD])
        .gives("100 101 200 [off]");
}

#[test]
fn a_branch_out_of_an_address_filter_leaves_the_return_stack_alone() {
    Case::default()
        .code(0x100, &[&call(0x100, 0x200), SYSCALL])
        .code(0x200, &[&call(0x200, 0x9000), RET])
        .code(0x300, &[RET])
        .psb(0x100)
        // The untraced callee calls back to 0x300.
        .packets(&[
            Packet::TipPgd(Ip::absolute(0x9000)),
            pge(0x300),
            Packet::TipPgd(Ip::absolute(0x9005)),
        ])
        .packets(&[pge(0x205), tnt("t"), PGD])
        .gives("100 200 [off] [on] 300 [off] [on] 205 105 [off]");
}

#[test]
fn a_tsc_that_goes_back_is_a_clock_error_but_wrapping_is_not() {
    let tsc = Packet::Tsc;
    Case::default().psb_off().packets(&[tsc((1 << 56) - 5), tsc(5), tsc(4)]).gives("[clock error]");
}

#[test]
fn jmpabs_takes_its_target_from_a_tip() {
    Case::default()
        .code(0x100, &[NOP, b"\xd5\x00\xa1", &0x200u64.to_le_bytes()])
        .code(0x200, &[SYSCALL])
        .psb(0x100)
        .packets(&[tip(0x200), PGD])
        .gives("100 101 200 [off]");
}

#[test]
fn without_return_compression_an_outcome_at_a_return_is_a_gap() {
    let mut case = Case::default().code(0x100, &[&call(0x100, 0x200), SYSCALL]).code(0x200, &[RET]);
    case.setup.config = Some(Setup::NO_RETURN_COMPRESSION);
    let case = case.psb(0x100).packets(&[tip(0x105), PGD, pge(0x100), tnt("t")]);
    case.gives("100 200 105 [off] [on] 100 200 [Mismatch]");
}
