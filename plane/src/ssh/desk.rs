//! The plane's answers to the requests that members and boards share.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::message::{Reply, Request};
use limpet_wire::ssh::{
    Answer, Command, Error, Evaluation, Grant, Id, Intent, Outcome, Parameters, Reference, References, Refusal,
    Snapshot, kind,
};
use smol::Timer;

use super::codec::encode;
use super::records::decide;
use super::replica::Log;
use super::sequencer::{Certified, Sequencer, Turn};

/// How long the next entry is kept for a requester that has its plan. An intent names the exact head of the log, so
/// without this a slow link would lose every race.
const TURN: Duration = Duration::from_secs(2);

/// One requester's conversation.
pub struct Desk<'s> {
    sequencer: &'s Sequencer,
    /// The plane's name for the user or board.
    asker: String,
    turn: Option<(Turn, Instant)>,
}

/// A [`Reply`] that owns its bytes.
pub enum Response {
    Chain(Vec<u8>),
    Plan { grant: Vec<u8>, snapshot: Vec<u8> },
    Answer(Certified),
    Stale,
    Failed(String),
}

impl<'s> Desk<'s> {
    pub fn new(sequencer: &'s Sequencer, asker: &str) -> Self {
        Self { sequencer, asker: asker.into(), turn: None }
    }

    /// Waits for the requester's next message, and gives up its turn if that takes too long.
    pub async fn wait<T>(&mut self, next: impl Future<Output = T>) -> T {
        let expire = async {
            if let Some((_, until)) = &self.turn {
                Timer::at(*until).await;
                self.turn = None;
            }
            smol::future::pending().await
        };
        smol::future::or(next, expire).await
    }

    pub async fn answer(&mut self, request: Request<'_>) -> Response {
        self.try_answer(request).await.unwrap_or_else(|error| match error.downcast_ref() {
            Some(Error::Stale) => Response::Stale,
            _ => Response::Failed(format!("{error:#}")),
        })
    }

    async fn try_answer(&mut self, request: Request<'_>) -> Result<Response> {
        let (sequencer, turn) = (self.sequencer, self.turn.take());
        match request {
            Request::Chain => Ok(Response::Chain(sequencer.lock().await.replica.log()?.chain.clone())),
            Request::Plan { requester, command } => {
                drop(turn);
                let command = Command::decode(command)?;
                if command.is_mutation() {
                    self.turn = Some((sequencer.turn(&self.asker).await?, Instant::now() + TURN));
                }
                let inner = sequencer.lock().await;
                plan(inner.replica.log()?, inner.time()?, requester, command)
            }
            Request::Submit { intent } => {
                let turn = match turn {
                    Some((turn, _)) => turn,
                    None => sequencer.turn(&self.asker).await?,
                };
                sequencer.append(turn, intent).await.map(Response::Answer)
            }
            Request::Read { intent, challenge } => sequencer.read(intent, challenge).await.map(Response::Answer),
            Request::Notice(_) => bail!(Error::Malformed),
        }
    }
}

impl Response {
    pub fn reply(&self) -> Reply<'_> {
        match self {
            Self::Chain(chain) => Reply::Chain(chain),
            Self::Plan { grant, snapshot } => Reply::Plan { grant, snapshot },
            Self::Answer(Certified { certificate, outcome }) => Reply::Answer(Answer { certificate, outcome }),
            Self::Stale => Reply::Stale,
            Self::Failed(reason) => Reply::Failed(reason),
        }
    }
}

/// Tries the command by identity, or under each of the requester's grants. Suggests the first way that is permitted,
/// or else the one whose refusal says most.
fn plan(log: &Log, time: u64, requester: Id, command: Command) -> Result<Response> {
    let (state, point) = (log.records.view(), log.head().point);
    let uses_grant = matches!(
        command,
        Command::Context { .. }
            | Command::ServiceRegister { .. }
            | Command::ServiceGet { .. }
            | Command::Services { .. }
            | Command::GrantCreate { .. }
            | Command::Deploy { .. }
    );
    let own = state.bodies::<Grant>(kind::GRANT).filter(|(_, grant)| uses_grant && grant.subject == requester);
    let grants: Vec<_> = own.filter_map(|(id, _)| Reference::to(state.get(kind::GRANT, &id)?).ok()).map(Some).collect();
    let suggest = |grant: Option<Reference>, references: References<'_>| {
        Ok(Response::Plan { grant: encode(&grant)?, snapshot: encode(&Snapshot { point, references })? })
    };
    // With no grant at all, an arbitrary one draws the refusal that names the remedy.
    let none = Reference { kind: kind::GRANT, id: requester, generation: 1, digest: requester };
    let mut fallback = uses_grant.then_some(none);
    for grant in grants.into_iter().chain((!uses_grant).then_some(None)) {
        let snapshot = Snapshot { point, references: References::NONE };
        let intent = &Intent::new(log.trust.realm, requester, Parameters { grant, command, snapshot })?;
        let evaluation = Evaluation { trust: &log.trust, state, point: None, time, intent, intent_digest: requester };
        match Outcome::decode(&decide(evaluation)?.0)?.permit()? {
            Ok(permit) => return suggest(grant, permit.references),
            Err(Refusal::NoGrant) => {}
            Err(_) => fallback = grant,
        }
    }
    suggest(fallback, References::NONE)
}
