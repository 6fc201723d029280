//! A member's conversation with the voters, through a plane whose every word it checks.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use limpet_link::{printable, random};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::{Domain, Envelope};
use limpet_wire::ssh::message::{Greeting, Reply, Request};
use limpet_wire::ssh::{
    Chain, Challenge, Command, Error, Floor, Id, Intent, MAX_REQUEST, MAX_RESULT, Point, References, Snapshot,
    Statement, Trust,
};

use super::home::Home;
use crate::ssh::codec::{encode, seal, within};
use crate::ssh::protocol::{Ask, LARGE, Tell};
use crate::ssh::records::Records;
use crate::ssh::socket::Socket;

const PATIENCE: Duration = Duration::from_secs(20);
const ATTEMPTS: usize = 5;

pub struct Member {
    pub home: Home,
    pub plane: Socket,
    pub chain: Vec<u8>,
    pub trust: Trust,
    floor: Floor,
}

/// A permit that a quorum signed and this member has evaluated again.
pub struct Permitted {
    /// The records that it enclosed, as the command left them.
    pub records: Records,
    pub time: u64,
    /// The earliest end of the credentials behind it.
    pub ends: u64,
}

impl Member {
    pub async fn connect(home: Home, plane: Socket) -> Result<Self> {
        let floor = home.floor()?;
        Self::connect_from(home, plane, floor).await
    }

    /// Follows the plane's chain of descriptors from the one that `floor` pins.
    pub async fn connect_from(home: Home, mut plane: Socket, mut floor: Floor) -> Result<Self> {
        let reply = ask(&mut plane, &Ask::Authority(Request::Chain)).await?;
        let Tell::Authority(Reply::Chain(chain)) = parse(&reply)? else { bail!(Error::Mismatch) };
        let trust =
            Chain(chain).follow(&floor.trust).context("the plane's SSH network does not match the fingerprint")?;
        floor.enter(&trust);
        if home.has_joined() {
            home.raise(&floor, chain)?
        } else {
            home.pin(floor.clone(), chain)?
        }
        Ok(Self { home, plane, chain: chain.to_vec(), trust, floor })
    }

    pub async fn ask(&mut self, message: &Ask<'_>) -> Result<Vec<u8>> {
        ask(&mut self.plane, message).await
    }

    /// Runs a command. A refusal is an error that holds a [`limpet_wire::ssh::Refusal`].
    pub async fn run(&mut self, command: Command<'_>) -> Result<Permitted> {
        for _ in 0..ATTEMPTS {
            let plan = Request::Plan { requester: self.home.id(), command: &encode(&command)? };
            let plan = self.ask(&Ask::Authority(plan)).await?;
            let Tell::Authority(Reply::Plan { grant, snapshot }) = parse(&plan)? else { bail!(Error::Mismatch) };
            let floor = Snapshot { point: self.floor.point(&self.trust), references: References::NONE };
            let named =
                (Field::decode(grant)?, if command.is_mutation() { Snapshot::decode(snapshot)? } else { floor });
            let intent = &Intent::seal(&self.trust, &self.home.key, command, named, &mut [0; MAX_REQUEST])?.to_vec();
            let (payload, mut buffer) = (Envelope::decode(intent)?.payload, [0; 512]);
            let (request, challenge) = if command.is_mutation() {
                (Request::Submit { intent }, None)
            } else {
                let (challenge, digest) =
                    Challenge::seal(&self.trust, &self.home.key, payload, Id(random()), &mut buffer)?;
                (Request::Read { intent, challenge }, Some(digest))
            };
            let reply = self.ask(&Ask::Authority(request)).await?;
            let Tell::Authority(Reply::Answer(answer)) = parse(&reply)? else { continue };
            let verified = answer.verify(&self.trust, payload, challenge, &mut self.floor, &mut [0; MAX_RESULT])?;
            self.home.raise(&self.floor, &self.chain)?;
            let (permit, mut records) = (verified.permit?, Records::default());
            permit.records().try_for_each(|(_, bytes)| records.insert(bytes).map(drop))?;
            return Ok(Permitted { records, time: verified.statement.time, ends: verified.ends });
        }
        bail!(Error::Stale)
    }

    /// The whole state, as a quorum certified it. The plane can make it old, but not older than the floor.
    pub async fn state(&mut self) -> Result<(Records, Point)> {
        let reply = self.ask(&Ask::State { greeting: &self.greeting(self.trust.realm.network)? }).await?;
        let Tell::State { records, certificate } = parse(&reply)? else { bail!(Error::Mismatch) };
        let point = match certificate {
            Some(certificate) => Statement::certified(Domain::Record, certificate, &self.trust)?.point,
            None => self.trust.origin().point,
        };
        let records = Records::parse(records)?;
        ensure!(records.digest() == point.state, Error::Mismatch);
        ensure!(point.reaches(&self.floor.point(&self.trust)), Error::Rollback);
        Ok((records, point))
    }

    pub fn greeting(&self, subject: Id) -> Result<Vec<u8>> {
        Ok(seal(Domain::Record, &Greeting { subject }, &self.home.key)?)
    }
}

pub async fn ask(plane: &mut Socket, message: &Ask<'_>) -> Result<Vec<u8>> {
    let exchange = async {
        plane.outgoing.send(message).await?;
        plane.incoming.next(LARGE).await
    };
    within(PATIENCE, exchange).await.context("the plane")
}

pub fn parse(message: &[u8]) -> Result<Tell<'_>> {
    match postcard::from_bytes(message).context("the plane speaks another version: update it or this program")? {
        Tell::Authority(Reply::Failed(reason)) => Err(anyhow!(printable(reason))),
        message => Ok(message),
    }
}
