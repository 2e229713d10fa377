//! pt-decode.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use ptpipe_decoder::setup::{Producer, Setup};

use super::formats::{AxisChoice, Format, Shape};
use super::input::Input;
use super::output::Output;
use super::progress::Progress;
use super::{Command, UsageError, note};
use crate::decode::{Counter, Ledger, Options, Selected, clock};
use crate::report::perfetto::Timeline;
use crate::report::stacks::{Detail, Narrowed, Narrowing, Observer, Stacks};
use crate::report::{
    self, Axis, CallTree, Coverage, Folded, Grouping, Hits, InclusiveProfile, Ips, Latency, Length,
    Listed, Listing, Profile, Rendering, Style, Tables, View,
};

/// About as many slices as the Perfetto UI, which has 32-bit memory, is comfortable with.
const DEFAULT_MAX_CALLS: u64 = 5_000_000;

/// Reconstruct the instruction flow of an Intel PT recording, and report on it
#[derive(Debug, clap::Parser)]
#[command(name = "pt-decode", version)]
pub struct Decode {
    /// The report
    #[arg(short, long, default_value = "summary")]
    format: Format,
    /// Write the report to this file, or tables to this folder [default: stdout]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
    /// Print each stage's time on stderr
    #[arg(long)]
    timings: bool,
    #[command(flatten)]
    shape: Shape,
    #[command(flatten)]
    input: Input,
}

