//! What a machine can record, found by trying it.

use bytesize::ByteSize;
use itertools::Itertools;
use ptpipe_decoder::ids::Tid;

use super::perf::{self, Place};
use super::{Error, EventSpec, Machine};

/// One thing that a machine can or cannot do.
#[derive(Debug)]
pub struct Finding {
    /// What it is about.
    pub subject: &'static str,
    /// What works, or else the cause and the remedy.
    pub outcome: Result<String, String>,
}

impl Machine {
    /// Tries each kind of tracing. The first two findings decide whether the default mode works.
    ///
    /// The events are never enabled. Without PT a software event tries the permissions.
    pub fn check(&self) -> Vec<Finding> {
        let pmu = self.pmu();
        let permitted = if pmu.is_ok() { "permitted" } else { "permitted, were there PT" };
        let try_open = |kernel: bool, place: Place<'_>| {
            let mut attr = match &pmu {
                Ok(pmu) => perf::attr(pmu.kind, EventSpec::default().resolve(pmu, None)?.bits),
                Err(_) => perf::dummy(),
            };
            attr.set_disabled(1);
            attr.set_exclude_kernel((!kernel).into());
            self.open(&attr, place).map(|_| permitted.to_owned())
        };
        let cpus = self.online_cpus().and_then(|online| {
            online.iter().try_for_each(|cpu| try_open(false, Place::Cpu(cpu, None)).map(drop))?;
            Ok(format!("{permitted}; CPUs {online} are online"))
        });
        let memory = self.lockable().map_or("no limit".into(), |bytes| {
            format!(
                "{} in all; `ulimit -l` and the sysctl kernel.perf_event_mlock_kb raise it",
                ByteSize(bytes)
            )
        });
        let (user, kernel) = [false, true].map(|k| try_open(k, Place::Thread(Tid(0)))).into();
        let offer = pmu.map(|pmu| {
            format!("{}; {} address filters", pmu.terms().join(" "), pmu.address_ranges())
        });
        [
            ("Intel PT", offer),
            ("user code", user),
            ("kernel code", kernel),
            ("per-CPU tracing", cpus),
            ("locked memory", Ok::<_, Error>(memory)),
        ]
        .map(|(subject, outcome)| Finding { subject, outcome: outcome.map_err(|e| e.describe()) })
        .into()
    }
}
