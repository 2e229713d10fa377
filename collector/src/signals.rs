//! The signals by which a user steers a recording.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use nix::sys::signal::Signal;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// What the user asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// SIGINT or SIGTERM: finish the recording.
    Finish {
        signal: Signal,
        /// The terminal sent it, so a launched command has had it too.
        from_terminal: bool,
    },
    /// SIGUSR2: write a snapshot.
    Snapshot,
}

/// Catches the signals while it lives. Its descriptor is readable when a request is pending.
///
/// Create it after launching a command, which should inherit an ignored signal as ignored.
#[derive(Debug)]
pub struct Signals(SignalDelivery<UnixStream, WithRawSiginfo>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let signals = [libc::SIGINT, libc::SIGTERM, libc::SIGUSR2];
        SignalDelivery::with_pipe(read, write, WithRawSiginfo, signals).map(Self)
    }

    /// The requests since the last call. It does not block.
    pub fn pending(&mut self) -> Vec<Request> {
        let request = |info: libc::siginfo_t| match Signal::try_from(info.si_signo).ok()? {
            Signal::SIGUSR2 => Some(Request::Snapshot),
            signal => {
                Some(Request::Finish { signal, from_terminal: info.si_code == libc::SI_KERNEL })
            }
        };
        self.0.pending().filter_map(request).collect()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_read().as_fd()
    }
}
