//! Threads that talk over a channel, and that panic.

use std::{panic, sync::mpsc, thread};

fn main() {
    panic::set_hook(Box::new(|_| {}));
    let (sender, receiver) = mpsc::channel();
    let spawn = |index: u64| {
        let sender = sender.clone();
        thread::spawn(move || {
            (0..1000).for_each(|n| sender.send(n * index).unwrap());
            assert!(index % 2 == 0);
        })
    };
    let threads: Vec<_> = (0..6).map(spawn).collect();
    let panicked = threads.into_iter().filter_map(|thread| thread.join().err()).count();
    println!("{panicked} {}", receiver.try_iter().sum::<u64>());
}
