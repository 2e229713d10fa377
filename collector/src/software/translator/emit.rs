//! Writes the translation of one block.

use iced_x86::{Code, Encoder, Instruction, InstructionInfoFactory, OpKind, Register};

use super::asm::Reg::{self, Rax, Rcx};
use super::asm::{Asm, Forward};
use super::block::{Block, Class};
use super::layout::TARGET;
use super::runtime::Runtime;
use super::{Exit, ExitKind, Stage};
use crate::software::rseq::Sections;

/// What may stand in for RIP. None needs a REX prefix, which would rule out AH as an operand.
pub const BORROWABLE: [Reg; 6] = [Reg::Rsi, Reg::Rdi, Reg::Rbx, Reg::Rdx, Rcx, Rax];

/// A jump at an offset in the cache that should lead to the translation of an address.
pub type Link = (u32, u64);

/// Appends `block` to `asm` and its exits to `exits`. The links that it returns trap for now.
pub fn emit(
    block: &Block,
    sections: &Sections,
    asm: &mut Asm,
    exits: &mut Vec<Exit>,
    runtime: &Runtime,
) -> Vec<Link> {
    let info = InstructionInfoFactory::new();
    let (links, side_exits) = Default::default();
    let mut emitter =
        Emitter { block, asm, exits, runtime, sections, info, links, side_exits, passed: 0 };
    emitter.body();
    for (branches, exit) in std::mem::take(&mut emitter.side_exits) {
        branches.into_iter().for_each(|branch| emitter.asm.bind(branch));
        emitter.side_exit(exit);
    }
    emitter.links
}

/// Appends the code that takes an indirect branch to `address`, or else tries `otherwise`.
pub fn emit_entry(address: u64, otherwise: u32, asm: &mut Asm, runtime: &Runtime) -> Link {
    asm.mark(Stage::Logged, &[Rax, Rcx]);
    asm.load(Rcx, TARGET);
    asm.compare_rcx(address);
    asm.unless_rcx_is_zero(|asm| asm.jump(otherwise));
    asm.restore(&[Rax, Rcx]);
    (asm.link(runtime.trap), address)
}

pub(super) struct Emitter<'a, 'b> {
    pub block: &'a Block,
    pub asm: &'a mut Asm<'b>,
    exits: &'a mut Vec<Exit>,
    pub runtime: &'a Runtime,
    pub sections: &'a Sections,
    pub info: InstructionInfoFactory,
    links: Vec<Link>,
    /// Exits whose code goes after the body, with the branches that lead there.
    pub side_exits: Vec<(Vec<Forward>, u32)>,
    passed: u8,
}

impl Emitter<'_, '_> {
    fn body(&mut self) {
        let block = self.block;
        let mut checked = block.start;
        for (index, (instruction, class)) in block.instructions.iter().enumerate() {
            if block.mutable && instruction.ip() == checked {
                checked = self.check(index);
            }
            if !self.instruction(instruction, *class) {
                return;
            }
        }
        let end = block.addresses().end;
        let exit = self.exit(ExitKind::Jump, end, 0, end);
        self.asm.borrow(Stage::Leaving(exit), &[Rcx]);
        self.leave_directly(exit);
    }

