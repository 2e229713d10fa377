//! A snapshot is the end of what a whole recording holds at that moment.

use std::fs;

use object::{Object, ObjectSymbol};
use ptpipe_collector::Snapshot;
use ptpipe_collector::software::Error;

use crate::harness::{BARE, Program, assert_same, record};

const SIZE: usize = 4096;

fn snapshot(trigger: Option<&str>) -> Snapshot {
    Snapshot { size: SIZE, trigger: trigger.map(str::to_owned) }
}

fn assert_is_tail(tail: &[u64], whole: &[u64]) {
    assert!((SIZE..whole.len() / 10).contains(&tail.len()), "{}", tail.len());
    assert_same(tail, &whole[whole.len() - tail.len()..]);
}

#[test]
fn it_leads_up_to_a_crash_or_to_a_trigger() {
    let Some(program) = Program::build(BARE, "crash.c") else { return };
    let run = |snapshot: Option<&Snapshot>| record(program.command(&["null", "long"]), snapshot);
    let whole = run(None);
    let flow = whole.flow();
    assert_is_tail(&run(Some(&snapshot(None))).flow(), &flow);

    let file = fs::read(&program.path).unwrap();
    let trigger =
        object::File::parse(&*file).unwrap().symbol_by_name("milestone").unwrap().address();
    let reached = flow.iter().position(|&address| address == trigger).unwrap();
    let triggered = run(Some(&snapshot(Some("milestone"))));
    assert_is_tail(&triggered.flow(), &flow[..reached]);
    assert_eq!(triggered.status(), whole.status());

    let misspelt = run(Some(&snapshot(Some("millstone"))));
    assert!(matches!(misspelt.result, Err(Error::NoTrigger(_))));
    assert_is_tail(&misspelt.flow(), &flow);
}

#[test]
fn a_later_thread_can_hit_the_trigger() {
    let Some(program) = Program::build(BARE, "family.c") else { return };
    let recorded = record(program.command(&[]), Some(&snapshot(Some("second"))));
    assert_eq!(recorded.status().code(), Some(7));
    // The children come after the trigger, and the first thread may not have begun.
    assert!((2..=3).contains(&recorded.flows().len()));
}
