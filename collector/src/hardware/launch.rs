//! Starts a command in two steps, so that its events can be opened before it execs.

#![expect(unsafe_code, reason = "std cannot hold a child between fork and exec")]

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::{ForkResult, fork};
use ptpipe_decoder::ids::Pid;

use super::error::{Context, Error};
use crate::signals::{Request, Signals};

/// A child of the calling thread that waits to exec.
#[derive(Debug)]
pub struct Held {
    pub pid: Pid,
    /// One byte releases the child. It answers with an error number, or closes this by its exec.
    link: UnixStream,
    program: String,
}

impl Held {
    pub fn fork(mut command: Command) -> Result<Self, Error> {
        let program = command.get_program().to_string_lossy().into_owned();
        let mut start = || -> io::Result<_> {
            let (link, mut childs_link) = UnixStream::pair()?;
            link.set_read_timeout(Some(Duration::from_millis(1)))?;
            // SAFETY: the child only execs or exits. On the way it allocates, which the C
            // library's fork keeps possible, and it shares no other lock with our threads.
            if let ForkResult::Parent { child } = unsafe { fork() }? {
                return Ok((Pid(child.as_raw() as u32), link));
            }
            drop(link);
            if childs_link.read_exact(&mut [0]).is_ok() {
                let errno = command.exec().raw_os_error().unwrap_or(libc::EINVAL);
                let _ = childs_link.write_all(&[errno as u8]);
            }
            // SAFETY: this ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(127) }
        };
        let (pid, link) = start().context(|| format!("run {program}"))?;
        Ok(Self { pid, link, program })
    }

    /// Lets the child exec. Under ptrace it may stop on the way, so `attend` is called meanwhile.
    pub fn release(mut self, mut attend: impl FnMut() -> Result<(), Error>) -> Result<(), Error> {
        let action = || format!("run {}", self.program);
        self.link.write_all(&[0]).context(action)?;
        let mut errno = [0];
        loop {
            match self.link.read(&mut errno) {
                Ok(0) => return Ok(()),
                Ok(_) => return Err(io::Error::from_raw_os_error(errno[0].into())).context(action),
                Err(error) => match error.kind() {
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted => attend()?,
                    _ => return Err(error).context(action),
                },
            }
        }
    }
}

/// How long a command has to end after SIGTERM.
const GRACE: Duration = Duration::from_secs(2);
/// How often to look whether it has ended.
const GLANCE: Duration = Duration::from_millis(10);

/// The command of a recording that has ended. It runs on untraced, unless it ended first.
#[derive(Debug)]
#[must_use = "a command that nobody waits for stays a zombie"]
pub struct Launched {
    pub(super) pid: Pid,
    pub(super) status: Option<ExitStatus>,
    pub(super) signals: Option<Signals>,
}

impl Launched {
    pub(super) fn new(pid: Pid) -> Self {
        Self { pid, status: None, signals: None }
    }

    /// Lets the command know of a signal that asked us to finish.
    pub(super) fn pass_on(&self, request: Request) {
        if let Request::Finish { signal, from_terminal: false } = request {
            self.signal(signal);
        }
    }

    /// Its process.
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Waits for it to end. If the recording caught signals, they are still passed on to it.
    pub fn wait(mut self) -> io::Result<ExitStatus> {
        loop {
            if let Some(status) = self.try_wait()? {
                return Ok(status);
            }
            let requests = self.signals.as_mut().map(Signals::pending).unwrap_or_default();
            requests.into_iter().for_each(|request| self.pass_on(request));
            std::thread::sleep(GLANCE);
        }
    }

    /// Ends it with SIGTERM or, if that takes more than two seconds, with SIGKILL.
    pub fn terminate(mut self) -> io::Result<ExitStatus> {
        self.signal(Signal::SIGTERM);
        let start = Instant::now();
        while self.try_wait()?.is_none() && start.elapsed() < GRACE {
            std::thread::sleep(GLANCE);
        }
        self.kill()
    }

    pub(super) fn kill(self) -> io::Result<ExitStatus> {
        self.signal(Signal::SIGKILL);
        self.wait()
    }

    fn signal(&self, signal: Signal) {
        // Once it has been waited for, its id may be another process's.
        if self.status.is_none() {
            let _ = kill(nix::unistd::Pid::from_raw(self.pid.0 as i32), signal);
        }
    }

    fn try_wait(&mut self) -> io::Result<Option<ExitStatus>> {
        if self.status.is_some() {
            return Ok(self.status);
        }
        // Only look at first. The engine's thread may not be quite gone, and to collect a ptrace
        // stop of its making would swallow the signal that caused it.
        let pid = nix::unistd::Pid::from_raw(self.pid.0 as i32);
        match waitid(
            Id::Pid(pid),
            WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT,
        ) {
            // nix has no name for a real-time signal, and reports EINVAL.
            Ok(WaitStatus::Exited(..) | WaitStatus::Signaled(..)) | Err(Errno::EINVAL) => {}
            other => return Ok(other.map(|_| None)?),
        }
        let mut status = 0;
        // SAFETY: `status` outlives the call.
        if Errno::result(unsafe { libc::waitpid(pid.as_raw(), &raw mut status, libc::WNOHANG) })?
            > 0
        {
            self.status = (!libc::WIFSTOPPED(status)).then(|| ExitStatus::from_raw(status));
        }
        Ok(self.status)
    }
}
