//! The decoder's alphabet: control-flow packets with their IPs resolved.

use crate::packet::Tnt;

/// The width of the code being run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ExecMode {
    /// 16-bit code.
    Bits16 = 16,
    /// 32-bit code.
    Bits32 = 32,
    /// 64-bit code.
    #[default]
    Bits64 = 64,
}

/// One input of the step function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symbol {
    /// Up to six branch outcomes.
    Tnt(Tnt),
    /// Further outcomes from the same long TNT packet.
    MoreTnt(Tnt),
    Tip(Option<u64>),
    Enable(Option<u64>),
    Disable(Option<u64>),
    /// A FUP of its own: something asynchronous happened before this instruction.
    Fup(u64),
    /// The FUP of a transaction's abort.
    Abort(u64),
    /// The FUP of a PSB+.
    Start(u64),
    /// Execution has come to this instruction: says another packet's FUP, or the next PSB+.
    Reach(u64),
    /// The next PSB+ says that tracing is off.
    ReachOff,
    /// A PTWRITE has run.
    Ptwrite,
    /// This many instructions have run since the last IP, outcome or count: says a TRIG.
    Count(u16),
    Mode(ExecMode),
    Overflow,
    /// Bytes that are no packet.
    Garbage,
    /// The address that a compressed return popped. It never comes from the lexer.
    Return(Option<u64>),
}

/// A symbol in one word: a packed payload and a four-bit kind, scrambled so that the low half is a
/// hash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Token(pub u64);

/// Its low four bits are 0001, so that multiplying keeps the kind.
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c11;
const UNSCRAMBLE: u64 = 0x82de_af30_7791_f4f1;
const _: () = assert!(SCRAMBLE.wrapping_mul(UNSCRAMBLE) == 1);

impl Token {
    /// Stands after the last token.
    pub const END: Self = Self::scrambled(15);
    /// Equals no token of any trace.
    pub const NEVER: Self = Self::scrambled(13);
    /// A timing packet, which the lexer takes out again.
    pub const TIMING: Self = Self::scrambled(14);

    /// The token of a packed payload with a kind in its low bits.
    #[inline(always)]
    pub const fn scrambled(plain: u64) -> Self {
        Self(plain.wrapping_mul(SCRAMBLE).rotate_left(32))
    }

    /// The packed payload and the kind.
    pub fn plain(self) -> u64 {
        self.0.rotate_right(32).wrapping_mul(UNSCRAMBLE)
    }

    /// Puts the low 48 bits of `payload` where they are in an IP packet, after the header. The bits
    /// around them say how the next twelve differ from a sign extension, so they are mostly zero.
    pub fn pack(payload: u64) -> u64 {
        let high = (payload ^ sign_extend(payload, 48)) >> 48;
        (payload << 16 >> 8) | high << 56 | high >> 4 & 0xf0
    }

    pub fn unpack(packed: u64) -> u64 {
        let high = packed >> 56 | (packed & 0xf0) << 4;
        sign_extend(sign_extend(packed >> 8, 48) ^ high << 48, 60)
    }

    /// Whether a token can hold `ip`. It can hold any address that a CPU can run.
    pub fn holds(ip: u64) -> bool {
        sign_extend(ip, 60) == ip
    }

    fn kind(self) -> u64 {
        self.0 >> 32 & 0xf
    }

    pub fn of(symbol: Symbol) -> Self {
        let (kind, payload) = match symbol {
            Symbol::Return(address) => (0, address.unwrap_or(0)),
            Symbol::Tnt(tnt) => (1, tnt.bits()),
            Symbol::MoreTnt(tnt) => (2, tnt.bits()),
            Symbol::Tip(Some(ip)) => (3, ip),
            Symbol::Enable(Some(ip)) => (4, ip),
            Symbol::Disable(Some(ip)) => (5, ip),
            Symbol::Fup(ip) => (6, ip),
            Symbol::Abort(ip) => (7, ip),
            Symbol::Start(ip) => (8, ip),
            Symbol::Reach(ip) => (9, ip),
            Symbol::Tip(None) => (10, 0),
            Symbol::Enable(None) => (10, 1),
            Symbol::Disable(None) => (10, 2),
            Symbol::ReachOff => (10, 3),
            Symbol::Ptwrite => (10, 4),
            Symbol::Overflow => (10, 5),
            Symbol::Garbage => (10, 6),
            Symbol::Count(count) => (11, count.into()),
            Symbol::Mode(mode) => (10, mode as u64),
        };
        Self::scrambled(Self::pack(payload) | kind)
    }

    /// Whether this is a TNT or a TIP with an address: the bulk of any trace.
    pub fn is_branch(self) -> bool {
        self.kind() <= 3
    }

    pub fn symbol(self) -> Symbol {
        let tnt = |bits| Tnt::from_bits(bits).unwrap_or(Tnt::EMPTY);
        match (self.kind(), Self::unpack(self.plain())) {
            (1, bits) => Symbol::Tnt(tnt(bits)),
            (2, bits) => Symbol::MoreTnt(tnt(bits)),
            (3, ip) => Symbol::Tip(Some(ip)),
            (4, ip) => Symbol::Enable(Some(ip)),
            (5, ip) => Symbol::Disable(Some(ip)),
            (6, ip) => Symbol::Fup(ip),
            (7, ip) => Symbol::Abort(ip),
            (8, ip) => Symbol::Start(ip),
            (9, ip) => Symbol::Reach(ip),
            (10, 0) => Symbol::Tip(None),
            (10, 1) => Symbol::Enable(None),
            (10, 2) => Symbol::Disable(None),
            (10, 3) => Symbol::ReachOff,
            (10, 4) => Symbol::Ptwrite,
            (10, 5) => Symbol::Overflow,
            (10, 16) => Symbol::Mode(ExecMode::Bits16),
            (10, 32) => Symbol::Mode(ExecMode::Bits32),
            (10, 64) => Symbol::Mode(ExecMode::Bits64),
            (11, count) => Symbol::Count(count as u16),
            _ => Symbol::Garbage,
        }
    }
}

fn sign_extend(value: u64, bits: u32) -> u64 {
    ((value << (64 - bits)) as i64 >> (64 - bits)) as u64
}
