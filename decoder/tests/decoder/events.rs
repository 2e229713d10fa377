//! Packets that report events, and where those stand in the flow.

use ptpipe_decoder::packet::{Packet, Word};

use crate::case::*;

const PTWRITE: &[u8] = b"\xf3\x0f\xae\xe0";

fn tsx(in_transaction: bool, aborted: bool) -> Packet {
    Packet::ModeTsx { in_transaction, aborted }
}

fn ptw(value: u32, fup: bool) -> Packet {
    Packet::Ptw { payload: Word::Narrow(value), fup }
}

#[test]
fn a_ptwrite_event_follows_its_instruction() {
    Case::default()
        .code(0x100, &[NOP, PTWRITE, PTWRITE, JMP_RAX, SYSCALL])
        .psb(0x100)
        .packets(&[ptw(1, false), ptw(2, true), fup(0x105), tip(0x10b), PGD])
        .gives("100 101 [ptw 0: 1] 105 [ptw 0: 2, ip at 105] 109 10b [off]");
}

#[test]
fn a_trace_without_branch_packets_still_has_its_events() {
    Case::default()
        .psb_off()
        .packets(&[ptw(1, true), fup(0x105), ptw(2, false)])
        .gives("[ptw 0: 1, ip at 105] [ptw 0: 2]");
}

#[test]
fn only_an_abort_makes_a_transactions_fup_asynchronous() {
    Case::default()
        .code(0x100, &[NOP, JMP_RAX, NOP, NOP])
        .code(0x200, &[SYSCALL])
        .psb(0x100)
        .packets(&[
            tsx(true, false),
            fup(0x101),
            tip(0x103),
            tsx(false, true),
            fup(0x104),
            tip(0x200),
            PGD,
        ])
        .gives("100 [mode.tsx intx at 101] 101 103 [mode.tsx abrt at 104] [interrupt] 200 [off]");
}

#[test]
fn power_events_do_not_disturb_the_flow() {
    let pwrx = Packet::Pwrx { last: 0, deepest: 5, reasons: 1 };
    Case::default()
        .code(0x100, &[NOP, JMP_RAX, SYSCALL])
        .psb(0x100)
        .packets(&[Packet::Exstop { fup: true }, fup(0x101), pwrx, tip(0x103), PGD])
        .packets(&[Packet::Exstop { fup: true }, fup(0x9000)])
        .gives("100 [exstop ip at 101] [pwrx int: c1, c6] 101 103 [off] [exstop ip at 9000]");
}

#[test]
fn event_trace_shares_the_fup_of_an_interrupt_and_has_its_own_for_a_return() {
    let cfe = |kind, vector, fup| Packet::Cfe { kind, vector, fup };
    Case::default()
        .code(0x100, &[NOP, SYSCALL])
        .code(0x900, &[NOP, b"\x48\xcf"])
        .psb(0x100)
        .packets(&[
            cfe(1, 14, false),
            fup(0x101),
            tip(0x900),
            cfe(2, 0, true),
            fup(0x901),
            tip(0x101),
            PGD,
        ])
        .gives(
            "100 [cfe 1: 14 type intr at 101] [interrupt] 900 901 [cfe 2, ip type iret at 901] 101 [off]",
        );
}

#[test]
fn the_items_of_a_pebs_block_are_not_taken_for_branches() {
    let item = Packet::Bip { id: 3, payload: Word::Narrow(0x0606_0606) };
    Case::default()
        .code(0x100, &[JZ_NEXT, SYSCALL])
        .psb(0x100)
        .packets(&[
            Packet::Bbp { kind: 1, narrow: true },
            item,
            Packet::Bep { fup: true },
            fup(0x100),
        ])
        .packets(&[tnt("n"), PGD])
        .bytes(&[0; 64])
        .gives("[bbp 1, 4 bytes] [bip 3: 6060606] [bep ip at 100] 100 102 [off]");
}

#[test]
fn a_trigger_stands_as_many_instructions_on_as_it_counts() {
    let trig = |count| Packet::Trig {
        triggers: 1,
        fup: false,
        multiple: false,
        instructions: Some(count),
    };
    Case::default()
        .code(0x100, &[PTWRITE, NOP, &call(0x105, 0x200)])
        .code(0x200, &[NOP, NOP, SYSCALL])
        .psb(0x100)
        .packets(&[ptw(7, false), trig(2), trig(2), trig(900), PGD])
        .gives("100 [ptw 0: 7] 104 [trig 01, icnt: 2] 105 200 [trig 01, icnt: 2] [trig 01, icnt: 900] 201 202 [off]");
}
