//! The call-stack model, on flow that a compiler will not produce to order.

use crate::harness::row;
use crate::script::Script;

#[test]
fn callers_are_inferred_from_returns() {
    let saved = Script::begin("c", 8).call("leaf").ret().ret_to("b", 8).nop().ret_to("a", 8).save();
    let expected = ["c [running] {", "  leaf", "} c", "b [inferred]", "a [inferred] [unfinished]"];
    assert_eq!(saved.tree(""), expected);
    let stacks = [("a", 1), ("a;b", 2), ("a;b;c", 2), ("a;b;c;leaf", 1)];
    assert_eq!(saved.stacks(""), stacks.map(|(stack, weight)| (stack.into(), weight)));
    let profile = &saved.json("-f profile --inclusive")["functions"];
    assert_eq!(
        (&row(profile, "a")["inclusive_instructions"], &row(profile, "a")["calls"]),
        (&6.into(), &0.into())
    );
}

#[test]
fn recursion_counts_once_also_when_it_is_inferred() {
    let saved =
        Script::begin("f", 8).call("f").ret().ret_to("f", 16).nop().ret_to("main", 8).save();
    assert_eq!(
        row(&saved.json("-f profile --inclusive")["functions"], "f")["inclusive_instructions"],
        5
    );
}

#[test]
fn a_gap_ends_the_calls_and_returns_bring_their_callers_back() {
    let saved =
        Script::begin("main", 0).call("a").call("b").overflow("c", 8).ret_to("main", 8).save();
    let tree = saved.tree("");
    assert_eq!(tree[..3], ["main {", "  a [gap]", "} main [gap]"]);
    assert!(tree[3].contains("overflow"), "{tree:?}");
    assert_eq!(tree[4..], ["c [running]", "main [inferred] [unfinished]"]);
}

#[test]
fn a_call_into_missing_code_keeps_the_stack() {
    let mut script = Script::begin("main", 0);
    let back = script.call("a").ip + 2;
    // The script still has the return address of the missing function.
    let saved = script.call("missing_clock").go(back).ret_to("main", 2).save();
    let tree = saved.tree("");
    assert_eq!(tree[..3], ["main {", "  a {", "    missing_clock {"]);
    assert!(tree[3].contains("in missing_clock: missing code"), "{tree:?}");
    assert_eq!(tree[4..], ["    } missing_clock", "  } a", "} main [unfinished]"]);
}

#[test]
fn a_traced_interrupt_nests_under_what_it_interrupts() {
    let saved = Script::begin("main", 0)
        .call("a")
        .nop()
        .interrupt("irq")
        .call("tick")
        .ret()
        .iret()
        .ret()
        .save();
    let expected = [
        "main {",
        "  a {",
        "    irq [interrupt] {",
        "      tick",
        "    } irq",
        "  } a",
        "} main [unfinished]",
    ];
    assert_eq!(saved.tree(""), expected);
}

#[test]
fn a_callback_from_filtered_code_nests_under_its_caller() {
    let mut script = Script::begin("main", 0);
    script.call("sort").call_out().resume("compare", 0).ret_out().resume("compare", 0).ret_out();
    let saved = script.resume("sort", 2).ret().save();
    let compare = "    compare [interrupt]";
    assert_eq!(
        saved.tree(""),
        ["main {", "  sort {", compare, compare, "  } sort", "} main [unfinished]"]
    );
}

#[test]
fn a_coroutine_that_switches_by_jumps_resumes_its_own_stack() {
    let mut script = Script::begin("main", 0);
    script.call("switch").jump("coroutine", 0).call("deep").call("switch").jump("main", 2);
    let saved = script.call("switch").jump("deep", 2).call("work").ret().save();
    let stacks = saved.stacks("");
    assert!(stacks.contains(&("coroutine;deep;work".into(), 1)), "{stacks:?}");
}
