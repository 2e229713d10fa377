//! One block in the course of being decoded, and what it tells the sink.

use super::needs::Findings;
use super::return_stack::ReturnStack;
use super::step::Fault;
use super::transitions::Row;
use super::{Gap, Mark, Place, Sink, StepCache, StepId};
use crate::cpu::Quirks;
use crate::lexer::{Batch, Content, Lexer};

#[derive(Debug)]
pub struct Lane {
    pub place: Place,
    pub lexer: Lexer,
    pub batch: Box<Batch>,
    /// The index of the next token in the batch.
    pub token: usize,
    pub row: Row,
    /// The step that led to `row`, if any did.
    pub last: StepId,
    pub stack: ReturnStack,
    /// Whether the batch is the symbol that joins the block to its successor.
    pub joining: bool,
    pub findings: Findings,

    /// The rounds of the tape, the tokens and the notes that the sink has had.
    pub sent_rounds: usize,
    sent_tokens: usize,
    sent_notes: usize,
    gap: Option<Gap>,
}

impl Default for Lane {
    fn default() -> Self {
        Self {
            place: Place::default(),
            lexer: Lexer::new(Quirks::default(), None),
            batch: Batch::new(),
            token: 0,
            row: Row::IDLE,
            last: StepId::EMPTY,
            stack: ReturnStack::default(),
            joining: false,
            findings: Findings::default(),
            sent_rounds: 0,
            sent_tokens: 0,
            sent_notes: 0,
            gap: None,
        }
    }
}

impl Lane {
    /// Starts on a batch that has just been filled.
    pub fn restart(&mut self) {
        (self.token, self.sent_tokens, self.sent_notes) = (0, 0, 0);
    }

    /// Sends what is new on `tape`, with each note before the step of the token after it.
    pub fn send(&mut self, tape: &[StepId], cache: &StepCache, sink: &mut impl Sink) {
        let mut steps = &tape[std::mem::replace(&mut self.sent_rounds, tape.len())..];
        if self.row == Row::IDLE {
            return;
        }
        while let Some(note) = self.batch.notes.get(self.sent_notes) {
            // Return steps of the token before the note may still be to come.
            if note.token > self.token || note.token == self.token && !self.row.takes_token() {
                break;
            }
            let mut before = steps.len();
            for (index, step) in steps.iter().enumerate() {
                if cache.took_token(*step) {
                    if self.sent_tokens == note.token {
                        before = index;
                        break;
                    }
                    self.sent_tokens += 1;
                }
            }
            if before > 0 {
                sink.steps(self.place, &steps[..before], cache);
                steps = &steps[before..];
            }
            let mark = match note.content {
                Content::Time(time, _) => Mark::Time(time),
                Content::ClockError => Mark::ClockError,
                Content::Event(event) => Mark::Event(event),
            };
            sink.mark(self.place, mark);
            self.sent_notes += 1;
        }
        if !steps.is_empty() {
            sink.steps(self.place, steps, cache);
        }
        self.sent_tokens = self.token;
    }

    /// Moves past the token of a step that is not on the tape.
    pub fn skip_token(&mut self) {
        self.token += usize::from(self.row.takes_token());
        self.sent_tokens = self.token;
    }

    pub fn open_gap(&mut self, (cause, address): Fault, offset: u64, open_start: bool) {
        self.gap = Some(Gap { cause, address, offset, len: 0, open_start, open_end: false });
    }

    /// Reports the open gap, if there is one, as ending at `offset`.
    pub fn close_gap(&mut self, offset: u64, open_end: bool, sink: &mut impl Sink) -> Option<Gap> {
        let gap = self.gap.take()?;
        sink.mark(
            self.place,
            Mark::Gap(Gap { len: offset.wrapping_sub(gap.offset), open_end, ..gap }),
        );
        Some(gap)
    }
}
