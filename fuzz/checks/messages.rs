//! Every JSON message, and the short texts that are not JSON.

use base64ct::{Base64, Encoding};
use limpet_wire::command::{self, Command};
use limpet_wire::enroll::{self, Join};
use limpet_wire::envelope::ControlKey;
use limpet_wire::event::{Event, Ready};
use limpet_wire::grid::Grid;
use limpet_wire::json::{self, FromJson, Json, ToJson};
use limpet_wire::kx::Key;
use limpet_wire::link::{Binding, Handshake};
use limpet_wire::policy::Class;
use limpet_wire::{answer, gate};
use serde_json::Value as Theirs;

pub fn seeds() -> Vec<Vec<u8>> {
    include_str!("messages.jsonl").lines().map(Vec::from).collect()
}

/// What each type that accepts `text` writes back.
pub fn rewritten(text: &str) -> Vec<String> {
    fn rewrite<'a, T: FromJson<'a> + ToJson>(text: &'a str) -> Option<String> {
        json::parse::<T>(text).map(|message| Json(&message).to_string())
    }
    macro_rules! each {
        ($($type:ty),*) => {[$(rewrite::<$type>(text).inspect(|once| {
            assert_eq!(rewrite::<$type>(once).as_ref(), Some(once));
        })),*]};
    }
    let link = each!(Command, Event, Ready, Handshake, Binding, enroll::Request, enroll::Reply, ControlKey);
    let answers = each!(answer::LogSlice, answer::Listing, answer::AgentLog, answer::Detection, answer::Cursor, Grid);
    link.into_iter().chain(answers).flatten().collect()
}

pub fn check(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    if let Some(command) = json::parse::<Command<'_>>(text).filter(Command::is_well_formed) {
        assert!(command.deadline_ms() >= 10_000);
        assert!(command.stream().is_none() || Class::of(&command).is_some(), "a stream that no policy can refuse");
    }
    if let Some(ready) = json::parse::<Ready<'_>>(text) {
        assert!(!gate::check(&ready, false).unwrap().close.reason.contains(char::is_control));
    }
    let written = rewritten(text);
    if let Ok(original) = serde_json::from_str(text) {
        for message in &written {
            assert!(is_part_of(&serde_json::from_str(message).unwrap(), &original), "{text} became {message}");
        }
    }
    !written.is_empty()
}

/// Reading may drop members and round numbers up, but it invents nothing.
fn is_part_of(part: &Theirs, whole: &Theirs) -> bool {
    match (part, whole) {
        (Theirs::Object(part), Theirs::Object(_)) => {
            part.iter().all(|(name, member)| whole.get(name).is_some_and(|original| is_part_of(member, original)))
        }
        (Theirs::Number(_), Theirs::Number(_)) => {
            part.as_f64().zip(whole.as_f64()).is_some_and(|(a, b)| (a - b).abs() <= 1.0 + a.abs() * 1e-15)
        }
        _ => part == whole,
    }
}

pub fn word_seeds() -> Vec<Vec<u8>> {
    let key = "zANM_NZD59QZ_FNZQ_WvlCJNpjhsrl6I2vNBZ-nYTQo";
    let join = format!("limpet1,https://a.example,https://[::1]:8443,nsk_abc,{key}");
    [&join, key, "0.17.0-rc.1", "+/8AAA==", "00-aF"].map(Vec::from).into()
}

/// Join strings, keys, versions, base64 and pane ids.
pub fn check_words(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else { return false };
    let join = Join::parse(text).inspect(|join| {
        assert_eq!(join.to_string()[enroll::JOIN_PREFIX.len()..], text[enroll::JOIN_PREFIX.len()..]);
        assert!(join.urls.split(',').count() <= enroll::MAX_URLS);
    });
    let key = Key::parse(text).inspect(|key| assert_eq!(key.to_string(), text));
    let version = gate::version_order(text);
    assert_eq!(gate::version_order(&format!("{text}-suffix.9")), version);
    // Only the shape is checked there, so stray bits in the last letter pass.
    let base64 = command::is_base64(text.into());
    let decodes = Base64::decode(text, &mut vec![0; text.len()]).is_ok();
    assert!(base64 == decodes || (base64 && text.ends_with('=')), "{text}");
    let pane_id = command::is_pane_id(text);
    assert!(!pane_id || !text.contains(['/', '.', '\0']));
    join.is_ok() || key.is_some() || version != [0; 4] || base64 || pane_id
}
