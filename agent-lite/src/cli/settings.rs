//! The verbs that change what is stored. Each tells a running agent.

use std::io::Read;

use lexopt::Parser;
use limpet_link::printable;
use limpet_wire::json::Object;
use limpet_wire::link::Profile;
use limpet_wire::policy::Class;
use rustix::process::Signal;

use super::{Arguments, Failure, say};
use crate::config::{self, Config};
use crate::enroll::{self, Enrollment};
use crate::home::Home;
use crate::policy::{self, Policy, Target};
use crate::settings::{self, Maintenance};
use crate::{Context, Result, agent, json, link, update};

fn usage<T>(message: &str) -> Result<T, Failure> {
    Err(Failure::Usage(message.into()))
}

/// `-` stands for standard input, which keeps a secret out of the process list.
fn secret(word: String) -> Result<String> {
    if word != "-" {
        return Ok(word);
    }
    std::io::read_to_string(std::io::stdin().take(16 * 1024)).context("cannot read standard input")
}

pub fn enroll(parser: Parser) -> Result<(), Failure> {
    let valued = ["name", "server", "key", "proxy", "panes", "publisher"];
    let arguments = Arguments::read(parser, &["insecure-http", "force"], &valued, 16)?;
    let mut enrollment = Enrollment { name: arguments.get("name"), ..Enrollment::default() };
    enrollment.route.insecure_http = arguments.has("insecure-http");
    match (arguments.words.is_empty(), arguments.get("server"), arguments.get("key")) {
        (false, None, None) => enrollment.set_join(&secret(arguments.words.concat())?)?,
        (true, Some(url), Some(key)) => {
            enrollment.route.set_urls(&[url])?;
            enrollment.setup_key = secret(key)?;
        }
        _ => return usage("enroll takes a join string, or else --server and --key"),
    }
    enrollment.route.set_proxy(&arguments.get("proxy").unwrap_or_default())?;
    enrollment.publisher = arguments.get("publisher").map(|key| update::parse_publisher(&key)).transpose()?;
    enrollment.tmux = config::wants_tmux(arguments.get("panes").as_deref().unwrap_or("keeper"))?;
    let home = Home::locate()?;
    if Config::exists(&home) && !arguments.has("force") {
        let Config { name, route, .. } = Config::load(&home)?;
        return Err(format!(
            "this board is already enrolled as {name} at {}; add --force to replace that",
            route.urls[0]
        )
        .into());
    }
    let enrolled = agent::block_on(enrollment.run(&home)).map_err(String::from)?;
    say(&printable(&format!("Enrolled as {} at {}.", enrolled.config.name, enrolled.config.route.urls[0])));
    if enrolled.pending {
        say("It waits for approval: run `limpet node approve` on the plane.");
    }
    if !home.signal(Signal::HUP) {
        say("Unless a service starts it, start the agent with `limpet-agent run`.");
    }
    Ok(())
}

pub fn configure(parser: Parser) -> Result<(), Failure> {
    let options = ["key", "server", "proxy", "panes"];
    let arguments = Arguments::read(parser, &["force"], &options, 0)?;
    if !options.iter().any(|option| arguments.has(option)) {
        return usage("configure needs --key, --server, --proxy or --panes");
    }
    let home = Home::locate()?;
    let mut config = Config::load(&home)?;
    if let Some(key) = arguments.get("key") {
        (config.node_key, config.previous_key) = (config::checked_key(&secret(key)?)?, None);
    }
    if let Some(proxy) = arguments.get("proxy") {
        config.route.set_proxy(&proxy)?;
    }
    if let Some(backend) = arguments.get("panes") {
        config.tmux = config::wants_tmux(&backend)?;
    }
    match &arguments.all("server")[..] {
        [] => {}
        [url] => drop(config.try_url(url)?),
        urls => config.set_urls(urls)?,
    }
    // This may be typed in a pane, where a wrong proxy or list would cut off the one who typed it.
    let risky = arguments.has("proxy") || arguments.all("server").len() > 1;
    if risky
        && !arguments.has("force")
        && config.profile == Profile::Limpet1
        && link::state(&home).0
        && home.running().is_some()
    {
        super::status::probe(&config)
            .context("nothing was changed, since the plane would be out of reach (--force overrides)")?;
    }
    config.save(&home)?;
    say(if home.signal(Signal::HUP) { "Saved. The agent is dialing again." } else { "Saved." });
    Ok(())
}

