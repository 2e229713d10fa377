//! Any frame stream. The checksums are put right first, or hardly any change would get past them.

#![no_main]

use std::io::Cursor;

use ptpipe::{Hints, Recording};
use ptpipe_fuzz::pipeline::{choice, exercise};

fn seal(stream: &mut [u8]) -> Option<()> {
    let mut position = 12;
    loop {
        let (prefix, rest) = stream.get_mut(position..)?.split_first_chunk_mut::<16>()?;
        let number = |index: usize| u32::from_le_bytes(prefix.as_chunks().0[index]) as usize;
        let body = rest.get(..number(1) + number(2))?;
        let covered = [&(position as u64).to_le_bytes(), &prefix[..12], body].concat();
        prefix[12..].copy_from_slice(&crc32fast::hash(&covered).to_le_bytes());
        position += prefix.len() + body.len();
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut stream = input.to_vec();
    seal(&mut stream);
    let recording = Recording::read(Cursor::new(stream), &Hints::default());
    _ = recording.and_then(|recording| exercise(recording, choice(input)));
});
