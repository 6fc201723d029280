//! The fuzz targets' properties, on their seeds and on seeded mutations of them.

#[path = "../../fuzz/checks/mod.rs"]
mod checks;

use fastrand::Rng;
use limpet_wire::json::{MAX_DEPTH, Value};

const TOKENS: &[&str] = &[
    "\"",
    "\\",
    "\\u",
    "\\ud800",
    "\\udc00",
    "{",
    "}",
    "[",
    "]",
    ",",
    ":",
    " ",
    "\n",
    "\0",
    "null",
    "true",
    "-",
    "0",
    "7",
    ".",
    "e",
    "=",
    "/",
    "..",
    "é",
    "18446744073709551616",
];

fn mutate(rng: &mut Rng, input: &mut Vec<u8>, donor: &[u8]) {
    let start = rng.usize(..=input.len());
    let end = (start + rng.usize(..4)).min(input.len());
    let replacement = match rng.u8(..5) {
        0 => vec![],
        1 => vec![rng.u8(..)],
        2 => donor.iter().skip(rng.usize(..donor.len())).take(rng.usize(..40)).copied().collect(),
        3 => input[start..end].iter().map(|byte| byte ^ 1 << rng.u8(..8)).collect(),
        _ => TOKENS[rng.usize(..TOKENS.len())].into(),
    };
    input.splice(start..end, replacement);
}

fn survives_mutation(name: &str, rounds: usize) {
    let target = checks::target(name);
    let (seeds, mut rng, mut accepted) = ((target.seeds)(), Rng::with_seed(14), 0);
    for seed in &seeds {
        assert!((target.check)(seed), "the seed {} is refused", seed.escape_ascii());
    }
    for _ in 0..rounds {
        let mut input = seeds[rng.usize(..seeds.len())].clone();
        for _ in 0..rng.usize(1..4) {
            let donor = &seeds[rng.usize(..seeds.len())];
            mutate(&mut rng, &mut input, donor);
        }
        let outcome = std::panic::catch_unwind(|| (target.check)(&input));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("on {}", input.escape_ascii())));
    }
    assert!(0 < accepted && accepted < rounds, "{accepted} of {rounds} accepted, so one side went untested");
}

#[test]
fn json_agrees_with_serde_json() {
    survives_mutation("json", 30_000);
}

#[test]
fn messages_read_back_what_they_write() {
    survives_mutation("messages", 5_000);
}

#[test]
fn words() {
    survives_mutation("words", 10_000);
}

#[test]
fn frames() {
    survives_mutation("frames", 20_000);
}

#[test]
fn a_node_runs_only_signed_commands() {
    survives_mutation("node_link", 100);
}

#[test]
fn a_plane_admits_only_proven_nodes() {
    survives_mutation("plane_link", 100);
}

#[test]
fn releases() {
    survives_mutation("release", 1_000);
}

#[test]
fn ssh_records_have_one_encoding() {
    survives_mutation("ssh_records", 3_000);
}

#[test]
fn voters_and_requesters_agree_on_any_ssh_command() {
    survives_mutation("ssh_commands", 500);
}

#[test]
fn every_member_of_the_reference_survives_a_round_trip() {
    let json = |text: &str| serde_json::from_str::<serde_json::Value>(text).unwrap();
    for seed in checks::messages::seeds() {
        let seed = str::from_utf8(&seed).unwrap();
        assert!(checks::messages::rewritten(seed).iter().any(|written| json(written) == json(seed)), "{seed}");
    }
}

#[test]
fn nesting_stops_at_the_limit_without_recursion() {
    let nested = |depth: u32| "[".repeat(depth as usize) + &"]".repeat(depth as usize);
    assert!(Value::parse(&nested(MAX_DEPTH)).is_some());
    assert!(Value::parse(&nested(MAX_DEPTH + 1)).is_none());
    assert!(Value::parse(&nested(500_000)).is_none());
}