pub fn maintenance(parser: Parser) -> Result<(), Failure> {
    let (arguments, home) = (Arguments::read(parser, &["json"], &[], 1)?, Home::locate()?);
    let mut state = Maintenance::load(&home);
    let on = match &*arguments.words.concat().to_ascii_lowercase() {
        "" | "status" => None,
        "on" => Some(true),
        "off" => Some(false),
        _ => return usage("maintenance is `on` or `off`"),
    };
    if let Some(on) = on {
        let changed_at =
            settings::stamp_after(state.as_ref().map_or("", |last| &last.changed_at), limpet_link::now().wall_ms);
        state.insert(Maintenance { on, changed_at }).save(&home)?;
        home.signal(Signal::USR1);
    }
    let on = state.as_ref().is_some_and(|state| state.on);
    if arguments.has("json") {
        say(&json(&Object(&[("on", &on), ("changedAt", &state.as_ref().map(|state| state.changed_at.as_str()))])));
    } else {
        say(if on { "Maintenance is on: new panes are refused." } else { "Maintenance is off." });
    }
    Ok(())
}

pub fn policy(parser: Parser) -> Result<(), Failure> {
    let (arguments, home) = (Arguments::read(parser, &["json"], &[], 256)?, Home::locate()?);
    let line = arguments.words.join(" ").to_ascii_lowercase().replace(',', " ");
    let mut words = line.split_whitespace();
    let (verb, items): (_, Vec<&str>) = (words.next().unwrap_or("show"), words.collect());
    let classes = || {
        let unknown = |name| format!("{name} is no class; use terminal, exec, files, forward, service, update or ssh");
        let named = items.iter().filter(|name| **name != "none");
        named.map(|name| Class::parse(name).ok_or_else(|| Failure::Usage(unknown(name)))).collect::<Result<Vec<_>, _>>()
    };
    let mut policy = if verb == "reset" { Policy::default() } else { Policy::load(&home)? };
    match (verb, items.is_empty()) {
        ("show" | "reset", true) => {}
        ("set", false) => policy.classes = classes()?,
        ("allow", false) => policy.classes.extend(classes()?),
        ("deny", false) => classes().map(|denied| policy.classes.retain(|class| !denied.contains(class)))?,
        ("forward", false) => {
            if let Some(item) = items.iter().find(|item| Target::parse(item).is_none()) {
                return usage(&format!("{item} is no target; use loopback, any, HOST[:PORT] or NETWORK/BITS[:PORT]"));
            }
            policy.forward = items.iter().map(|&item| item.into()).collect();
        }
        _ => return usage("policy takes `set`, `allow`, `deny` or `forward` with a list, or `reset`"),
    }
    if verb != "show" {
        policy.with_json(|content| home.store(policy::FILE, content))?;
    }
    if arguments.has("json") {
        say(&policy.with_json(json));
    } else {
        say(&printable(&format!("allowed     {}", policy.summary())));
        say(&printable(&format!("forward to  {}", policy.forward.join(" "))));
    }
    // A new link ends the streams that the old policy let in, and tells the plane.
    if verb != "show" {
        home.signal(Signal::HUP);
    }
    Ok(())
}

pub fn unenroll(parser: Parser) -> Result<(), Failure> {
    Arguments::read(parser, &[], &[], 0)?;
    let home = Home::locate()?;
    let was_enrolled = Config::exists(&home);
    // The policy is the board's own, and stays.
    for file in [config::FILE, enroll::IDENTITY, settings::ALLOWED_DIRS, settings::MAINTENANCE] {
        home.remove(file)?;
    }
    say(if was_enrolled {
        "Unenrolled. Remove the node on the plane with `limpet node delete`."
    } else {
        "Not enrolled."
    });
    home.signal(Signal::HUP);
    Ok(())
}
