//! The program that the hardware tests trace. It obeys one order a line, and answers each with a
//! number. At the end of its input it exits with status 7.

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

std::arch::global_asm!(
    ".globl known_loop",
    ".type known_loop, @function",
    "known_loop:",
    "3: call 2f", // 5 bytes
    "dec edi",    // 2 bytes
    "jnz 3b",     // 2 bytes
    "ret",        // 1 byte
    "2: ret",
    ".size known_loop, 11",
);

unsafe extern "C" {
    fn known_loop(rounds: u32);
    fn gettid() -> c_int;
    fn getpgid(pid: c_int) -> c_int;
    fn sched_setaffinity(pid: c_int, size: usize, mask: *const u64) -> c_int;
    fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char)
    -> Option<unsafe extern "C" fn(f64) -> f64>;
}

/// Starts a thread that does `work`, and returns its id.
fn spawn(work: fn()) -> usize {
    let (sender, receiver) = std::sync::mpsc::channel();
    thread::spawn(move || {
        sender.send(unsafe { gettid() }).unwrap();
        work()
    });
    receiver.recv().unwrap() as usize
}

fn main() {
    if std::env::args().nth(1).is_some() {
        unsafe { getpgid(0) };
    }
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let (order, argument) = line.split_once(' ').unwrap_or((&line, ""));
        let answer = match order {
            "pid" => std::process::id() as usize,
            "address" => known_loop as unsafe extern "C" fn(u32) as usize,
            "thread" => spawn(|| {
                loop {
                    thread::park()
                }
            }),
            "brief" => thread::spawn(|| unsafe { gettid() }).join().unwrap() as usize,
            "spin" => spawn(|| {
                loop {
                    std::hint::spin_loop()
                }
            }),
            "hit" => spawn(|| unsafe { known_loop(1) }),
            "loop" => {
                let rounds = argument.parse().unwrap();
                let work = move || unsafe {
                    known_loop(rounds);
                    gettid()
                };
                thread::spawn(work).join().unwrap() as usize
            }
            "churn" => spawn(|| {
                loop {
                    thread::spawn(|| {}).join().unwrap()
                }
            }),
            "child" => {
                let mut child = Command::new("true").spawn().unwrap();
                child.wait().unwrap();
                child.id() as usize
            }
            "exec" => {
                let exec = || {
                    println!("{}", unsafe { gettid() });
                    Command::new("/proc/self/exe").exec()
                };
                panic!("{:?}", thread::spawn(exec).join())
            }
            "cpu" => {
                let (cpu, mut mask) = (argument.parse::<usize>().unwrap(), [0; 128]);
                mask[cpu / 64] = 1 << (cpu % 64);
                unsafe { sched_setaffinity(0, size_of_val(&mask), mask.as_ptr()) as usize }
            }
            "load" => unsafe {
                let library = dlopen(c"libm.so.6".as_ptr(), 2);
                let function = dlsym(library, CString::new(argument).unwrap().as_ptr()).unwrap();
                function(8.0);
                function as usize
            },
            _ => panic!("unknown order {order}"),
        };
        println!("{answer}");
    }
    std::process::exit(7);
}
