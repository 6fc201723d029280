//! Bundles the console (web/) and writes the table through which src/console.rs embeds it.
//! The work happens in a copy under OUT_DIR, so the sources may be read-only.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

const LOCK: &str = "package-lock.json";
const SOURCES: [&str; 5] = ["src", "build.js", "tsconfig.json", "package.json", LOCK];

fn main() -> io::Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let web = out.join("web");
    fs::create_dir_all(&web)?;
    if web.join("src").exists() {
        fs::remove_dir_all(web.join("src"))?;
    }
    for source in SOURCES {
        println!("cargo::rerun-if-changed=web/{source}");
        copy(&Path::new("web").join(source), &web.join(source))?;
    }

    let installed = web.join("node_modules/.installed-lock");
    if fs::read(&installed).ok() != Some(fs::read(web.join(LOCK))?) {
        run(&web, "npm", &["ci", "--omit=dev", "--ignore-scripts", "--prefer-offline", "--no-audit"])?;
        fs::copy(web.join(LOCK), installed)?;
    }
    run(&web, "node", &["build.js", "dist"])?;

    let mut names = Vec::new();
    for entry in fs::read_dir(web.join("dist/assets"))? {
        names.extend(entry?.file_name().to_string_lossy().strip_suffix(".gz").map(|name| format!("asset!({name:?})")));
    }
    names.sort();
    fs::write(out.join("console_assets.rs"), format!("&[{}]", names.join(", ")))
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::write(to, fs::read(from)?);
    }
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy(&from.join(&name), &to.join(&name))
    })
}

fn run(dir: &Path, program: &str, args: &[&str]) -> io::Result<()> {
    let status = Command::new(program).args(args).current_dir(dir).status().map_err(|error| {
        io::Error::other(format!(
            "cannot run {program}, which bundles the console: {error}; install Node.js 20 or newer"
        ))
    })?;
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("`{program} {}` failed", args.join(" ")))) }
}
