//! The one pasted line, and the script that it fetches. The line holds the script's digest, and the script those of
//! the agents, so nothing rests on the plane's certificate.

use limpet_link::Security;
use limpet_wire::release::{Manifest, PublisherKey};

use super::releases;
use crate::plane::Plane;

/// The manifest's targets and digests must have been checked: they go into a shell script.
pub fn script(manifest: &Manifest<'_>, publisher: &PublisherKey) -> String {
    let agents: Vec<_> = manifest.agents().map(|(target, digest)| format!("{target} {digest}")).collect();
    include_str!("install.sh")
        .replace("@VERSION@", &manifest.version.to_string())
        .replace("@AGENTS@", &agents.join("\n"))
        .replace("@PUBLISHER@", &publisher.to_string())
}

/// Installs the newest release, if there is one. Words pasted after it go to `limpet-agent enroll`.
pub fn install_line(plane: &Plane, join: &str) -> Option<String> {
    let digest = releases::newest_first(plane).ok()?.into_iter().next()?.installer;
    let mut url = plane.public_url().clone();
    // Where the plane ends TLS itself, it also serves downloads in plain HTTP.
    if url.security == Security::Pinned {
        url.security = Security::Clear;
    }
    let url = url.web_url();
    Some(format!(
        "sh -c 'd={digest}; u={url}/api/downloads/$d; f=$(mktemp); trap \"rm $f\" EXIT; \
         wget -qO $f --no-check-certificate $u || curl -fsSko $f $u; \
         echo \"$d  $f\" | sha256sum -c >/dev/null && sh $f \"$@\"' - {join}"
    ))
}
