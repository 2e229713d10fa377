//! The queue between the rings and the sink, so that a sink that stalls, or is busy with a large
//! image, holds up neither the draining nor a thread that waits in a ptrace stop.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, Sender};

use ptpipe_decoder::clock::Tsc;
use ptpipe_decoder::ids::Stream;
use ptpipe_decoder::sideband::{Change, ImageName, Sideband};

use crate::{Content, Record, Sink};

/// With this many bytes waiting, further trace is dropped.
const TRACE_BACKLOG: usize = 256 << 20;
/// With this many, switch records are too. The trace that was kept needs its own.
const SWITCH_BACKLOG: usize = TRACE_BACKLOG + (64 << 20);

/// A [`Record`] that owns its data, or a warning.
#[derive(Debug)]
pub enum Message {
    Record(Record<'static>),
    File(ImageName, File),
    Bytes(ImageName, Vec<u8>),
    Trace { stream: Stream, offset: u64, until: Tsc, bytes: Vec<u8> },
    Warning(String),
}

impl Message {
    pub fn deliver(self, sink: &mut dyn Sink, warn: &mut dyn FnMut(&str)) -> io::Result<()> {
        match self {
            Self::Record(record) => sink.record(record),
            Self::File(name, file) => sink.record(Record::Image(name, Content::File(&file))),
            Self::Bytes(name, bytes) => sink.record(Record::Image(name, Content::Bytes(&bytes))),
            Self::Trace { stream, offset, until, bytes } => {
                sink.record(Record::Trace { stream, offset, until, bytes: &bytes })
            }
            Self::Warning(text) => {
                warn(&text);
                Ok(())
            }
        }
    }

    fn weight(&self) -> usize {
        size_of::<Self>() + if let Self::Trace { bytes, .. } = self { bytes.len() } else { 0 }
    }
}

pub fn channel() -> (Outbox, Inbox) {
    let (sender, receiver) = mpsc::channel();
    let backlog = Arc::default();
    let inbox = Inbox { receiver, backlog: Arc::clone(&backlog) };
    (Outbox { sender, backlog, dropped_switches: 0, warnings: Vec::new() }, inbox)
}

/// The end that never blocks.
#[derive(Debug)]
pub struct Outbox {
    sender: Sender<Message>,
    backlog: Arc<AtomicUsize>,
    dropped_switches: u64,
    /// The latest warnings, oldest first.
    pub warnings: Vec<String>,
}

impl Outbox {
    pub fn send(&mut self, message: Message) {
        self.backlog.fetch_add(message.weight(), Relaxed);
        // Without a receiver the recording is being ended anyway.
        let _ = self.sender.send(message);
    }

    pub fn pass(&mut self, record: Record<'static>) {
        self.send(Message::Record(record));
    }

    /// Whether there is room for more trace.
    pub fn has_room(&self) -> bool {
        self.backlog.load(Relaxed) < TRACE_BACKLOG
    }

    pub fn sideband(&mut self, sideband: Sideband) {
        if matches!(sideband.change, Change::Switch { .. }) {
            if self.backlog.load(Relaxed) >= SWITCH_BACKLOG {
                self.dropped_switches += 1;
                return;
            }
            self.report_dropped(sideband.time);
        }
        self.pass(Record::Sideband(sideband));
    }

    pub fn watermark(&mut self, time: Tsc) {
        self.report_dropped(time);
        self.pass(Record::Watermark(time));
    }

    pub fn warn(&mut self, text: String) {
        const KEPT: usize = 1000;
        self.warnings.drain(..self.warnings.len().saturating_sub(KEPT - 1));
        self.warnings.push(text.clone());
        self.send(Message::Warning(text));
    }

    fn report_dropped(&mut self, time: Tsc) {
        if let records @ 1.. = std::mem::take(&mut self.dropped_switches) {
            let change = Change::Lost { cpu: None, records };
            self.pass(Record::Sideband(Sideband { time, change }));
        }
    }
}

/// Lets images be announced to the queue.
impl Sink for Outbox {
    fn record(&mut self, record: Record<'_>) -> io::Result<()> {
        self.send(match record {
            Record::Image(name, Content::File(file)) => Message::File(name, file.try_clone()?),
            Record::Image(name, Content::Bytes(bytes)) => Message::Bytes(name, bytes.into()),
            _ => return Err(io::Error::other("only images take this way")),
        });
        Ok(())
    }
}

/// The end that waits. It ends with the [`Outbox`].
#[derive(Debug)]
pub struct Inbox {
    receiver: Receiver<Message>,
    backlog: Arc<AtomicUsize>,
}

impl Iterator for Inbox {
    type Item = Message;

    fn next(&mut self) -> Option<Message> {
        let message = self.receiver.recv().ok()?;
        self.backlog.fetch_sub(message.weight(), Relaxed);
        Some(message)
    }
}
