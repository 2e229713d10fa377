//! Counting steps, which is all that a summary, a profile or coverage needs.

use super::{Pause, Step, StepCache, StepId};

/// How often each step ran.
#[derive(Debug, Default)]
pub struct Counts {
    counters: Vec<Counter>,
}

#[derive(Clone, Copy, Debug)]
struct Counter {
    count: u64,
    /// The step's tally in one word, so that one addition sums all of it.
    weight: u64,
}

/// The bits of a weight for each kind of pause, which also limits the steps in one sum.
const PAUSE_BITS: u32 = 11;
const PAUSE_MASK: u64 = (1 << PAUSE_BITS) - 1;

/// What some steps add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Instructions that ran.
    pub instructions: u64,
    /// Times that tracing paused with [`Pause::Hardware`].
    pub hardware_pauses: u64,
    /// Times that tracing paused with [`Pause::Software`].
    pub software_pauses: u64,
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.hardware_pauses += other.hardware_pauses;
        self.software_pauses += other.software_pauses;
    }
}

impl Counts {
    /// Counts `steps`, and returns what they add up to.
    #[inline]
    pub fn add(&mut self, steps: &[StepId], cache: &StepCache) -> Tally {
        if self.counters.len() < cache.len() {
            self.grow(cache);
        }
        let counters = self.counters.as_mut_slice();
        let mut tally = Tally::default();
        for steps in steps.chunks(PAUSE_MASK as usize) {
            let mut sum = 0;
            each(steps, |step| {
                let counter = &mut counters[step.index()];
                counter.count += 1;
                sum += counter.weight;
            });
            tally += Tally {
                instructions: sum >> (2 * PAUSE_BITS),
                hardware_pauses: sum & PAUSE_MASK,
                software_pauses: sum >> PAUSE_BITS & PAUSE_MASK,
            };
        }
        tally
    }

    #[cold]
    fn grow(&mut self, cache: &StepCache) {
        let known = self.counters.len();
        self.counters.extend((known..cache.len()).map(|id| {
            let step = cache.step(StepId::at(id));
            let pause = match step.pause {
                None => 0,
                Some(Pause::Hardware) => 1,
                Some(Pause::Software) => 1 << PAUSE_BITS,
            };
            Counter { count: 0, weight: step.instructions() << (2 * PAUSE_BITS) | pause }
        }));
    }

    /// Each step that ran, with its count. Starts afresh, as [`super::Sink::forget`] requires.
    pub fn take<'a>(
        &mut self,
        cache: &'a StepCache,
    ) -> impl Iterator<Item = (Step<'a>, u64)> + use<'a> {
        let counters = (0..).zip(std::mem::take(&mut self.counters));
        counters
            .filter(|(_, counter)| counter.count > 0)
            .map(|(id, counter)| (cache.step(StepId::at(id)), counter.count))
    }
}

/// Visits each step, in an unrolled loop.
#[inline(always)]
pub(super) fn each(steps: &[StepId], mut visit: impl FnMut(StepId)) {
    let (groups, rest) = steps.as_chunks::<8>();
    groups.iter().for_each(|&group| group.into_iter().for_each(&mut visit));
    rest.iter().copied().for_each(visit);
}
