//! Starts a command under ptrace.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use nix::sys::ptrace::{self, Options};
use nix::sys::signal::SigSet;
use nix::unistd::{Pid, getpid};

use super::filter::Filter;
use super::{Event, Events, Tracee};
use crate::software::{Error, Result};

/// Returns the command's process, stopped at the event of its exec.
pub fn launch(mut command: Command, events: &mut Events) -> Result<Tracee> {
    let (mut pid_reader, pid_writer) = io::pipe()?;
    let (go_reader, mut go_writer) = io::pipe()?;
    let (filter, go_writer_fd) = (Filter::new(), go_writer.as_raw_fd());
    let mask = SigSet::thread_get_mask()?;
    let wait_for_tracer = move || {
        // A signal would stop the child while nobody waits for it.
        SigSet::all().thread_set_mask()?;
        // SAFETY: this copy is never used. Without it, the read ends if the recorder dies.
        unsafe { libc::close(go_writer_fd) };
        (&pid_writer).write_all(&getpid().as_raw().to_ne_bytes())?;
        (&go_reader).read_exact(&mut [0])?;
        filter.install()
    };
    // SAFETY: the closure only makes system calls.
    unsafe { command.pre_exec(wait_for_tracer) };

    // `spawn` returns after the exec, and only PTRACE_SEIZE before it gives job control.
    let spawner = thread::spawn(move || command.spawn());
    let mut pid = [0; 4];
    let seized = pid_reader.read_exact(&mut pid).map(|()| {
        let options = Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACEEXEC;
        ptrace::seize(Pid::from_raw(i32::from_ne_bytes(pid)), options)?;
        go_writer.write_all(&[1])
    });
    drop(go_writer);
    let child = spawner.join().expect("spawning does not panic");
    if let Ok(Err(error)) = seized {
        return Err(Error::Ptrace(error));
    }
    let tracee = Tracee(child.map_err(Error::Start)?.id());
    if events.take(tracee)? != Event::Exec {
        return Err(Error::Start(io::Error::other("it was killed as it started")));
    }
    let options = Options::PTRACE_O_EXITKILL
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXIT
        | Options::PTRACE_O_TRACESECCOMP
        | Options::PTRACE_O_TRACESYSGOOD;
    ptrace::setoptions(tracee.pid(), options)?;
    // SAFETY: a `sigset_t` begins with the kernel's 64 bits.
    tracee.set_signal_mask(unsafe {
        std::ptr::from_ref::<libc::sigset_t>(mask.as_ref()).cast::<u64>().read()
    })?;
    Ok(tracee)
}
