//! The ground truth: what a program runs when ptrace single-steps it.
#![expect(unsafe_code, reason = "PTRACE_TRACEME, and signals that nix has no name for")]

use std::collections::BTreeMap;
use std::io::{Read, Seek};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};

use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

pub struct Stepped {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    /// Each thread's instructions. As in PT, a REP counts once and a fault not at all.
    pub flows: Vec<Vec<u64>>,
}

pub fn step(mut command: Command) -> Stepped {
    let mut file = tempfile::tempfile().unwrap();
    command.stdin(Stdio::null()).stdout(file.try_clone().unwrap());
    // SAFETY: it is one system call.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
    let root = command.spawn().unwrap().id() as i32;
    // For each thread, where it is and what it has run. A return can lead to itself, so RSP counts.
    let mut threads = BTreeMap::<i32, ((u64, u64), Vec<u64>)>::new();
    loop {
        let mut status = 0;
        // SAFETY: `status` is a valid place.
        let tid = unsafe { libc::waitpid(-1, &mut status, libc::__WALL | libc::__WNOTHREAD) };
        assert!(tid > 0);
        if !libc::WIFSTOPPED(status) {
            if tid != root {
                continue;
            }
            let mut stdout = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut stdout)).unwrap();
            let flows = threads.into_values().map(|(_, flow)| flow).collect();
            return Stepped { status: ExitStatus::from_raw(status), stdout, flows };
        }
        let pid = Pid::from_raw(tid);
        let registers = ptrace::getregs(pid).unwrap();
        let (place, mut signal) = ((registers.rip, registers.rsp), 0);
        match (threads.get_mut(&tid), status >> 16) {
            (None, _) => {
                ptrace::setoptions(pid, options()).unwrap();
                threads.insert(tid, (place, Vec::new()));
            }
            (Some((next, flow)), 0) => {
                let info = ptrace::getsiginfo(pid).unwrap();
                let trap = (info.si_signo == libc::SIGTRAP).then_some(info.si_code);
                let enters_handler = trap == Some(libc::SIGTRAP);
                if place != *next && !enters_handler {
                    flow.push(next.0);
                }
                if matches!(trap, None | Some(libc::SI_KERNEL)) {
                    signal = info.si_signo;
                }
                *next = place;
            }
            (Some((next, flow)), libc::PTRACE_EVENT_EXIT) if place != *next => flow.push(next.0),
            _ => {}
        }
        // SAFETY: the request takes no pointer.
        unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, tid, 0usize, signal as usize) };
    }
}

fn options() -> Options {
    Options::PTRACE_O_EXITKILL
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACEEXIT
}
