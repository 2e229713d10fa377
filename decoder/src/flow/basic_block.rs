//! Disassembly, as far as the flow needs it.

use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, Register,
};

use super::{ExecMode, Far, Span, Transfer};

/// Keeps a block's length within a span's 16 bits.
const MAX_INSTRUCTIONS: u16 = 1024;
/// The one branch of APX, which iced-x86 does not know. Its target comes in a TIP.
const JMPABS: &[u8] = b"\xd5\x00\xa1";
const JMPABS_LEN: u8 = 11;

/// Instructions up to one that the trace may have something to say about.
#[derive(Clone, Copy, Debug)]
pub struct BasicBlock {
    /// All the instructions, as if the last were no branch.
    pub span: Span,
    pub exit: Exit,
}

/// What a basic block's last instruction is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Next,
    Ptwrite,
    /// It can pause tracing when that is filtered by page table.
    MovCr3,
    Jump(u64),
    Call(u64),
    Conditional(u64),
    Return,
    /// Any other branch whose target comes in a TIP.
    Indirect(Transfer),
}

/// Why there is not even one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Truncated,
    Invalid,
}

impl BasicBlock {
    /// Decodes from the start of `bytes`, which are at `ip`, and appends the instructions' lengths.
    pub fn decode(
        bytes: &[u8],
        (ip, mode): (u64, ExecMode),
        region: u32,
        lengths: &mut Vec<u8>,
    ) -> Result<Self, Unreadable> {
        let mut decoder = Decoder::with_ip(mode as u32, bytes, ip, DecoderOptions::NONE);
        let mut span = Span { lengths: lengths.len() as u32, region, ..empty_span(ip, mode) };
        let mut instruction = Instruction::default();
        let mut exit = None;
        while exit.is_none() && span.instructions < MAX_INSTRUCTIONS {
            decoder.decode_out(&mut instruction);
            match decoder.last_error() {
                DecoderError::None => {}
                _ if span.instructions > 0 => break,
                _ if mode == ExecMode::Bits64 && bytes.starts_with(JMPABS) => {
                    lengths.push(JMPABS_LEN);
                    span = Span {
                        instructions: 1,
                        len: JMPABS_LEN.into(),
                        last_len: JMPABS_LEN,
                        ..span
                    };
                    exit = Some(Exit::Indirect(Transfer::IndirectJump));
                    break;
                }
                DecoderError::NoMoreBytes => return Err(Unreadable::Truncated),
                _ => return Err(Unreadable::Invalid),
            }
            lengths.push(instruction.len() as u8);
            span.instructions += 1;
            span.last_len = instruction.len() as u8;
            span.len += u16::from(span.last_len);
            exit = classify(&instruction);
        }
        Ok(Self {
            span: span.leaving(Transfer::Next, Some(span.end())),
            exit: exit.unwrap_or(Exit::Next),
        })
    }

    /// The instructions before the one at `ip`, if the block has one there.
    pub fn before(&self, ip: u64, lengths: &[u8]) -> Option<Span> {
        let len = ip.checked_sub(self.span.start).filter(|&len| len < self.span.len.into())?;
        let mut span = Span { instructions: 0, last_len: 0, len: 0, ..self.span };
        let mut lengths = lengths[span.lengths as usize..].iter();
        while u64::from(span.len) < len {
            span.instructions += 1;
            span.last_len = *lengths.next()?;
            span.len += u16::from(span.last_len);
        }
        (u64::from(span.len) == len).then(|| span.leaving(Transfer::Next, Some(ip)))
    }
}

pub fn empty_span(start: u64, mode: ExecMode) -> Span {
    Span {
        start,
        target: 0,
        lengths: 0,
        region: 0,
        instructions: 0,
        last_len: 0,
        len: 0,
        has_target: false,
        transfer: Transfer::Next,
        mode,
    }
}

fn classify(instruction: &Instruction) -> Option<Exit> {
    let far = |kind| Some(Exit::Indirect(Transfer::Far(kind)));
    let code = instruction.code();
    match instruction.flow_control() {
        FlowControl::Next => match code {
            Code::Ptwrite_rm32 | Code::Ptwrite_rm64 => Some(Exit::Ptwrite),
            Code::Mov_cr_r32 | Code::Mov_cr_r64 if instruction.op0_register() == Register::CR3 => {
                Some(Exit::MovCr3)
            }
            _ => None,
        },
        FlowControl::ConditionalBranch => Some(Exit::Conditional(instruction.near_branch_target())),
        _ if code.is_jmp_short_or_near() => Some(Exit::Jump(instruction.near_branch_target())),
        _ if code.is_call_near() => Some(Exit::Call(instruction.near_branch_target())),
        _ if code.is_call_near_indirect() => Some(Exit::Indirect(Transfer::IndirectCall)),
        _ if code.is_jmp_far() || code.is_jmp_far_indirect() => far(Far::Jump),
        FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => {
            Some(Exit::Indirect(Transfer::IndirectJump))
        }
        FlowControl::Call | FlowControl::IndirectCall => match instruction.mnemonic() {
            Mnemonic::Syscall | Mnemonic::Sysenter => far(Far::Syscall),
            Mnemonic::Vmlaunch | Mnemonic::Vmresume => far(Far::VmEntry),
            _ => far(Far::Call),
        },
        FlowControl::Return => match instruction.mnemonic() {
            Mnemonic::Ret => Some(Exit::Return),
            Mnemonic::Sysret | Mnemonic::Sysretq | Mnemonic::Sysexit | Mnemonic::Sysexitq => {
                far(Far::Sysret)
            }
            Mnemonic::Retf | Mnemonic::Rsm => far(Far::Return),
            _ => far(Far::Iret),
        },
        FlowControl::Interrupt if code != Code::Into => far(Far::Int),
        // If these transfer control at all, a FUP says so.
        FlowControl::Interrupt | FlowControl::XbeginXabortXend | FlowControl::Exception => None,
    }
}
