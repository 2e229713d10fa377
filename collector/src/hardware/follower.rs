//! Waits for the launched command, and holds threads with ptrace at the moments when an event has
//! to be opened for them: at birth, at exec, and while the dynamic loader maps their libraries.
//!
//! It belongs to one thread. When that ends the kernel detaches from all the tracees, undisturbed.

#![expect(unsafe_code, reason = "nix's ptrace and waitpid cannot pass on real-time signals")]

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::{c_int, c_uint};
use nix::errno::Errno;
use nix::sys::ptrace;
use procfs::process::Process;
use ptpipe_decoder::ids::{Pid, Thread, Tid};
use rustc_hash::FxHashMap;

const OPTIONS: c_int = libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACESYSGOOD;
const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;

/// What a thread did. Unless it is gone, it waits for [`Follower::resume`].
#[derive(Clone, Copy, Debug)]
pub enum Notice {
    /// It is new, and has not run yet.
    Birth(Thread),
    /// It began a new program, which has not run yet.
    Exec(Pid),
    /// Its dynamic loader made a system call.
    Loading(Pid),
    /// It ended.
    Gone(Tid, ExitStatus),
}

#[derive(Debug, Default)]
pub struct Follower {
    /// Each with the addresses of its dynamic loader, for as long as that is being watched.
    tracees: FxHashMap<Tid, Option<Range<u64>>>,
    /// Set while each tracee is to be let go at its next stop.
    leaving: bool,
}

impl Follower {
    /// Follows a thread and all that it creates. It fails if ptrace is forbidden, or if the
    /// thread has another tracer, such as a debugger.
    pub fn seize(&mut self, tid: Tid) -> Result<(), Errno> {
        self.leaving = false;
        if let Entry::Vacant(entry) = self.tracees.entry(tid) {
            request(libc::PTRACE_SEIZE, tid, OPTIONS)?;
            entry.insert(None);
        }
        Ok(())
    }

    /// Lets go of all threads.
    pub fn leave(&mut self) {
        if !std::mem::replace(&mut self.leaving, true) {
            for &tid in self.tracees.keys() {
                let _ = request(libc::PTRACE_INTERRUPT, tid, 0);
            }
        }
    }

    /// Ends [`Follower::watch_loader`].
    pub fn ignore_loader(&mut self, pid: Pid) {
        self.tracees.insert(Tid(pid.0), None);
    }

    /// At an exec, asks for [`Notice::Loading`] until the libraries are mapped.
    pub fn watch_loader(&mut self, pid: Pid) {
        let loader = || {
            let (process, entry) = (Process::new(pid.0 as i32).ok()?, instruction(Tid(pid.0))?);
            // A static program has no loader, so its AT_BASE is 0.
            process.auxv().ok()?.get(&libc::AT_BASE).filter(|&&base| base != 0)?;
            let maps = process.maps().ok()?.into_iter();
            maps.map(|map| map.address.0..map.address.1).find(|range| range.contains(&entry))
        };
        self.tracees.insert(Tid(pid.0), loader());
    }

    /// The next notice, without blocking. All other stops are passed on unchanged.
    pub fn next(&mut self) -> Option<Notice> {
        loop {
            let mut status = 0;
            let flags = libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
            // SAFETY: `status` outlives the call.
            let found = unsafe { libc::waitpid(-1, &raw mut status, flags) };
            let tid = Tid(u32::try_from(found).ok().filter(|&tid| tid > 0)?);
            if !libc::WIFSTOPPED(status) {
                self.tracees.remove(&tid);
                return Some(Notice::Gone(tid, ExitStatus::from_raw(status)));
            }
            match (status >> 16, libc::WSTOPSIG(status)) {
                (0, SYSCALL_STOP) => {
                    let loader = self.tracees.entry(tid).or_default();
                    loader.take_if(|range| !instruction(tid).is_some_and(|ip| range.contains(&ip)));
                    return Some(Notice::Loading(Pid(tid.0)));
                }
                (0, signal) => self.restart(tid, signal),
                (libc::PTRACE_EVENT_EXEC, _) => {
                    // A thread that execs takes over the id of its process.
                    if let Ok(former) = ptrace::getevent(nix::unistd::Pid::from_raw(found)) {
                        self.tracees.remove(&Tid(former as u32));
                    }
                    self.tracees.insert(tid, None);
                    return Some(Notice::Exec(Pid(tid.0)));
                }
                _ if !self.tracees.contains_key(&tid) => {
                    self.tracees.insert(tid, None);
                    match super::threads::thread(tid) {
                        Ok(thread) => return Some(Notice::Birth(thread)),
                        Err(_) => self.resume(tid),
                    }
                }
                // Job control stopped it, and it has to stay so until SIGCONT.
                (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP && !self.leaving => {
                    let _ = request(libc::PTRACE_LISTEN, tid, 0);
                }
                _ => self.resume(tid),
            }
        }
    }

    /// Lets a thread go on after a notice.
    pub fn resume(&mut self, tid: Tid) {
        self.restart(tid, 0);
    }

    fn restart(&mut self, tid: Tid, signal: c_int) {
        let how = if self.leaving {
            self.tracees.remove(&tid);
            libc::PTRACE_DETACH
        } else if matches!(self.tracees.get(&tid), Some(Some(_))) {
            libc::PTRACE_SYSCALL
        } else {
            libc::PTRACE_CONT
        };
        // It only fails if the thread was killed, which the next wait reports.
        let _ = request(how, tid, signal);
    }
}

fn instruction(tid: Tid) -> Option<u64> {
    Some(ptrace::getregs(nix::unistd::Pid::from_raw(tid.0 as i32)).ok()?.rip)
}

fn request(request: c_uint, tid: Tid, data: c_int) -> Result<(), Errno> {
    // SAFETY: none of the requests made here takes a pointer.
    Errno::result(unsafe { libc::ptrace(request as _, tid.0, 0usize, data as usize) }).map(drop)
}