    /// Returns whether control can go on to the next instruction.
    fn instruction(&mut self, instruction: &Instruction, class: Class) -> bool {
        let (pc, next) = (instruction.ip(), instruction.next_ip());
        let bytes = self.block.bytes_of(pc..next);
        let (before, target) = (self.before(pc), instruction.near_branch_target());
        let mut exit = |kind, to| self.exit(kind, pc, bytes.len() as u8, to);
        match class {
            Class::Plain | Class::Undefined => match self.sections.at(pc) {
                Some(section) if !self.info.info(instruction).used_memory().is_empty() => {
                    self.guard(instruction, section)
                }
                _ => _ = self.plain(instruction),
            },
            Class::Conditional => {
                let exit = exit(ExitKind::Taken, target);
                self.asm.mark(before, &[]);
                // iced numbers the conditions as the opcodes do, from one.
                let branch = self.asm.forward(&[0x0f, 0x7f + instruction.condition_code() as u8]);
                self.side_exits.push((vec![branch], exit));
                self.passed += 1;
            }
            Class::Counted => {
                let exit = exit(ExitKind::Taken, target);
                self.asm.mark(before, &[]);
                self.asm.raw(&bytes[..bytes.len() - 1]);
                self.asm.raw(&[2]);
                self.passed += 1;
                self.asm.mark(self.before(next), &[]);
                self.asm.raw(&[0xeb, 5]); // jmp over the next jump
                self.asm.mark(Stage::Leaving(exit), &[]);
                self.side_exits.push((vec![self.asm.forward_jump()], exit));
            }
            Class::Jump => {
                let exit = exit(ExitKind::Jump, target);
                self.asm.borrow(before, &[Rcx]);
                self.leave_directly(exit);
            }
            Class::Call => {
                // A call that only pushes its address is no call to the CPU's return stack.
                let exit =
                    exit(if target == next { ExitKind::Jump } else { ExitKind::Call }, target);
                self.asm.borrow(before, &[Rcx]);
                self.push(next);
                self.asm.mark(Stage::Leaving(exit), &[Rcx]);
                self.leave_directly(exit);
            }
            Class::IndirectJump | Class::IndirectCall => {
                let call = class == Class::IndirectCall;
                let exit =
                    exit(if call { ExitKind::IndirectCall } else { ExitKind::IndirectJump }, 0);
                self.asm.borrow(before, &[Rax, Rcx]);
                self.load_target(instruction);
                if call {
                    self.push(next);
                }
                self.leave_indirectly(exit);
            }
            Class::Return => {
                let arguments =
                    if instruction.op_count() == 0 { 0 } else { instruction.immediate16() };
                let exit = exit(ExitKind::Return(arguments), 0);
                self.asm.borrow(before, &[Rax, Rcx]);
                self.asm.raw(&[0x48, 0x8b, 0x04, 0x24]); // mov rax, [rsp]
                self.asm.store(TARGET, Rax);
                self.asm.raw(&[0x48, 0x8d, 0xa4, 0x24]); // lea rsp, [rsp + n]
                self.asm.raw(&(8 + u32::from(arguments)).to_le_bytes());
                self.leave_indirectly(exit);
            }
            Class::Syscall => {
                let exit = exit(ExitKind::Syscall, pc);
                self.asm.borrow(before, &[Rcx]);
                self.asm.set(Rcx as u8, next);
                self.asm.store(TARGET, Rcx);
                self.log(exit, &[Rcx]);
                self.asm.jump(self.runtime.syscall);
            }
            Class::Interrupt => {
                let exit = exit(ExitKind::Interrupt, next);
                self.asm.copy(pc, self.passed, bytes);
                // Its signal stops the thread here.
                self.asm.mark(Stage::Leaving(exit), &[]);
                self.asm.raw(&[0x0f, 0x0b]); // ud2
            }
        }
        matches!(class, Class::Plain | Class::Undefined | Class::Conditional | Class::Counted)
    }

    pub(super) fn before(&self, pc: u64) -> Stage {
        Stage::Before { pc, passed: self.passed }
    }

    pub(super) fn exit(&mut self, kind: ExitKind, from: u64, len: u8, to: u64) -> u32 {
        self.exits.push(Exit { block: self.block.start, from, to, len, passed: self.passed, kind });
        self.exits.len() as u32 - 1
    }

    fn side_exit(&mut self, exit: u32) {
        let Exit { kind, to, passed, .. } = self.exits[exit as usize];
        if kind == ExitKind::Stale {
            self.asm.mark(Stage::Before { pc: to, passed }, &[Rax, Rcx]);
            self.asm.restore(&[Rax]);
            self.log(exit, &[Rcx]);
            self.asm.jump(self.runtime.trap_with_rcx);
        } else {
            self.asm.borrow(Stage::Leaving(exit), &[Rcx]);
            self.leave_directly(exit);
        }
    }

