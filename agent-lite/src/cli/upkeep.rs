//! The verbs `service` and `update`.

use lexopt::Parser;
use limpet_link::printable;
use limpet_wire::json::{Nullable, Object};

use super::{Arguments, Failure, say};
use crate::home::Home;
use crate::{json, service, update};

pub fn service(parser: Parser) -> Result<(), Failure> {
    let verb = Arguments::read(parser, &[], &[], 1)?.words.pop().unwrap_or_else(|| "status".into());
    if !["install", "uninstall", "start", "stop", "restart", "status"].contains(&&*verb) {
        return Err(Failure::Usage("service takes install, uninstall, start, stop, restart or status".into()));
    }
    say(&service::verb(&Home::locate()?, &verb)?);
    Ok(())
}

pub fn update(parser: Parser) -> Result<(), Failure> {
    let (arguments, home) = (Arguments::read(parser, &["json"], &[], 2)?, Home::locate()?);
    match &arguments.words[..] {
        [] => {}
        [verb, key] if verb == "pin" => update::pin_publisher(&home, &update::parse_publisher(key)?)?,
        _ => {
            return Err(Failure::Usage(
                "update takes `pin KEY`; the plane starts updates, with `limpet update`".into(),
            ));
        }
    }
    let (stamp, stored) = (update::stamp(), update::stored_record(&home));
    let (publisher, last) = (update::publisher(&home).map(|key| key.to_string()), update::report(&stored));
    if arguments.has("json") {
        let (publisher, last) = (Nullable(publisher.as_deref()), Nullable(last));
        let (version, target) = (&stamp.version, &stamp.target);
        say(&json(&Object(&[("version", version), ("target", target), ("publisher", &publisher), ("last", &last)])));
        return Ok(());
    }
    say(&format!("agent       {} for {}", stamp.version, stamp.target));
    say(&format!("publisher   {}", publisher.as_deref().unwrap_or("none, so every update is refused")));
    if let Some(last) = last {
        let reason = last.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        say(&printable(&format!("last update {} to {}, {}{reason}", last.from, last.to, last.outcome)));
    }
    Ok(())
}
