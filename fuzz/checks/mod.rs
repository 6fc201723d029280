//! What must hold for any input to each parser, and valid inputs to start from.
//!
//! The fuzz targets run these checks under libFuzzer. `wire-nostd/tests/parsers.rs` runs them on seeded mutations.

pub mod frames;
pub mod json;
pub mod links;
pub mod messages;
pub mod release;
pub mod ssh;

/// One fuzz target.
pub struct Target {
    pub name: &'static str,
    /// Panics if a property fails. Returns whether the parser accepted the input.
    pub check: fn(&[u8]) -> bool,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    Target { name: "json", check: json::check, seeds: json::seeds },
    Target { name: "messages", check: messages::check, seeds: messages::seeds },
    Target { name: "words", check: messages::check_words, seeds: messages::word_seeds },
    Target { name: "frames", check: frames::check, seeds: frames::seeds },
    Target { name: "node_link", check: links::check_node, seeds: links::node_seeds },
    Target { name: "plane_link", check: links::check_plane, seeds: links::plane_seeds },
    Target { name: "release", check: release::check, seeds: release::seeds },
    Target { name: "ssh_records", check: ssh::check_record, seeds: ssh::record_seeds },
    Target { name: "ssh_commands", check: ssh::check_command, seeds: ssh::command_seeds },
];

pub fn target(name: &str) -> &'static Target {
    TARGETS.iter().find(|target| target.name == name).expect("no such target")
}