impl Command for Decode {
    fn run(self) -> Result<ExitCode> {
        self.shape.check(self.format)?;
        let file = self.output.as_deref().filter(|_| self.format != Format::Tables);
        let output = Output::create(file)?;
        let to_terminal = output.file.is_terminal();
        let usage = "a Perfetto trace is binary, and not for a terminal: give -o FILE";
        ensure!(!(to_terminal && self.format == Format::Perfetto), UsageError(usage.into()));

        let mut selected = self.input.select(&self.options)?;
        ensure!(
            selected.recording.header.setup.producer != Producer::Sampler
                || self.format.shows_samples(),
            "the recording has samples and no Intel PT trace: --format summary, tables and \
             perfetto show those"
        );
        let mut progress = None;
        // A pager or a live program may share the terminal, and a bar would be drawn over their text.
        let is_shared =
            self.format.streams() && !output.file.metadata().is_ok_and(|file| file.is_file());
        if io::stderr().is_terminal() && !is_shared && self.input.path().is_some() {
            let is_whole = self.options.last.is_none() && self.options.time.is_none();
            let file = self.input.path().and_then(|path| path.metadata().ok());
            let len = file.filter(|file| file.is_file() && is_whole).map(|file| file.len());
            let (bar, watched) = Progress::watch(selected.recording, len);
            (progress, selected.recording) = (Some(bar), watched);
        }
        let timings = selected.recording.timings.clone();
        let outcome = self.report(selected, &output.file);
        drop(progress);
        output.conclude(outcome.and_then(|ledger| self.check(&ledger)))?;
        for (stage, time) in timings.stages().into_iter().filter(|_| self.timings) {
            note::<Self>(&format!("{stage:<10}{:10.3} ms", time.as_secs_f64() * 1e3));
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Decode {
    fn report(&self, selected: Selected, out: &File) -> Result<Ledger> {
        let Shape { function, module, max_depth, .. } = &self.shape;
        let wants_colour =
            out.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let style = match (self.shape.json, wants_colour) {
            (true, _) => Style::Json,
            (false, true) => Style::Colour,
            (false, false) => Style::Plain,
        };
        let view =
            View { by: self.shape.by.unwrap_or_default(), function: function.clone(), style };
        let axis = || self.axis(&selected.recording.header.setup);
        match self.format {
            Format::Summary => count(selected, out, |ledger, profile: Profile, out| match style {
                Style::Json => Ok(report::write_summary_json(ledger, &profile, out)?),
                _ => Ok(report::write_summary(ledger, &profile, style, out)?),
            }),
            Format::Ips => selected.follow(&mut Ips::new(out, io::stderr())),
            Format::Insns | Format::Branches => {
                let listed = if self.format == Format::Insns {
                    Listed::Instructions
                } else {
                    Listed::Branches
                };
                let mut listing = Listing::new(listed, function.clone(), axis()?, style, out);
                let ledger = selected.follow(&mut listing)?;
                view.ensure_found(listing.has_lines()).map(|()| ledger)
            }
            Format::Calls => {
                let axis = axis()?;
                self.follow_calls(selected, axis, CallTree::new(axis, style, out)?, &view)
            }
            Format::Profile if self.shape.inclusive => {
                let axis = axis()?;
                let profile = InclusiveProfile::new(axis, view, BufWriter::new(out));
                selected.follow(&mut Stacks::new(profile, axis, self.detail()))
            }
            Format::Profile if view.by == Grouping::Line => {
                count(selected, out, |ledger, hits: Hits, out| {
                    report::write_line_profile(&hits, &ledger.images, &view, out)
                })
            }
            Format::Profile => count(selected, out, |ledger, profile: Profile, out| {
                profile.write(&ledger.images, &view, out)
            }),
            Format::Latency => {
                let axis = axis()?;
                self.follow_calls(
                    selected,
                    axis,
                    Latency::new(axis, view.clone(), BufWriter::new(out)),
                    &view,
                )
            }
            Format::Folded | Format::Flamegraph => {
                let axis = axis()?;
                let rendering = if self.format == Format::Folded {
                    Rendering::Lines
                } else {
                    Rendering::FlameGraph
                };
                let folded = Folded::new(axis, rendering, view, *max_depth, BufWriter::new(out));
                selected.follow(&mut Stacks::new(folded, axis, self.detail()))
            }
            Format::Perfetto => {
                let axis = axis()?;
                let timeline = Timeline::new(axis, out)?.with_samples(&selected.recording.header);
                let ledger = self.follow_calls(selected, axis, timeline, &view)?;
                if !axis.is_time() && ledger.samples.count() > 0 {
                    note::<Self>(
                        "samples have no place on an axis of instructions, and are left out",
                    );
                }
                Ok(ledger)
            }
            Format::Tables => {
                let folder = self.output.as_deref().filter(|&path| path != "-");
                let usage = || UsageError("tables are a folder of files: give -o FOLDER".into());
                let (folder, axis) = (folder.with_context(usage)?, axis()?);
                let tables = Tables::new(folder, &selected.recording.header, &self.options, axis)?;
                let mut stacks = self.stacks(axis, tables, &view);
                let (ledger, profile) = selected.follow_and_count(&mut stacks)?;
                view.ensure_found(stacks.observer.found_function())?;
                // A mistaken selection must not replace good tables with empty ones.
                if ledger.ending.failure.is_none() {
                    self.check_selection(&ledger)?;
                }
                stacks.observer.inner.commit(&ledger, &profile).map(|()| ledger)
            }
            Format::Lcov => count(selected, out, |ledger, hits: Hits, out| {
                let mut coverage = Coverage::new(&hits, &ledger.images, module.as_deref())?;
                if !self.shape.all_sources
                    && let absent @ 1.. = coverage.keep_present()?
                {
                    note::<Self>(&format!(
                        "{absent} source file(s) are not on this machine; --all-sources covers them too"
                    ));
                }
                Ok(coverage.write(out)?)
            }),
            Format::Bolt => count(selected, out, |ledger, hits: Hits, out| {
                let path = report::write_bolt(&hits, &ledger.images, module.as_deref(), out)?;
                if module.is_none() {
                    note::<Self>(&format!(
                        "this is the profile of {path}; --module chooses another"
                    ));
                }
                Ok(())
            }),
        }
    }

    /// The axis that was asked for, or the best that there is.
    fn axis(&self, setup: &Setup) -> Result<Axis> {
        let needs_time = matches!(self.shape.min_duration, Some(Length::Nanos(_)));
        let axis = match (self.shape.axis, self.format) {
            (Some(AxisChoice::Time), _) => {
                Axis::Time(clock(setup).context("--axis time: the recording has no timing")?)
            }
            (Some(AxisChoice::Instructions), _) | (None, Format::Folded | Format::Flamegraph) => {
                Axis::Instructions
            }
            (None, _) => Axis::time_of(setup).unwrap_or_else(|why| {
                note::<Self>(&format!("{why}, so positions and durations are in instructions"));
                Axis::Instructions
            }),
        };
        let usage = "the axis is instructions, so --min-duration takes a number of them";
        ensure!(axis.is_time() || !needs_time, UsageError(usage.into()));
        Ok(axis)
    }

    fn detail(&self) -> Detail {
        match (self.shape.by, self.shape.inline) {
            (Some(Grouping::Line), _) => Detail::Lines,
            (_, true) => Detail::Inlined,
            (_, false) => Detail::Functions,
        }
    }

    fn max_calls(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.shape.max_calls.unwrap_or(DEFAULT_MAX_CALLS))
            .filter(|_| self.format == Format::Perfetto)
    }

    fn stacks<O: Observer>(&self, axis: Axis, observer: O, view: &View) -> Stacks<Narrowed<O>> {
        let Shape { min_duration, max_depth, .. } = self.shape;
        let (function, max_calls) = (view.function.clone(), self.max_calls());
        let narrowing = Narrowing { function, min_duration, max_depth, max_calls };
        Stacks::new(Narrowed::new(observer, narrowing), axis, self.detail())
    }

    /// Shows `observer` the calls that the options leave.
    fn follow_calls(
        &self,
        selected: Selected,
        axis: Axis,
        observer: impl Observer,
        view: &View,
    ) -> Result<Ledger> {
        let mut stacks = self.stacks(axis, observer, view);
        let ledger = selected.follow(&mut stacks)?;
        if let Some((floor, calls)) = stacks.observer.floor().zip(self.max_calls()) {
            note::<Self>(&format!(
                "so that the viewer can open it, the timeline leaves out short calls after the first \
                 {calls} (in the end, those under {floor} ns or instructions): narrow it with --time, \
                 --function or --min-duration, or raise --max-calls"
            ));
        }
        view.ensure_found(stacks.observer.found_function()).map(|()| ledger)
    }

    /// Says what the report itself does not.
    fn check(&self, ledger: &Ledger) -> Result<()> {
        let total = ledger.total();
        if let (false, gaps @ 1..) = (self.format.shows_gaps(), total.gap_count()) {
            note::<Self>(&format!(
                "the counts leave out the flow in {gaps} gap(s), which the summary explains"
            ));
        }
        if let (true, bytes @ 1..) = (self.format != Format::Summary, ledger.unattributed_bytes) {
            note::<Self>(&format!(
                "{bytes} bytes of trace have no known thread, and were not decoded"
            ));
        }
        ledger.ending.result()?;
        self.check_selection(ledger)
    }

    fn check_selection(&self, ledger: &Ledger) -> Result<()> {
        let total = ledger.total();
        let is_empty =
            total.tally.instructions == 0 && total.gaps.is_empty() && ledger.samples.count() == 0;
        ensure!(
            !(is_empty && self.options.time.is_some()),
            "nothing that is selected ran in that --time; the summary gives the earliest timestamp"
        );
        let narrowed = !self.options.tid.is_empty() || !self.options.pid.is_empty();
        ensure!(
            !narrowed || ledger.threads().next().is_some(),
            "no traced thread has that --tid or --pid; the summary lists them"
        );
        Ok(())
    }
}

/// Counts, and then has `write` make a report of that.
fn count<C: Counter>(
    selected: Selected,
    out: &File,
    write: impl FnOnce(&Ledger, C, &mut BufWriter<&File>) -> Result<()>,
) -> Result<Ledger> {
    let (timings, mut out) = (selected.recording.timings.clone(), BufWriter::new(out));
    let (ledger, counter) = selected.count()?;
    timings.measure("report", || write(&ledger, counter, &mut out))?;
    out.flush()?;
    Ok(ledger)
}
