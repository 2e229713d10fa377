//! The errata of Intel's CPUs, by their names.

use ptpipe_decoder::packet::{Ip, Packet};
use ptpipe_decoder::setup::Filter;

use crate::case::*;

const ABORT: Packet = Packet::ModeTsx { in_transaction: false, aborted: true };

fn case(cpu: &str) -> Case {
    Case::on(cpu).code(0x100, &[JZ_NEXT, NOP, JMP_RAX]).code(0x200, &[NOP, SYSCALL])
}

#[test]
fn bdm64_a_wrong_branch_before_an_abort() {
    let abort = |cpu| case(cpu).psb(0x100).packets(&[tnt("n"), ABORT, fup(0x201), tip(0x200), PGD]);
    abort("6/61").gives("100 [mode.tsx abrt at 201] [interrupt] 200 201 [off]");
    abort("6/85").gives("100 102 103 [Mismatch] [mode.tsx abrt at 201] [interrupt] 200 201 [off]");
}

#[test]
fn bdm70_a_fup_in_the_psb_before_tracing_resumes() {
    case("1/1").psb_off().psb(0x200).packets(&[pge(0x200), PGD]).gives("[on] 200 201 [off]");
}

#[test]
fn skd007_an_overflow_inside_a_cyc() {
    let cut = |cpu| {
        case(cpu).psb(0x100).bytes(&[0x0f, 0x02, 0xf3]).packets(&[fup(0x200), PGD]).bytes(&[0; 64])
    };
    cut("6/78").gives("[Overflow] 200 201 [off]");
    cut("6/85").gives("100 [Mismatch] [stopped]");
}

#[test]
fn skd010_no_fup_after_an_overflow() {
    case("6/78")
        .psb(0x100)
        .packets(&[Packet::Ovf, tnt("t"), tip(0x200), PGD])
        .gives("[Overflow] 200 201 [off]");
}

#[test]
fn skd022_a_fup_at_a_vm_entry_that_ends_tracing() {
    let vmresume = |cpu| {
        Case::on(cpu).code(0x100, &[NOP, b"\x0f\x01\xc3"]).psb(0x100).packets(&[fup(0x101), PGD])
    };
    vmresume("6/78").gives("100 101 [off]");
    vmresume("6/61").gives("100 [stopped]");
}

#[test]
fn skl014_no_ip_on_leaving_an_address_filter() {
    let mut case = case("6/78").code(0x400, &[NOP, &call(0x401, 0x200)]).psb(0x400).packets(&[PGD]);
    case.gives("400 401 200 201 [off]");
    case.setup.filters = vec![Filter { path: Vec::new(), range: 0x400..=0x4ff }];
    case.gives("400 401 [off]");
}

#[test]
fn skz84_a_corrupt_tma_with_a_byte_too_many() {
    let corrupt =
        |cpu| case(cpu).psb(0x200).bytes(b"\x02\x73\x11\x22\x33\x44\x55\xc9").packets(&[PGD]);
    corrupt("6/85").gives("200 201 [off]");
    corrupt("6/78").gives("[BadPacket]");
    let in_psb =
        [Packet::Psb, Packet::Tsc(1), Packet::CorruptTma, MODE_64, fup(0x201), Packet::PsbEnd, PGD];
    case("6/85").psb(0x200).packets(&in_psb).gives("200 201 [off]");
}

#[test]
fn apl11_a_tip_pgd_after_an_overflow() {
    let packets = [Packet::Ovf, Packet::TipPgd(Ip::absolute(0x100)), pge(0x200), PGD];
    case("6/92").psb(0x100).packets(&packets).gives("[Overflow] [on] 200 201 [off]");
}

#[test]
fn apl12_a_fup_after_an_overflow_while_tracing_is_off() {
    let overflow = || case("6/92").psb(0x100).packets(&[Packet::Ovf, fup(0x100)]);
    overflow().packets(&[pge(0x200), PGD]).gives("[Overflow] [on] 200 201 [off]");
    overflow().psb_off().packets(&[pge(0x200), PGD]).gives("[Overflow] [on] 200 201 [off]");
}
