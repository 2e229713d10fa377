//! Requests to one traced thread. Each fails with ESRCH if the thread has been killed.

use std::io;

use libc::{c_int, c_long, c_uint, c_void};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::{Event, Events};

pub type Registers = libc::user_regs_struct;

/// A SYSCALL instruction, and a name for the memfd.
pub const GADGET: [u8; 8] = *b"\x0f\x05trace\0";

/// A thread, by its id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tracee(pub u32);

impl Tracee {
    pub(super) fn pid(self) -> Pid {
        Pid::from_raw(self.0 as i32)
    }

    pub fn registers(self) -> io::Result<Registers> {
        Ok(ptrace::getregs(self.pid())?)
    }

    pub fn set_registers(self, registers: &Registers) -> io::Result<()> {
        Ok(ptrace::setregs(self.pid(), *registers)?)
    }

    /// The number that comes with an event: a thread id, or the status of an exit.
    fn message(self) -> io::Result<u32> {
        Ok(ptrace::getevent(self.pid())? as u32)
    }

    /// The child of a clone, or the thread as it was before an exec.
    pub fn relative(self) -> io::Result<Self> {
        let message = self.message()?;
        // A kill moves a stopped thread on to its exit event, whose message is a status.
        if ptrace::getsiginfo(self.pid())?.si_code >> 8 == libc::PTRACE_EVENT_EXIT {
            return Err(Errno::ESRCH.into());
        }
        Ok(Self(message))
    }

    /// Swaps the eight bytes at `address`, even in code.
    pub fn swap(self, address: u64, bytes: [u8; 8]) -> io::Result<[u8; 8]> {
        let old = ptrace::read(self.pid(), address as _)?;
        ptrace::write(self.pid(), address as _, c_long::from_ne_bytes(bytes))?;
        Ok(old.to_ne_bytes())
    }

    pub fn resume(self) -> io::Result<()> {
        self.request(libc::PTRACE_CONT, 0)
    }

    /// Resumes until a system call begins or ends.
    pub fn resume_to_syscall(self) -> io::Result<()> {
        self.request(libc::PTRACE_SYSCALL, 0)
    }

    /// Lets the kernel act on `signal`, if it is not zero. The thread stops again before it has
    /// run an instruction.
    pub fn deliver(self, signal: c_int) -> io::Result<()> {
        self.interrupt()?;
        self.request(libc::PTRACE_CONT, signal)
    }

    pub fn step(self) -> io::Result<()> {
        self.request(libc::PTRACE_SINGLESTEP, 0)
    }

    pub fn interrupt(self) -> io::Result<()> {
        self.request(libc::PTRACE_INTERRUPT, 0)
    }

    /// Leaves it in its group stop, until SIGCONT.
    pub fn listen(self) -> io::Result<()> {
        self.request(libc::PTRACE_LISTEN, 0)
    }

    /// Signals its process, if that is still there.
    pub fn kill(self, signal: Signal) {
        _ = kill(self.pid(), signal);
    }

    /// If the pending signal reports the instruction at `from`, makes it report `to`.
    pub fn move_fault_address(self, from: u64, to: u64) -> io::Result<()> {
        let mut info = ptrace::getsiginfo(self.pid())?;
        // SAFETY: `si_addr` and `si_call_addr` are the third word of a `siginfo_t`.
        let address = unsafe { &mut *(&raw mut info).cast::<u64>().add(2) };
        if *address == from {
            *address = to;
            ptrace::setsiginfo(self.pid(), &info)?;
        }
        Ok(())
    }

    pub(super) fn set_signal_mask(self, mut mask: u64) -> io::Result<()> {
        self.request_mask(libc::PTRACE_SETSIGMASK, &mut mask)
    }

    fn request_mask(self, request: c_uint, mask: &mut u64) -> io::Result<()> {
        // SAFETY: both requests access the eight bytes of `mask`.
        Errno::result(unsafe { libc::ptrace(request, self.0, 8usize, std::ptr::from_mut(mask)) })?;
        Ok(())
    }

    /// For the requests that take no pointer. nix's take no real-time signals.
    fn request(self, request: c_uint, signal: c_int) -> io::Result<()> {
        let none = std::ptr::null_mut::<c_void>();
        // SAFETY: no memory of this process is involved.
        Errno::result(unsafe { libc::ptrace(request, self.0, none, c_long::from(signal)) })?;
        Ok(())
    }
}

/// Makes a stopped thread run system calls. It spoils the thread's registers.
#[derive(Debug)]
pub struct Injector<'a> {
    pub tracee: Tracee,
    /// The address of a [`GADGET`] in the thread's memory.
    pub gadget: u64,
    pub events: &'a mut Events,
}

impl Injector<'_> {
    pub fn call(&mut self, number: c_long, arguments: &[u64]) -> io::Result<u64> {
        let tracee = self.tracee;
        let mut r = tracee.registers()?;
        (r.rip, r.rax, r.orig_rax) = (self.gadget, number as u64, u64::MAX);
        let places = [&mut r.rdi, &mut r.rsi, &mut r.rdx, &mut r.r10, &mut r.r8, &mut r.r9];
        places.into_iter().zip(arguments).for_each(|(place, argument)| *place = *argument);
        tracee.set_registers(&r)?;

        let mut mask = 0;
        tracee.request_mask(libc::PTRACE_GETSIGMASK, &mut mask)?;
        tracee.set_signal_mask(!(1 << (libc::SIGSYS - 1)))?;
        self.run_to_syscall()?;
        self.run_to_syscall()?;
        tracee.set_signal_mask(mask)?;
        match tracee.registers()?.rax as i64 {
            error @ -4095..0 => {
                let error = io::Error::from_raw_os_error(-error as i32);
                Err(io::Error::other(format!(
                    "system call {number} in the program, to map its memory there: {error}"
                )))
            }
            // So it looks if the program's own filter refused. Then SIGSYS comes before another call.
            result if result == number => self.call(libc::SYS_brk, &[0]).map(|_| result as u64),
            result => Ok(result as u64),
        }
    }

    /// Runs the thread to the next start or end of a system call.
    pub fn run_to_syscall(&mut self) -> io::Result<()> {
        let mut signal = 0;
        loop {
            self.tracee.request(libc::PTRACE_SYSCALL, signal)?;
            signal = match self.events.take(self.tracee)? {
                Event::Syscall => return Ok(()),
                Event::Exiting if self.tracee.message()? & 0x7f == libc::SIGSYS as u32 => {
                    return Err(io::Error::other(
                        "the program's seccomp filter does not let it map its memory there",
                    ));
                }
                Event::Exiting | Event::Gone(_) => return Err(Errno::ESRCH.into()),
                // SIGSTOP cannot be blocked. The thread's next pause reports the group stop again.
                Event::Signal(signal) => signal,
                _ => 0,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_status_of_a_killed_thread_is_no_thread_id() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let (tracee, mut events) = (Tracee(child.id()), Events::default());
        ptrace::seize(tracee.pid(), ptrace::Options::PTRACE_O_TRACEEXIT).unwrap();
        tracee.interrupt().unwrap();
        assert_eq!(events.take(tracee).unwrap(), Event::Paused);
        tracee.kill(Signal::SIGKILL);
        assert_eq!(events.take(tracee).unwrap(), Event::Exiting);
        let relative = tracee.relative();
        tracee.resume().unwrap();
        child.wait().unwrap();
        assert_eq!(relative.unwrap_err().raw_os_error(), Some(libc::ESRCH));
    }
}
