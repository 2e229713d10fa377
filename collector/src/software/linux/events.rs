//! Waits for traced threads to stop.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use libc::c_int;
use nix::errno::Errno;
use nix::sys::signal::{
    self, SaFlags, SigAction, SigEvent, SigHandler, SigSet, SigevNotify, Signal,
};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use super::Tracee;

/// Why a thread stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// This signal is about to be delivered.
    Signal(c_int),
    /// The filter reported a system call, which has not run yet.
    Seccomp,
    /// A system call began or ended.
    Syscall,
    /// It is new, was interrupted, or was continued by SIGCONT.
    Paused,
    /// Job control stopped its process.
    GroupStop,
    /// It made a thread or a process.
    Clone,
    Exec,
    /// It will run no more code.
    Exiting,
    /// It has been reaped.
    Gone(ExitStatus),
}

impl Event {
    fn from_status(status: c_int) -> Self {
        match (status >> 16, libc::WSTOPSIG(status)) {
            _ if !libc::WIFSTOPPED(status) => Self::Gone(ExitStatus::from_raw(status)),
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Self::Syscall,
            (0, signal) => Self::Signal(signal),
            (libc::PTRACE_EVENT_SECCOMP, _) => Self::Seccomp,
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Self::Paused,
            (libc::PTRACE_EVENT_STOP, _) => Self::GroupStop,
            (libc::PTRACE_EVENT_EXEC, _) => Self::Exec,
            (libc::PTRACE_EVENT_EXIT, _) => Self::Exiting,
            _ => Self::Clone,
        }
    }
}

/// The events of the calling thread's tracees.
#[derive(Debug, Default)]
pub struct Events {
    /// Those that came while one thread's was awaited.
    queue: VecDeque<(Tracee, Event)>,
    ticker: Option<Timer>,
}

impl Events {
    /// From now on no wait lasts longer than `period`: a signal interrupts it.
    pub fn tick_every(&mut self, period: Duration) -> io::Result<()> {
        extern "C" fn ignore(_: c_int) {}
        let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
        // SAFETY: the handler does nothing.
        unsafe { signal::sigaction(Signal::SIGURG, &action) }?;
        SigSet::from(Signal::SIGURG).thread_unblock()?;
        let thread_id = nix::unistd::gettid().as_raw();
        let notify = SigevNotify::SigevThreadId { signal: Signal::SIGURG, thread_id, si_value: 0 };
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(notify))?;
        timer.set(Expiration::Interval(period.into()), TimerSetTimeFlags::empty())?;
        self.ticker = Some(timer);
        Ok(())
    }

    /// Any thread's next event, or `None` at a tick.
    pub fn next(&mut self) -> io::Result<Option<(Tracee, Event)>> {
        self.queue.pop_front().map_or_else(|| wait(-1, 0), |event| Ok(Some(event)))
    }

    /// The next event of `tracee`, which stays queued, or `None` at a tick. It fails with ECHILD if
    /// the thread has gone.
    pub fn peek(&mut self, tracee: Tracee) -> io::Result<Option<Event>> {
        let queued = |queue: &VecDeque<(Tracee, Event)>| {
            queue.iter().find(|(other, _)| *other == tracee).map(|&(_, event)| event)
        };
        if queued(&self.queue).is_none() {
            self.queue.extend(wait(tracee.pid().as_raw(), libc::WNOHANG)?);
        }
        // To block on one thread could hang: a leader is not reaped before the others.
        while queued(&self.queue).is_none() {
            let Some(event) = wait(-1, 0)? else { return Ok(None) };
            self.queue.push_back(event);
        }
        Ok(queued(&self.queue))
    }

    /// The next event of `tracee`. If that is its end, it stays queued too.
    pub fn take(&mut self, tracee: Tracee) -> io::Result<Event> {
        loop {
            let Some(event) = self.peek(tracee)? else { continue };
            if !matches!(event, Event::Exiting | Event::Gone(_)) {
                let index = self.queue.iter().position(|(other, _)| *other == tracee);
                self.queue.remove(index.expect("it was queued"));
            }
            return Ok(event);
        }
    }
}

/// nix's `waitpid` refuses real-time signals.
fn wait(pid: libc::pid_t, flags: c_int) -> io::Result<Option<(Tracee, Event)>> {
    let mut status = 0;
    // SAFETY: `status` is a valid place.
    let found =
        unsafe { libc::waitpid(pid, &mut status, flags | libc::__WALL | libc::__WNOTHREAD) };
    match Errno::result(found) {
        Ok(0) | Err(Errno::EINTR) => Ok(None),
        Ok(tid) => Ok(Some((Tracee(tid as u32), Event::from_status(status)))),
        Err(error) => Err(error.into()),
    }
}
