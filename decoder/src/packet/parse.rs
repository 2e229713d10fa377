//! The grammar: the only definition of how bytes make packets.

use nom::Parser as _;
use nom::bytes::streaming::take;
use nom::number::streaming::{le_u8, le_u16, le_u32, le_u64};

use super::{Ip, PSB, Packet, Tnt, Word};
use crate::cpu::Quirks;
use crate::setup::Setup;

/// Why bytes are no packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PacketErrorKind {
    /// The bytes end inside a packet.
    #[error("truncated packet")]
    Truncated,
    /// No packet starts with these bytes, given as one big-endian number.
    #[error("unknown opcode {0:#04x}")]
    UnknownOpcode(u32),
    /// The named packet has a reserved value in a field.
    #[error("malformed {0} packet")]
    Malformed(&'static str),
}

/// Bytes that are no packet, and where they are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{kind} at trace offset {offset:#x}")]
pub struct PacketError {
    /// The trace offset of the first byte.
    pub offset: u64,
    /// What is wrong.
    pub kind: PacketErrorKind,
}

impl nom::error::ParseError<&[u8]> for PacketErrorKind {
    // The combinators used here fail only for lack of bytes.
    fn from_error_kind(_: &[u8], _: nom::error::ErrorKind) -> Self {
        Self::Truncated
    }

    fn append(_: &[u8], _: nom::error::ErrorKind, other: Self) -> Self {
        other
    }
}

type Parsed<'a, T> = nom::IResult<&'a [u8], T, PacketErrorKind>;

/// Parses packets one after another.
///
/// It has state because a BIP's header is also a TNT's: only a preceding BBP tells them apart.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parser {
    /// Inside a block, whether its items are narrow.
    block: Option<bool>,
    pub(crate) quirks: Quirks,
}

const MTC: u8 = 0x59;
/// The bytes of an OVF packet.
pub(crate) const OVF: [u8; 2] = [0x02, 0xf3];

impl Parser {
    /// A parser that allows for the errata of the CPU in `setup`. The default allows for none.
    pub fn new(setup: &Setup) -> Self {
        Self::with(Quirks::of(setup))
    }

    pub(crate) fn with(quirks: Quirks) -> Self {
        Self { block: None, quirks }
    }

    /// The packets of `bytes`, which start with one at the trace offset `offset`.
    pub fn packets(self, bytes: &[u8], offset: u64) -> Packets<'_> {
        Packets { bytes, offset, parser: self }
    }

    /// Parses the packet at the start of `bytes`, and returns it with its length.
    #[inline]
    pub fn parse(&mut self, bytes: &[u8]) -> Result<(Packet, usize), PacketErrorKind> {
        let (rest, packet) = match packet(bytes, self.block) {
            Ok((_, Packet::Cyc(_)))
                if self.quirks.skd007 && bytes[0] & 0b100 != 0 && bytes[1..].starts_with(&OVF) =>
            {
                (&bytes[1 + OVF.len()..], Packet::Ovf)
            }
            Ok(parsed) => parsed,
            Err(nom::Err::Error(PacketErrorKind::Malformed("TMA"))) if self.quirks.skz84 => {
                (bytes.get(8..).ok_or(PacketErrorKind::Truncated)?, Packet::CorruptTma)
            }
            Err(nom::Err::Incomplete(_)) => return Err(PacketErrorKind::Truncated),
            Err(nom::Err::Error(kind) | nom::Err::Failure(kind)) => return Err(kind),
        };
        if let Packet::Bbp { narrow, .. } = packet {
            self.block = Some(narrow);
        } else if self.block.is_some() && !may_occur_in_block(&packet) {
            self.block = None;
        }
        Ok((packet, bytes.len() - rest.len()))
    }

    /// Whether a BBP has opened a block that has not ended.
    pub fn in_block(&self) -> bool {
        self.block.is_some()
    }
}

fn may_occur_in_block(packet: &Packet) -> bool {
    use Packet::*;
    packet.is_timing()
        || matches!(packet, Pad | Bip { .. } | Fup(_) | Mnt(_))
        || matches!(packet, Exstop { .. } | Pwre { .. } | Pwrx { .. })
}

/// The packets of a slice, each with its trace offset. It ends after the first error.
#[derive(Clone, Debug)]
pub struct Packets<'a> {
    bytes: &'a [u8],
    offset: u64,
    parser: Parser,
}

impl<'a> Packets<'a> {
    /// Parses `bytes`, which start with a packet at the trace offset `offset`.
    pub fn new(bytes: &'a [u8], offset: u64) -> Self {
        Parser::default().packets(bytes, offset)
    }

