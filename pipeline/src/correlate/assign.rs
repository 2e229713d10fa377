//! Deciding which of several tenures each run of a window belongs to.
//!
//! Runs and tenures are both in order, so an assignment is a path through the tenures. The best
//! paths are those that continuity favours. A run on which they disagree has no known owner.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ptpipe_decoder::ids::Tid;

use super::timeline::Tenure;
use super::window::{Run, Window};

/// The most partial paths that are followed at once. A window that needs more is left undecided.
const MAX_PATHS: usize = 256;

/// A tenure that overlaps the window.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub tenure: Tenure,
    /// Where its thread last stopped before the window, and whether that was in this very tenure.
    pub stop: Option<(u64, bool)>,
}

/// How badly a path fits, by order of weight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// A thread stayed on the CPU, yet did not resume where it stopped. Only a signal does that.
    breaks: u32,
    /// A run starts where its thread stopped.
    matches: Reverse<u32>,
    /// A run falls in the tenure of the TSC that ends the window, which probably marks its start.
    late: u32,
}

/// All that a path's future depends on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Situation {
    candidate: usize,
    /// Where each thread that has run in this window stopped, if a later run starts there.
    stops: BTreeMap<Tid, Option<u64>>,
}

struct Node {
    cost: Cost,
    /// The nodes of the run before through which the best paths come.
    sources: Vec<usize>,
}

/// For each run, the candidates that the best paths give it, in order. Empty if there is no path.
pub fn assign(window: &Window, candidates: &[Candidate]) -> Vec<Vec<usize>> {
    let mut choices = vec![Vec::new(); window.runs.len()];
    let Some(layers) = search(window, candidates) else {
        choices.iter_mut().for_each(|choice| choice.extend(0..candidates.len()));
        return choices;
    };
    let last = layers.last().into_iter().flatten();
    let best = last.clone().map(|(_, node)| node.cost).min();
    let mut alive: Vec<_> =
        last.enumerate().filter(|(_, (_, node))| Some(node.cost) == best).map(|(i, _)| i).collect();
    for (layer, choice) in layers.iter().zip(&mut choices).rev() {
        choice.extend(alive.iter().map(|&node| layer[node].0.candidate));
        choice.dedup();
        alive = alive.iter().flat_map(|&node| &layer[node].1.sources).copied().collect();
        alive.sort_unstable();
        alive.dedup();
    }
    choices
}

/// For each run, the situations that paths can be in after it, in order.
fn search(window: &Window, candidates: &[Candidate]) -> Option<Vec<Vec<(Situation, Node)>>> {
    if candidates.len() > MAX_PATHS {
        return None;
    }
    let last_start: BTreeMap<u64, usize> =
        window.runs.iter().zip(0..).filter_map(|(run, i)| Some((run.ip?, i))).collect();
    let origin = (
        Situation { candidate: 0, stops: BTreeMap::new() },
        Node { cost: Cost::default(), sources: Vec::new() },
    );
    let mut layers: Vec<Vec<(Situation, Node)>> = Vec::new();
    for (index, run) in window.runs.iter().enumerate() {
        let matters = |stop: &u64| last_start.get(stop).is_some_and(|&last| last > index);
        let mut layer = BTreeMap::<Situation, Node>::new();
        for (source, (from, node)) in
            layers.last().map_or(std::slice::from_ref(&origin), Vec::as_slice).iter().enumerate()
        {
            for (candidate, choice) in candidates.iter().enumerate().skip(from.candidate) {
                if !fits(window, index, choice.tenure) {
                    continue;
                }
                let before = index
                    .checked_sub(1)
                    .filter(|_| candidate == from.candidate)
                    .map(|i| &window.runs[i]);
                let cost = cost(node.cost, window, run, choice, before, from);
                let mut stops = from.stops.clone();
                stops.extend(choice.tenure.thread.map(|thread| (thread.tid, run.resume)));
                stops.values_mut().for_each(|stop| *stop = stop.filter(matters));
                // No stop is as good as no entry, unless it hides a stop from before the window.
                let hides = |tid| {
                    candidates.iter().any(|c| {
                        c.tenure.thread.is_some_and(|t| t.tid == tid)
                            && c.stop.is_some_and(|(ip, _)| matters(&ip))
                    })
                };
                stops.retain(|&tid, stop| stop.is_some() || hides(tid));
                let node = layer
                    .entry(Situation { candidate, stops })
                    .or_insert(Node { cost, sources: Vec::new() });
                if cost < node.cost {
                    *node = Node { cost, sources: Vec::new() };
                }
                node.sources.extend((cost == node.cost).then_some(source));
            }
        }
        if layer.len() > MAX_PATHS {
            return None;
        }
        layers.push(layer.into_iter().collect());
    }
    Some(layers)
}

/// A run that is under way at a timestamp belongs to whoever had the CPU then.
fn fits(window: &Window, index: usize, tenure: Tenure) -> bool {
    let at_start = index == 0 && window.on_at_start;
    let at_end = index + 1 == window.runs.len() && window.on_at_end;
    (!at_start || tenure.since <= window.since) && (!at_end || tenure.until >= window.until)
}

/// The cost after giving `run` to `choice`, which the run `before` had too, if that is set.
fn cost(
    mut cost: Cost,
    window: &Window,
    run: &Run,
    choice: &Candidate,
    before: Option<&Run>,
    from: &Situation,
) -> Cost {
    let in_window = choice.tenure.thread.and_then(|thread| from.stops.get(&thread.tid));
    let stop = match (before, in_window) {
        (Some(before), _) => before.resume.map(|ip| (ip, true)),
        (None, Some(stop)) => stop.map(|ip| (ip, false)),
        (None, None) => choice.stop,
    };
    match (run.ip, stop) {
        (Some(ip), Some((stop, _))) if ip == stop => cost.matches.0 += 1,
        // Between two tenures it may have run on a CPU that was not traced.
        (Some(_), Some((_, same_tenure))) => cost.breaks += u32::from(same_tenure),
        _ => {}
    }
    cost.late += u32::from(window.restarts && choice.tenure.until >= window.until);
    cost
}
