//! What a packet's first byte tells, worked out by asking the grammar.

use std::sync::LazyLock;

use super::symbol::Token;
use crate::packet::{Packet, Parser};

/// Which of the common packets a caller wants to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wanted {
    /// TNT and IP packets.
    Flow,
    /// Also MTC and CYC.
    FlowAndTime,
}

/// How to get past a packet: a length in the low bits, and flags.
pub mod shape {
    pub const LEN: u8 = 0x07;
    /// The length only holds if the second byte is even.
    pub const EVEN_SECOND: u8 = 0x20;
    /// The caller does not want this packet.
    pub const SKIP: u8 = 0x80;
    /// Only the grammar can tell. The bits besides `SKIP` suit the vector code.
    pub const UNUSUAL: u8 = SKIP | 0x50;
}

/// How to make a common packet's token without a branch. IPs are shifted as in a token.
#[derive(Clone, Copy, Debug, Default)]
#[repr(align(32))]
pub struct Recipe {
    /// The bits of the last IP that the payload replaces.
    pub replace: u64,
    /// The bits of the last IP that go into the token.
    pub select: u64,
    /// The token's other bits.
    pub constant: u64,
}

pub struct Table {
    /// By `Wanted`, then by first byte.
    pub shapes: [[u8; 256]; 2],
    pub recipes: [Recipe; 256],
}

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let mut table = Table { shapes: [[shape::UNUSUAL; 256]; 2], recipes: [Recipe::default(); 256] };
    for header in 0..=u8::MAX {
        if let Some((shape, recipe)) = common(header) {
            let timing = if recipe.constant == Token::TIMING.0 { shape::SKIP } else { 0 };
            table.shapes[Wanted::Flow as usize][usize::from(header)] = shape | timing;
            table.shapes[Wanted::FlowAndTime as usize][usize::from(header)] = shape;
            table.recipes[usize::from(header)] = recipe;
        }
    }
    table
});

/// Parses `header` with zeros and with ones behind it, and sees what differs.
fn common(header: u8) -> Option<(u8, Recipe)> {
    let probe = |fill| {
        let mut bytes = [fill; shape::LEN as usize];
        bytes[0] = header;
        Parser::default().parse(&bytes).ok()
    };
    let (zeros, len) = probe(0)?;
    let ones = probe(0xff).filter(|&(_, other)| other == len).map(|(packet, _)| packet);
    let fixed = |token: Token| Recipe { constant: token.0, ..Recipe::default() };
    let len = len as u8;
    Some(match zeros {
        Packet::Pad => (len | shape::SKIP, Recipe::default()),
        Packet::Cyc(_) if ones.is_none() => (len | shape::EVEN_SECOND, fixed(Token::TIMING)),
        Packet::Cyc(_) | Packet::Mtc(_) => (len, fixed(Token::TIMING)),
        Packet::Tnt8(tnt) => (len, fixed(Token::of(super::Symbol::Tnt(tnt)))),
        _ => match ones?.ip()?.resolve(0) {
            None => (len, fixed(Token::of(super::ip_symbol(&zeros, None)))),
            Some(replaced) => {
                let constant = Token::of(super::ip_symbol(&zeros, Some(0))).0;
                (len, Recipe { replace: replaced << Token::KIND_BITS, select: !0, constant })
            }
        },
    })
}
