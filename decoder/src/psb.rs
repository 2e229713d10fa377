//! Finding synchronisation points, and reading the status that follows them.

use std::sync::LazyLock;

use memchr::memmem::Finder;
use minicbor::{Decode, Encode};

use crate::cpu::Quirks;
use crate::packet::{PSB, Packet, PacketErrorKind, Parser, padding};

static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(&PSB));

/// The offset of the first PSB in `bytes`.
///
/// The packet before it can end in `02 82`, so in a longer run the PSB is the last 16 bytes. With
/// fewer than two bytes after it, more input may therefore move the answer.
pub fn find(bytes: &[u8]) -> Option<usize> {
    let first = FINDER.find(bytes)?;
    let extra = bytes[first + PSB.len()..].chunks(2).take_while(|pair| *pair == &PSB[..2]).count();
    Some(first + 2 * extra)
}

/// The PSB blocks of a whole trace, each with its offset. Bytes before the first PSB are skipped.
pub fn blocks(trace: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = find(trace);
    std::iter::from_fn(move || {
        let start = next?;
        let body = start + PSB.len();
        next = find(&trace[body..]).map(|found| body + found);
        Some((start, &trace[start..next.unwrap_or(trace.len())]))
    })
}

/// Where execution stands at the edge of a PSB block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub enum Position {
    /// The trace does not say: it ends here, or packets are missing.
    #[default]
    #[n(0)]
    Unknown,
    /// Tracing is off.
    #[n(1)]
    Off,
    /// This instruction is next.
    #[n(2)]
    At(#[n(0)] u64),
}

/// What the packets from a PSB to its PSBEND say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The payload of the TSC packet.
    pub tsc: Option<u64>,
    /// Where execution stands.
    pub position: Position,
    /// Whether the bytes ran out first, so that more of them could say more.
    pub cut_short: bool,
}

impl Status {
    /// Reads the status from `block`, which starts with a PSB.
    pub fn parse(block: &[u8]) -> Self {
        let mut status = Self::default();
        // On a CPU without this erratum, the decoder reports the bad packet.
        let mut parser = Parser::with(Quirks { skz84: true, ..Quirks::default() });
        let mut rest = block.get(PSB.len()..).unwrap_or_default();
        loop {
            rest = &rest[padding(rest)..];
            let (packet, len) = match parser.parse(rest) {
                Ok(parsed) => parsed,
                Err(error) => {
                    return Self { cut_short: error == PacketErrorKind::Truncated, ..status };
                }
            };
            match packet {
                Packet::Tsc(tsc) => status.tsc = Some(tsc),
                Packet::Fup(ip) => {
                    status.position = ip.resolve(0).map_or(Position::Unknown, Position::At)
                }
                Packet::PsbEnd if status.position == Position::Unknown => {
                    return Self { position: Position::Off, ..status };
                }
                _ if packet.is_status() => {}
                _ => return status,
            }
            rest = &rest[len..];
        }
    }
}
