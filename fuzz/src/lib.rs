//! Runs the checks under libFuzzer.

#[path = "../checks/mod.rs"]
mod checks;

use std::path::Path;

/// Writes a target's seeds into its corpus, before libFuzzer reads that.
pub fn plant_seeds(name: &str) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(name);
    std::fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in (checks::target(name).seeds)().iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}

pub fn run(name: &str, input: &[u8]) {
    (checks::target(name).check)(input);
}

/// Declares a fuzz target for the check that is named like its binary.
#[macro_export]
macro_rules! target {
    () => {
        libfuzzer_sys::fuzz_target!(
            init: $crate::plant_seeds(env!("CARGO_BIN_NAME")),
            |input: &[u8]| $crate::run(env!("CARGO_BIN_NAME"), input)
        );
    };
}
