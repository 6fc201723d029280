//! The agent's version and target, kept where `limpet release` can read them from the file.

use limpet_wire::release::Stamp;

/// The static agent that suits the machine this one was built for.
const TARGET: &str = cfg_select! {
    all(target_arch = "mips", target_endian = "big") => "mips-unknown-linux-musl",
    all(target_arch = "mips", target_endian = "little") => "mipsel-unknown-linux-musl",
    all(target_arch = "arm", target_abi = "eabi") => "armv7-unknown-linux-musleabi",
    all(target_arch = "arm", target_feature = "v7") => "armv7-unknown-linux-musleabihf",
    target_arch = "arm" => "arm-unknown-linux-musleabihf",
    target_arch = "aarch64" => "aarch64-unknown-linux-musl",
    target_arch = "x86_64" => "x86_64-unknown-linux-musl",
    _ => "unknown",
};

static LINE: [u8; 96] = Stamp { version: env!("CARGO_PKG_VERSION"), target: TARGET }.line();

pub fn stamp() -> Stamp<'static> {
    // Hidden from the optimiser, which would otherwise drop the line from the file.
    Stamp::find(std::hint::black_box(&LINE)).expect("the version is X.Y.Z")
}