    /// The trace offset of the next packet.
    pub fn offset(&self) -> u64 {
        self.offset
    }
}

impl Iterator for Packets<'_> {
    type Item = Result<(u64, Packet), PacketError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.bytes.is_empty() {
            return None;
        }
        let offset = self.offset;
        Some(match self.parser.parse(self.bytes) {
            Ok((packet, len)) => {
                self.bytes = &self.bytes[len..];
                self.offset = offset.wrapping_add(len as u64);
                Ok((offset, packet))
            }
            Err(kind) => {
                self.bytes = &[];
                Err(PacketError { offset, kind })
            }
        })
    }
}

#[inline]
fn packet(input: &[u8], block: Option<bool>) -> Parsed<'_, Packet> {
    let (input, header) = le_u8(input)?;
    if let (Some(narrow), 0b100) = (block, header & 0b111) {
        return word(narrow).map(|payload| Packet::Bip { id: header >> 3, payload }).parse(input);
    }
    match header {
        0x00 => Ok((input, Packet::Pad)),
        0x02 => extended(input),
        0x19 => uint(7).map(Packet::Tsc).parse(input),
        0x99 => mode(input),
        0xd9 => trig(input),
        _ if header & 0b01 == 0 => Ok((input, Packet::Tnt8(tnt((header >> 1).into())?))),
        _ if header == MTC || header & 0b11 == 0b11 => timing(header, input),
        _ => {
            let packet = match header & 0x1f {
                0x0d => Packet::Tip,
                0x11 => Packet::TipPge,
                0x01 => Packet::TipPgd,
                0x1d => Packet::Fup,
                _ => return unknown(header.into()),
            };
            ip(header >> 5, input).map(|(rest, ip)| (rest, packet(ip)))
        }
    }
}

/// The MTC or CYC at the start of `bytes`. Inlined on its own, it is several times as fast as
/// [`Parser::parse`].
#[inline(always)]
pub(crate) fn mtc_or_cyc(bytes: &[u8]) -> Option<Packet> {
    let (&header, input) = bytes.split_first()?;
    timing(header, input).ok().map(|(_, packet)| packet)
}

#[inline(always)]
fn timing(header: u8, input: &[u8]) -> Parsed<'_, Packet> {
    if header == MTC { le_u8.map(Packet::Mtc).parse(input) } else { cyc(header, input) }
}

fn extended(input: &[u8]) -> Parsed<'_, Packet> {
    let (input, opcode) = le_u8(input)?;
    let fup = bit(opcode, 7);
    match opcode {
        0x82 => psb(input),
        0x23 => Ok((input, Packet::PsbEnd)),
        0xf3 => Ok((input, Packet::Ovf)),
        0x83 => Ok((input, Packet::TraceStop)),
        0xa3 => {
            let (input, bits) = uint(6)(input)?;
            Ok((input, Packet::Tnt64(tnt(bits)?)))
        }
        0x43 => uint(6)
            .map(|raw| Packet::Pip { cr3: raw >> 1 << 5, non_root: raw & 1 != 0 })
            .parse(input),
        0xc8 => uint(5).map(|page| Packet::Vmcs(page << 12)).parse(input),
        0x03 => (le_u8, le_u8).map(|(ratio, _)| Packet::Cbr(ratio)).parse(input),
        0x73 => match (le_u16, le_u8, le_u16).parse(input)? {
            (input, (ctc, 0, fast_counter @ ..0x200)) => {
                Ok((input, Packet::Tma { ctc, fast_counter }))
            }
            _ => malformed("TMA"),
        },
        0xc3 => match le_u8(input)? {
            (input, 0x88) => le_u64.map(Packet::Mnt).parse(input),
            (_, other) => unknown(0x02_c300 | u32::from(other)),
        },
        0x12 | 0x92 | 0x32 | 0xb2 => {
            word(!bit(opcode, 5)).map(|payload| Packet::Ptw { payload, fup }).parse(input)
        }
        0x62 | 0xe2 => Ok((input, Packet::Exstop { fup })),
        0xc2 => (le_u32, le_u32)
            .map(|(hints, extensions)| Packet::Mwait { hints, extensions })
            .parse(input),
        // The SDM has the HW flag in bit 7. libipt's encoder writes it to the reserved bit 3.
        0x22 => (le_u8, le_u8)
            .map(|(flags, states)| Packet::Pwre {
                state: states >> 4,
                sub_state: states & 0xf,
                by_hardware: flags & 0x88 != 0,
            })
            .parse(input),
        0xa2 => (le_u8, le_u32)
            .map(|(states, wake)| Packet::Pwrx {
                last: states >> 4,
                deepest: states & 0xf,
                reasons: wake as u8 & 0xf,
            })
            .parse(input),
        0x63 => le_u8.map(|raw| Packet::Bbp { kind: raw & 0x1f, narrow: bit(raw, 7) }).parse(input),
        0x33 | 0xb3 => Ok((input, Packet::Bep { fup })),
        0x13 => (le_u8, le_u8)
            .map(|(raw, vector)| Packet::Cfe { kind: raw & 0x1f, vector, fup: bit(raw, 7) })
            .parse(input),
        0x53 => (le_u8, le_u64)
            .map(|(raw, payload)| Packet::Evd { kind: raw & 0x3f, payload })
            .parse(input),
        _ => unknown(0x0200 | u32::from(opcode)),
    }
}