    pub(super) fn log(&mut self, exit: u32, saved: &[Reg]) {
        self.asm.log(exit, false);
        self.asm.mark(Stage::Logged, saved);
    }

    /// Logs `exit`, and goes on with `then` unless that filled the log.
    fn log_and<T>(&mut self, exit: u32, saved: &[Reg], then: impl FnOnce(&mut Asm) -> T) -> T {
        self.log(exit, saved);
        let result = self.asm.unless_rcx_is_zero(|asm| then(asm));
        self.asm.jump(if saved == [Rcx] { self.runtime.trap_with_rcx } else { Runtime::MISS });
        result
    }

    fn leave_directly(&mut self, exit: u32) {
        let trap = self.runtime.trap;
        let site = self.log_and(exit, &[Rcx], |asm| {
            asm.restore(&[Rcx]);
            asm.link(trap)
        });
        self.links.push((site, self.exits[exit as usize].to));
    }

    fn leave_indirectly(&mut self, exit: u32) {
        self.asm.mark(Stage::Leaving(exit), &[Rax, Rcx]);
        self.log_and(exit, &[Rax, Rcx], |asm| asm.look_up());
    }

    /// The stack holds the program's own return addresses, so unwinders and collectors work.
    fn push(&mut self, address: u64) {
        self.asm.set(Rcx as u8, address);
        self.asm.raw(&[0x51]); // push rcx
    }

    /// Puts the operand of an indirect branch in the target slot.
    fn load_target(&mut self, branch: &Instruction) {
        let mut load = *branch;
        load.set_code(Code::Mov_r64_rm64);
        load.set_op1_kind(branch.op0_kind());
        load.set_op1_register(branch.op0_register());
        load.set_op0_kind(OpKind::Register);
        load.set_op0_register(Register::RAX);
        load.set_has_rep_prefix(false);
        load.set_has_repne_prefix(false);
        if branch.is_ip_rel_memory_operand() {
            self.address_through(Rax, &mut load);
        }
        self.encode(&load);
        self.asm.store(TARGET, Rax);
    }

    /// Writes an instruction that is no branch, and returns the offset at which it has run.
    pub(super) fn plain(&mut self, instruction: &Instruction) -> u32 {
        let (pc, next) = (instruction.ip(), instruction.next_ip());
        if !instruction.is_ip_rel_memory_operand() {
            self.asm.copy(pc, self.passed, self.block.bytes_of(pc..next));
            return self.asm.here();
        }
        // The cache is too far away for a RIP-relative operand, so a register stands in.
        let before = self.before(pc);
        if instruction.code() == Code::Lea_r64_m {
            self.asm.mark(before, &[]);
            let register = instruction.op0_register().number() as u8;
            self.asm.set(register, instruction.ip_rel_memory_address());
            return self.asm.here();
        }
        let used = self.info.info(instruction).used_registers();
        let free = BORROWABLE
            .into_iter()
            .find(|&reg| used.iter().all(|used| used.register().full_register() != register(reg)))
            .expect("no instruction uses six registers and memory");
        let mut moved = *instruction;
        self.asm.borrow(before, &[free]);
        self.address_through(free, &mut moved);
        self.encode(&moved);
        let end = self.asm.here();
        self.asm.mark(self.before(next), &[free]);
        self.asm.restore(&[free]);
        end
    }

    fn address_through(&mut self, reg: Reg, instruction: &mut Instruction) {
        self.asm.set(reg as u8, instruction.ip_rel_memory_address());
        instruction.set_memory_base(register(reg));
        instruction.set_memory_displacement64(0);
        instruction.set_memory_displ_size(0);
    }

    fn encode(&mut self, instruction: &Instruction) {
        let mut encoder = Encoder::new(64);
        encoder.set_buffer(std::mem::take(&mut self.asm.bytes));
        encoder.encode(instruction, 0).expect("it was decoded from a form that is no shorter");
        self.asm.bytes = encoder.take_buffer();
    }
}

fn register(reg: Reg) -> Register {
    Register::RAX + reg as u32
}
