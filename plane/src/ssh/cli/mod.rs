//! `limpet ssh`: the verbs of roots, operators and members.

mod connect;
pub mod govern;
pub mod home;
mod listing;
pub mod member;
pub mod network;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::{Command, Floor, Id, Label, Offer, kind};
use serde_json::json;

use self::connect::Destination;
use self::govern::{Registration, Right, lookup, validity};
use self::home::Home;
use self::listing::Listing;
use self::member::Member;
pub use self::verbs::Ssh;
use self::verbs::{NetworkVerb, Register, Route, Term, Verb, Wish};
use super::codec::{from_token, to_token, within};
use super::protocol::MEMBER_PATH;
use super::socket::Socket;
use crate::cli::client::node_path;
use crate::cli::login::Login;
use crate::cli::output::{self, say, warn};
use crate::cli::{Client, Globals};

pub async fn socket(client: &Client) -> Result<Socket> {
    within(Duration::from_secs(10), async { Ok(client.websocket(MEMBER_PATH).await?.inner.into()) }).await
}

/// Who runs a verb, and how its result is to be printed.
struct Caller<'a> {
    globals: &'a Globals,
    home: PathBuf,
}

impl Ssh {
    pub async fn run(self, globals: &Globals) -> Result<ExitCode> {
        let demo =
            || Some(super::demo::member_home(Client::new(globals).ok()?.data_dir()?)).filter(|home| home.exists());
        // The demo's key lies on the plane's host, so it must never become a real member's.
        let makes_a_key =
            matches!(self.verb, Verb::Key | Verb::Join { .. } | Verb::Network(NetworkVerb::Create { .. }));
        let home = self.home.or_else(|| demo().filter(|_| !makes_a_key));
        let caller = Caller { globals, home: home.unwrap_or_else(|| Login::dir().join("ssh")) };
        match self.verb {
            Verb::Connect { wish, session, quiet } => return caller.connect(wish, session, quiet).await,
            Verb::Request(wish) => caller.request(wish).await,
            Verb::Accept { session } => caller.accept(&session).await,
            Verb::Revoke { target, id, route } => {
                caller.revoke(target.kind(), &id, route, |id| target.revocation(id)).await
            }
            Verb::Withdraw { service, route } => {
                let withdrawal = |service| Command::ServiceWithdraw { service, generation: 1 };
                caller.revoke(kind::SERVICE, &service, route, withdrawal).await
            }
            Verb::Fence { service } => caller.fence(&service).await,
            Verb::Key => caller.print("key", Home::create(&caller.home)?.id()),
            Verb::Join { fingerprint } => caller.join(fingerprint).await,
            Verb::Admit { key, name, term } => {
                govern::admit(&mut caller.member().await?, key, Label(&name), validity(term.lasting)).await?;
                caller.print("member", key)
            }
            Verb::Grant { member, rights, service, term } => caller.grant(&member, &rights, service, term).await,
            Verb::Register(register) => caller.register(register).await,
            Verb::Network(verb) => caller.network(verb).await,
            Verb::Status => listing::status(&Client::new(globals)?, globals.json).await,
            Verb::List(listing) => listing.print(&mut caller.member().await?, globals.json).await,
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

impl Caller<'_> {
    async fn member(&self) -> Result<Member> {
        let home = Home::open(&self.home)?;
        Member::connect(home, socket(&Client::new(self.globals)?).await?).await
    }

    /// A verb's one result: alone on a line, or under `name` in JSON.
    fn print(&self, name: &str, value: impl ToString) -> Result<()> {
        if self.globals.json {
            return output::json(&json!({ name: value.to_string() }));
        }
        say(value.to_string());
        Ok(())
    }

    async fn connect(&self, wish: Wish, session: Option<String>, quiet: bool) -> Result<ExitCode> {
        let member = &mut self.member().await?;
        let identity = &member.home.identity(wish.identity.as_deref(), &member.trust.realm.network)?;
        let destination = Destination::find(member, &wish.node).await?;
        let ticket = match session {
            Some(text) => {
                let id = lookup(member, kind::SESSION, &text).await?;
                destination.resume(member, identity, id).await?
            }
            None => destination.request(member, identity, wish.seconds).await?,
        };
        let status = destination.connect(member, identity, &ticket, quiet).await;
        // This frees the service for its next session. If it fails, the session expires or the board revokes it.
        let release = async { self.member().await?.run(Command::GrantRevoke { session: ticket.id }).await };
        let _ = within(Duration::from_secs(3), release).await;
        Ok(ExitCode::from(status? as u8))
    }

    async fn request(&self, wish: Wish) -> Result<()> {
        let member = &mut self.member().await?;
        let identity = member.home.identity(wish.identity.as_deref(), &member.trust.realm.network)?;
        let ticket = Destination::find(member, &wish.node).await?.request(member, &identity, wish.seconds).await?;
        self.print("session", ticket.id)
    }

    async fn accept(&self, session: &str) -> Result<()> {
        let member = &mut self.member().await?;
        let session = lookup(member, kind::SESSION, session).await?;
        let accepted = member.run(Command::GrantAccept { session }).await?;
        Listing::Sessions.show(&accepted.records, accepted.time, self.globals.json)
    }

    /// Succeeds only on a verified certificate. Without one, it prints the revocation to hand to the voters.
    async fn revoke(
        &self,
        kind: u64,
        text: &str,
        route: Route,
        command: impl Fn(Id) -> Command<'static>,
    ) -> Result<()> {
        let id = match text.parse() {
            Ok(id) => id,
            Err(_) => async { lookup(&mut self.member().await?, kind, text).await }
                .await
                .context("cannot look that up, though a full id would need no plane")?,
        };
        let signed = govern::direct_revocation(&Home::open(&self.home)?, command(id))?;
        if route.direct {
            return self.print("revocation", signed);
        }
        let Err(error) = async { self.member().await?.run(command(id)).await }.await else {
            return self.print("revoked", id);
        };
        match error.downcast_ref() {
            Some(limpet_wire::ssh::Refusal::AlreadyDone) => self.print("revoked", id),
            Some(_) => Err(error),
            None => {
                warn(format_args!(
                    "To revoke without the plane, run this for at least three voters:\n  limpet authority revoke {signed}"
                ));
                Err(error.context("the revocation is NOT certified"))
            }
        }
    }

    async fn fence(&self, service: &str) -> Result<()> {
        let member = &mut self.member().await?;
        let service = lookup(member, kind::SERVICE, service).await?;
        let fenced = govern::fence(member, service).await?.map(|session| session.to_string());
        match fenced {
            _ if self.globals.json => output::json(&json!({ "fenced": fenced }))?,
            Some(session) => say(format_args!("Fenced after session {session:.12}. New sessions can start.")),
            None => say("The board has no unresolved session, and needs no fence."),
        }
        Ok(())
    }

    async fn join(&self, fingerprint: Id) -> Result<()> {
        let home = Home::create(&self.home)?;
        let floor = if home.has_joined() { home.floor()? } else { Floor::pinned(fingerprint) };
        let member = Member::connect_from(home, socket(&Client::new(self.globals)?).await?, floor).await?;
        let same = limpet_wire::ssh::Chain(&member.chain).follow(&fingerprint).is_ok_and(|trust| trust == member.trust);
        ensure!(same, "{} belongs to another network: choose another --home", self.home.display());
        warn("A root can now admit this key with `limpet ssh admit KEY --name NAME`:");
        self.print("key", member.home.id())
    }

    async fn grant(&self, subject: &str, rights: &[Right], service: Option<String>, term: Term) -> Result<()> {
        let member = &mut self.member().await?;
        let subject = lookup(member, kind::MEMBER, subject).await?;
        let service = match service {
            Some(text) => Some(lookup(member, kind::SERVICE, &text).await?),
            None => None,
        };
        let mut grants = Vec::new();
        for &right in rights {
            grants.push(govern::grant(member, subject, right, service, validity(term.lasting)).await?.to_string());
        }
        if self.globals.json {
            output::json(&json!({ "grants": grants }))
        } else {
            self.print("grants", grants.join("\n"))
        }
    }

    async fn register(&self, Register { node, offer, name, sha256, sign_only, term }: Register) -> Result<()> {
        let member = &mut self.member().await?;
        let damaged = "the offer is damaged: copy all of it again";
        let registration = if offer.trim().starts_with(Registration::PREFIX) {
            postcard::from_bytes(&from_token(Registration::PREFIX, &offer)?).context(damaged)?
        } else {
            let offer = from_token(Offer::PREFIX, &offer)?;
            let offer = Offer::decode(&offer).context(damaged)?;
            warn(format_args!("The board offers {}, with SHA-256 {}.", offer.command.0, offer.command_sha256));
            let found: serde_json::Value = Client::new(self.globals)?.get(&node_path(&node, "")).await?;
            let [id, node_name] = ["id", "name"].map(|field| found[field].as_str().unwrap_or_default());
            let name = Label(name.as_deref().unwrap_or(if node == id { node_name } else { &node }));
            ensure!(name.is_valid() && Label(id).is_valid(), "this node's name cannot be a service's: give --name");
            Registration::sign(member, &offer, name, id, validity(term.lasting)).await?
        };
        let pinned = registration.command_sha256()?;
        ensure!(
            sha256.is_none_or(|wanted| wanted == pinned),
            "the command's SHA-256 is {pinned}, and not the one given"
        );
        if sign_only {
            return self.print("signed", to_token(Registration::PREFIX, &postcard::to_allocvec(&registration)?));
        }
        self.print("service", registration.submit(member).await?)
    }

    async fn network(&self, verb: NetworkVerb) -> Result<()> {
        let client = Client::new(self.globals)?;
        let (fingerprint, address) = match verb {
            NetworkVerb::Create { name, voter, root, replace } => {
                network::create(Home::create(&self.home)?, socket(&client).await?, Label(&name), &voter, &root, replace)
                    .await?
            }
            NetworkVerb::Epoch { voter, root, reports } => {
                network::next_epoch(&mut self.member().await?, &voter, &root, reports).await?
            }
        };
        let key = Home::open(&self.home)?.id();
        if self.globals.json {
            return output::json(
                &json!({ "fingerprint": fingerprint.to_string(), "plane": address, "key": key.to_string() }),
            );
        }
        say(fingerprint);
        warn(format_args!(
            "\nStart each new voter:\n  limpet authority run --plane {address} --network {fingerprint}\n\
             On a board:\n  limpet-agent ssh consent --network {fingerprint} --operator {key} --command /bin/sh --pty\n\
             On a member's machine:\n  limpet ssh join {fingerprint}"
        ));
        Ok(())
    }
}