fn psb(input: &[u8]) -> Parsed<'_, Packet> {
    match take(PSB.len() - 2)(input)? {
        (input, rest) if rest == &PSB[2..] => Ok((input, Packet::Psb)),
        _ => malformed("PSB"),
    }
}

#[inline]
fn ip(form: u8, input: &[u8]) -> Parsed<'_, Ip> {
    match form {
        0 => Ok((input, Ip::Suppressed)),
        1 => le_u16.map(Ip::Update16).parse(input),
        2 => le_u32.map(Ip::Update32).parse(input),
        3 => uint(6).map(Ip::Sext48).parse(input),
        4 => uint(6).map(Ip::Update48).parse(input),
        6 => le_u64.map(Ip::Full).parse(input),
        _ => malformed("IP"),
    }
}

fn mode(input: &[u8]) -> Parsed<'_, Packet> {
    let (input, raw) = le_u8(input)?;
    let packet = match raw >> 5 {
        0 => Packet::ModeExec { cs_l: bit(raw, 0), cs_d: bit(raw, 1), interrupts: bit(raw, 2) },
        1 => Packet::ModeTsx { in_transaction: bit(raw, 0), aborted: bit(raw, 1) },
        _ => return malformed("MODE"),
    };
    Ok((input, packet))
}

#[inline(always)]
fn cyc(header: u8, mut input: &[u8]) -> Parsed<'_, Packet> {
    let (mut cycles, mut shift, mut more) = (u64::from(header >> 3), 5, bit(header, 2));
    while more {
        let byte;
        (input, byte) = le_u8(input)?;
        let part = u64::from(byte >> 1);
        if shift >= u64::BITS || part.leading_zeros() < shift {
            return malformed("CYC");
        }
        cycles |= part << shift;
        shift += 7;
        more = bit(byte, 0);
    }
    Ok((input, Packet::Cyc(cycles)))
}

fn trig(input: &[u8]) -> Parsed<'_, Packet> {
    let (input, (flags, triggers)) = (le_u8, le_u8).parse(input)?;
    let (input, instructions) = nom::combinator::cond(bit(flags, 6), le_u16).parse(input)?;
    Ok((
        input,
        Packet::Trig { triggers, fup: bit(flags, 7), multiple: bit(flags, 5), instructions },
    ))
}

fn tnt(bits: u64) -> Result<Tnt, nom::Err<PacketErrorKind>> {
    Tnt::from_bits(bits)
        .filter(|tnt| !tnt.is_empty())
        .ok_or(nom::Err::Error(PacketErrorKind::Malformed("TNT")))
}

/// A little-endian integer of `len` bytes.
fn uint(len: usize) -> impl Fn(&[u8]) -> Parsed<'_, u64> {
    move |input| {
        let (input, bytes) = take(len)(input)?;
        Ok((input, bytes.iter().rfold(0, |value, &byte| value << 8 | u64::from(byte))))
    }
}

fn word(narrow: bool) -> impl Fn(&[u8]) -> Parsed<'_, Word> {
    move |input| match narrow {
        true => le_u32.map(Word::Narrow).parse(input),
        false => le_u64.map(Word::Wide).parse(input),
    }
}

fn bit(byte: u8, position: u8) -> bool {
    byte >> position & 1 != 0
}

fn unknown<'a, T>(opcode: u32) -> Parsed<'a, T> {
    Err(nom::Err::Error(PacketErrorKind::UnknownOpcode(opcode)))
}

fn malformed<'a, T>(packet: &'static str) -> Parsed<'a, T> {
    Err(nom::Err::Error(PacketErrorKind::Malformed(packet)))
}
