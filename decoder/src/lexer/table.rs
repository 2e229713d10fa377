//! What a packet's first byte tells, worked out by asking the grammar.

use std::sync::LazyLock;

use super::symbol::Token;
use crate::packet::{Ip, Packet, Parser};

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

/// How to make a common packet's token without a branch. IPs are packed as in a token.
#[derive(Clone, Copy, Debug)]
pub struct Recipe<T> {
    /// The bits of the last IP that stay.
    pub keep: T,
    /// The bits of the packet that go into the last IP.
    pub take: T,
    /// The bits of the last IP that go into the token.
    pub select: T,
    /// The token's other bits.
    pub constant: T,
}

pub struct Table {
    /// By `Wanted`, then by first byte.
    pub shapes: [[u8; 256]; 2],
    /// By first byte.
    pub recipes: Recipe<[u64; 256]>,
}

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let all: [_; 256] = std::array::from_fn(|header| {
        common(header as u8).unwrap_or((shape::UNUSUAL, fixed(Token::END)))
    });
    let without_time = |(shape, recipe): (u8, Recipe<u64>)| {
        shape | if recipe.constant == Token::TIMING.plain() { shape::SKIP } else { 0 }
    };
    let column = |field: fn(Recipe<u64>) -> u64| all.map(|(_, recipe)| field(recipe));
    Table {
        shapes: [all.map(without_time), all.map(|(shape, _)| shape)],
        recipes: Recipe {
            keep: column(|r| r.keep),
            take: column(|r| r.take),
            select: column(|r| r.select),
            constant: column(|r| r.constant),
        },
    }
});

fn fixed(token: Token) -> Recipe<u64> {
    Recipe { keep: !0, take: 0, select: 0, constant: token.plain() }
}

/// Parses `header` with zeros and with ones behind it, and sees what differs.
fn common(header: u8) -> Option<(u8, Recipe<u64>)> {
    let probe = |fill| {
        let mut bytes = [fill; shape::LEN as usize];
        bytes[0] = header;
        Parser::default().parse(&bytes).ok()
    };
    let (zeros, len) = probe(0)?;
    let ones = probe(0xff).filter(|&(_, other)| other == len).map(|(packet, _)| packet);
    let len = len as u8;
    Some(match zeros {
        Packet::Pad => (len | shape::SKIP, fixed(Token::END)),
        Packet::Cyc(_) if ones.is_none() => (len | shape::EVEN_SECOND, fixed(Token::TIMING)),
        Packet::Cyc(_) | Packet::Mtc(_) => (len, fixed(Token::TIMING)),
        Packet::Tnt8(tnt) => (len, fixed(Token::of(super::Symbol::Tnt(tnt)))),
        _ => match ones?.ip()? {
            Ip::Suppressed => (len, fixed(Token::of(super::ip_symbol(&zeros, None)))),
            // It can change the sign bit but not those above, which packing ties together.
            Ip::Update48(_) => return None,
            ip => {
                let take = Token::pack(ip.resolve(0)?);
                let keep = if let Ip::Sext48(_) = ip { 0 } else { !take };
                (
                    len,
                    Recipe {
                        keep,
                        take,
                        select: !0,
                        constant: Token::of(super::ip_symbol(&zeros, Some(0))).plain(),
                    },
                )
            }
        },
    })
}
