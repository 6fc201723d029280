use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=rare.ld");
    if var("CARGO_CFG_TARGET_ENV").is_ok_and(|libc| libc == "musl") {
        println!("cargo::rustc-link-arg-bins=-Wl,-T,{}/rare.ld", var("CARGO_MANIFEST_DIR").unwrap_or_default());
    }
}
