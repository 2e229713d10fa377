//! Packets as text, in the layout of libipt's ptdump.

use std::fmt::{self, Display, Formatter};

use super::{Ip, Packet, Tnt, Word};

impl Display for Packet {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut line = Line { f, fields: 0 };
        match *self {
            Self::Pad => line.name("pad"),
            Self::Psb => line.name("psb"),
            Self::PsbEnd => line.name("psbend"),
            Self::Ovf => line.name("ovf"),
            Self::TraceStop => line.name("stop"),
            Self::Tnt8(tnt) => line.packet("tnt.8", tnt),
            Self::Tnt64(tnt) => line.packet("tnt.64", tnt),
            Self::Tip(ip) => line.packet("tip", ip),
            Self::TipPge(ip) => line.packet("tip.pge", ip),
            Self::TipPgd(ip) => line.packet("tip.pgd", ip),
            Self::Fup(ip) => line.packet("fup", ip),
            Self::ModeExec { cs_l, cs_d, interrupts } => {
                line.flagged("mode.exec", &[(cs_d, "cs.d"), (cs_l, "cs.l"), (interrupts, "if")])
            }
            Self::ModeTsx { in_transaction, aborted } => {
                line.flagged("mode.tsx", &[(in_transaction, "intx"), (aborted, "abrt")])
            }
            Self::Pip { cr3, non_root } => {
                let payload = format!("{cr3:x}{}", if non_root { ", nr" } else { "" });
                line.packet("pip", format_args!("{payload:<20} cr3  {cr3:016x}"))
            }
            Self::Vmcs(base) => line.packet("vmcs", format_args!("{base:<20x} vmcs {base:016x}")),
            Self::Tsc(tsc) => line.packet("tsc", format_args!("{tsc:x}")),
            Self::Tma { ctc, fast_counter } => {
                line.packet("tma", format_args!("{ctc:x}, {fast_counter:x}"))
            }
            Self::CorruptTma => line.name("<invalid>"),
            Self::Mtc(ctc) => line.packet("mtc", format_args!("{ctc:x}")),
            Self::Cyc(cycles) => line.packet("cyc", format_args!("{cycles:x}")),
            Self::Cbr(ratio) => line.packet("cbr", format_args!("{ratio:x}")),
            Self::Mnt(payload) => line.packet("mnt", format_args!("{payload:x}")),
            Self::Ptw { payload, fup } => {
                let size = u8::from(matches!(payload, Word::Wide(_)));
                line.packet("ptw", format_args!("{size}: {:x}", payload.value()))?;
                line.flags(&[(fup, "ip")])
            }
            Self::Exstop { fup } => line.flagged("exstop", &[(fup, "ip")]),
            Self::Mwait { hints, extensions } => {
                line.packet("mwait", format_args!("{hints:08x}, {extensions:08x}"))
            }
            Self::Pwre { state, sub_state, by_hardware } => {
                line.packet("pwre", format_args!("c{}.{}", c_state(state), c_state(sub_state)))?;
                line.flags(&[(by_hardware, "hw")])
            }
            Self::Pwrx { last, deepest, reasons } => {
                let names = [(1, "int"), (4, "st"), (8, "hw")];
                let named =
                    names.iter().filter(|(bit, _)| reasons & bit != 0).map(|(_, name)| *name);
                let reasons = named.collect::<Vec<_>>().join(", ");
                let (last, deepest) = (c_state(last), c_state(deepest));
                line.packet("pwrx", format_args!("{reasons}: c{last}, c{deepest}"))
            }
            Self::Bbp { kind, narrow } => {
                line.packet("bbp", format_args!("{kind:x}, {} bytes", if narrow { 4 } else { 8 }))
            }
            Self::Bip { id, payload } => {
                line.packet("bip", format_args!("{id:x}: {:x}", payload.value()))
            }
            Self::Bep { fup } => line.flagged("bep", &[(fup, "ip")]),
            Self::Cfe { kind, vector, fup } => {
                let (name, has_vector) = cfe_kind(kind);
                let vector = match (name, has_vector) {
                    (_, false) => String::new(),
                    ("sipi", _) => format!(": {vector:x}"),
                    _ => format!(": {vector}"),
                };
                let payload = format!("{kind}{vector}{}", if fup { ", ip" } else { "" });
                line.packet("cfe", format_args!("{payload:<20} type {name}"))
            }
            Self::Evd { kind, payload } => {
                let name = ["cr2", "vmxq", "vmxr"].get(usize::from(kind)).unwrap_or(&"unknown");
                let payload = format!("{kind}: {payload:x}");
                line.packet("evd", format_args!("{payload:<20} type {name}"))
            }
            Self::Trig { triggers, fup, multiple, instructions } => {
                line.packet("trig", format_args!("{triggers:02x}"))?;
                line.flags(&[(fup, "ip"), (multiple, "mult")])?;
                instructions.map_or(Ok(()), |count| line.field(format_args!("icnt: {count}")))
            }
        }
    }
}

/// A packet's name in a column of its own, then its fields with commas between.
struct Line<'a, 'f> {
    f: &'a mut Formatter<'f>,
    fields: usize,
}

impl Line<'_, '_> {
    fn name(&mut self, name: &str) -> fmt::Result {
        self.f.write_str(name)
    }

    fn packet(&mut self, name: &str, field: impl Display) -> fmt::Result {
        write!(self.f, "{name:<11}")?;
        self.field(field)
    }

    fn flagged(&mut self, name: &str, flags: &[(bool, &str)]) -> fmt::Result {
        let width = if flags.iter().any(|(set, _)| *set) { 11 } else { 0 };
        write!(self.f, "{name:<width$}")?;
        self.flags(flags)
    }

    fn flags(&mut self, flags: &[(bool, &str)]) -> fmt::Result {
        flags.iter().filter(|(set, _)| *set).try_for_each(|(_, name)| self.field(name))
    }

    fn field(&mut self, field: impl Display) -> fmt::Result {
        self.fields += 1;
        write!(self.f, "{}{field}", if self.fields > 1 { ", " } else { "" })
    }
}

/// C-states are encoded as for MWAIT: one less than their number.
fn c_state(encoded: u8) -> u8 {
    encoded.wrapping_add(1) & 0xf
}

/// The name of a CFE type, and whether its vector field is valid.
fn cfe_kind(kind: u8) -> (&'static str, bool) {
    match kind {
        0x01 => ("intr", true),
        0x02 => ("iret", false),
        0x03 => ("smi", false),
        0x04 => ("rsm", false),
        0x05 => ("sipi", true),
        0x06 => ("init", false),
        0x07 => ("vmentry", false),
        0x08 => ("vmexit", false),
        0x09 => ("vmexit_intr", true),
        0x0a => ("shutdown", false),
        0x0c => ("uintr", true),
        0x0d => ("uiret", false),
        0x0e => ("swintr", true),
        0x0f => ("syscall", false),
        _ => ("unknown", false),
    }
}

impl Display for Tnt {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.into_iter().try_for_each(|taken| f.write_str(if taken { "!" } else { "." }))
    }
}

impl Display for Ip {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let (form, _, len) = self.wire();
        let digits = if let Self::Sext48(_) = self { 16 } else { 2 * len };
        write!(f, "{form}: {}", &"????????????????"[digits..])?;
        self.resolve(0).map_or(Ok(()), |known| write!(f, "{known:0digits$x}"))
    }
}
