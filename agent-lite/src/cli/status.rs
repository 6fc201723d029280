//! `status`: what the board knows, without its secrets.

use lexopt::Parser;
use limpet_link::printable;
use limpet_wire::json::{List, Nullable, Object};
use limpet_wire::link::Profile;

use super::{Arguments, Failure, say};
use crate::config::{self, Config};
use crate::home::{self, Home};
use crate::policy::Policy;
use crate::settings::Maintenance;
use crate::{Result, agent, json, link, log, texts};

/// The first URL that completes a handshake, or why the first one did not.
pub fn probe(config: &Config) -> Result<&str> {
    let mut failure = None;
    for (index, url) in config.route.urls.iter().enumerate() {
        match agent::block_on(link::probe(config, index)) {
            Ok(()) => return Ok(url),
            Err(error) => drop(failure.get_or_insert(error)),
        }
    }
    Err(failure.unwrap_or_default())
}

pub fn status(parser: Parser) -> Result<(), Failure> {
    let (arguments, home) = (Arguments::read(parser, &["json", "probe"], &[], 0)?, Home::locate()?);
    let config = Config::load(&home)?;
    let pid = home.running().map(|pid| pid.as_raw_nonzero().get());
    if arguments.has("probe") && pid.is_some() && config.profile == Profile::Plain {
        return Err("on plain protocol 14 a probe would evict the running agent; stop that first".to_string().into());
    }
    let probed = arguments.has("probe").then(|| probe(&config)).transpose()?;
    let (connected, detail) =
        if pid.is_some() { link::state(&home) } else { (false, "the agent is not running".into()) };
    let maintenance = Maintenance::load(&home).is_some_and(|state| state.on);
    let policy = Policy::load(&home).unwrap_or_else(|error| {
        log::warn(&error);
        Policy { classes: Vec::new(), forward: Vec::new() }
    });
    let proxy = config.route.proxy.as_deref().map(config::without_password);
    let panes = home::names_in(&home.run.join("panes")).len() as u32;
    let (dir, log) = (home.dir.to_string_lossy(), log::path(&home));
    if arguments.has("json") {
        say(&json(&Object(&[
            ("version", &crate::version()),
            ("name", &config.name.as_str()),
            ("nodeId", &config.node_id.as_str()),
            ("profile", &config.profile.name()),
            ("urls", &List::Of(&texts(&config.route.urls))),
            ("proxy", &Nullable(proxy)),
            ("running", &pid.is_some()),
            ("pid", &Nullable(pid)),
            ("connected", &connected),
            (if connected { "url" } else { "error" }, &detail.as_str()),
            ("probed", &probed),
            ("backend", &config.backend()),
            ("panes", &panes),
            ("maintenance", &maintenance),
            ("policy", &List::Of(&policy.class_names())),
            ("home", &&*dir),
            ("runDir", &&*home.run.to_string_lossy()),
            ("log", &&*log.to_string_lossy()),
        ])));
        return Ok(());
    }
    for (label, value) in [
        ("node", Some(format!("{} ({})", config.name, config.node_id))),
        ("plane", Some(format!("{} ({})", config.route.urls.join(" "), config.profile.name()))),
        ("proxy", proxy.map(Into::into)),
        ("agent", pid.map(|pid| format!("{}, running as process {pid}", crate::version()))),
        ("link", Some(format!("{} {detail}", if connected { "connected to" } else { "down:" }))),
        ("probe", probed.map(|url| format!("{url} knows this board"))),
        ("panes", Some(format!("{panes} ({})", config.backend()))),
        ("maintenance", maintenance.then(|| "on".into())),
        ("policy", Some(policy.summary())),
        ("home", Some(dir.into())),
        ("log", Some(log.to_string_lossy().into())),
    ] {
        value.inspect(|value| say(&printable(&format!("{label:12} {value}"))));
    }
    Ok(())
}
