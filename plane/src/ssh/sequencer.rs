//! The plane's part in the log: it orders mutations, gathers signatures and keeps voters up to date. Nobody trusts it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::{Domain, Envelope};
use limpet_wire::ssh::message::{Peer, Position, Status};
use limpet_wire::ssh::{Chain, Entry, Id, QUORUM, VOTERS, quorum_time, unfinished};
use smol::channel::{Receiver, Sender, bounded};
use smol::lock::{Mutex, MutexGuard, MutexGuardArc};

use super::codec::{encode, frame, within};
use super::replica::Replica;
use crate::runtime::spawn;

/// A board that hears nothing asks again, and has three seconds in all.
const READ_WAIT: Duration = Duration::from_millis(1200);
const VOTE_WAIT: Duration = Duration::from_secs(5);
/// A voter that leaves this many messages unread is dropped, and catches up when it returns.
const OUTBOX: usize = 256;

pub struct Sequencer {
    inner: Arc<Mutex<Inner>>,
    turn: Arc<Mutex<()>>,
    /// Each user or board has one place in the queue for the turn, so none can keep a revocation waiting for long.
    places: parking_lot::Mutex<BTreeMap<String, Weak<Mutex<()>>>>,
    /// Sessions whose bytes are being relayed.
    running: parking_lot::Mutex<BTreeSet<Id>>,
}

/// The right to propose the next entry.
pub struct Turn {
    _guards: [MutexGuardArc<()>; 2],
}

pub struct Running<'a>(&'a Sequencer, Id);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

pub struct Inner {
    pub replica: Replica,
    pub seats: BTreeMap<Id, Seat>,
    /// For each open question, the voters that have yet to answer it.
    polls: BTreeMap<u64, BTreeMap<Id, Sender<(Id, Vote)>>>,
    last_poll: u64,
}

/// A connected voter.
pub struct Seat {
    outbox: Sender<Vec<u8>>,
    /// It has been sent the whole log, and now gets each message as it happens.
    pub live: bool,
    pub position: Position,
    pub held: u64,
    signed: Option<Vec<u8>>,
    clock: Option<(u64, Instant)>,
}

/// A record in one voter's envelope with the bytes that it names, or why the voter declined.
pub type Vote = Result<(Vec<u8>, Vec<u8>), String>;

/// A statement in a quorum's envelope, and its outcome.
pub struct Certified {
    pub certificate: Vec<u8>,
    pub outcome: Vec<u8>,
}

impl Sequencer {
    pub fn open(database: fjall::Database) -> Result<Self> {
        let replica = Replica::open(database)?;
        let inner = Inner { replica, seats: BTreeMap::new(), polls: BTreeMap::new(), last_poll: 0 };
        Ok(Self {
            inner: Arc::new(Mutex::new(inner)),
            turn: Arc::default(),
            places: Default::default(),
            running: Default::default(),
        })
    }

    pub async fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().await
    }

    /// Waits for earlier mutations, then finishes any entry that one of them, or an earlier run, left open.
    pub async fn turn(&self, asker: &str) -> Result<Turn> {
        let place = {
            let mut places = self.places.lock();
            let place = places.get(asker).and_then(Weak::upgrade).unwrap_or_default();
            places.retain(|_, place| place.strong_count() > 0);
            places.insert(asker.into(), Arc::downgrade(&place));
            place
        };
        let turn = Turn { _guards: [place.lock_arc().await, self.turn.lock_arc().await] };
        let open = self.lock().await.open_entry()?;
        if let Some(entry) = open {
            self.certify(entry).await?;
        }
        Ok(turn)
    }

    pub async fn append(&self, _: Turn, intent: &[u8]) -> Result<Certified> {
        let entry = {
            let inner = self.lock().await;
            encode(&inner.replica.log()?.head().successor(intent, inner.time()?))?
        };
        self.certify(entry).await
    }

    pub async fn read(&self, intent: &[u8], challenge: &[u8]) -> Result<Certified> {
        let poll = {
            let mut inner = self.lock().await;
            let time = inner.time()?;
            inner.poll(|id| Peer::Read { id, time, intent, challenge })
        };
        poll.quorum(Domain::Read, READ_WAIT).await
    }

    /// Asks a voter for its status. An open entry is finished now, since no other mutation may come to do it and it may
    /// be a revocation.
    pub async fn heartbeat(&'static self, voter: &Id) {
        let inner = self.lock().await;
        inner.seats.get(voter).into_iter().for_each(|seat| seat.send(frame(&Peer::Ask)));
        if let (Ok(Some(entry)), Some(turn)) = (inner.open_entry(), self.turn.try_lock_arc()) {
            spawn(async move {
                let (_turn, _tried_again_at_the_next_beat) = (turn, self.certify(entry).await);
            })
            .detach();
        }
    }

    /// Shows a session as running until the guard is dropped.
    pub fn mark_running(&self, session: Id) -> Running<'_> {
        self.running.lock().insert(session);
        Running(self, session)
    }

    pub fn running(&self) -> BTreeSet<Id> {
        self.running.lock().clone()
    }

    /// Every report that the connected voters give in time.
    pub async fn reports(&self, nonce: Id) -> Vec<(Vec<u8>, Vec<u8>)> {
        let poll = self.lock().await.poll(|id| Peer::Report { id, nonce });
        let mut reports = BTreeMap::new();
        let _ = within(VOTE_WAIT, async {
            while reports.len() < poll.asked {
                reports.extend([poll.votes.recv().await?]);
            }
            Ok(())
        })
        .await;
        reports.into_values().flatten().collect()
    }

    async fn certify(&self, entry: Vec<u8>) -> Result<Certified> {
        // The proposal is durable before any voter sees it, so that a restart never makes a second one.
        let mut inner = self.inner.lock_arc().await;
        let (poll, entry) = smol::unblock(move || {
            inner.replica.sign(&entry, u64::MAX)?;
            anyhow::Ok((inner.poll(|id| Peer::Propose { id, entry: &entry }), entry))
        })
        .await?;
        let certified =
            poll.quorum(Domain::Record, VOTE_WAIT).await.context("not certified yet, though it may be later")?;
        self.lock().await.adopt(&entry, &certified.certificate)?;
        Ok(certified)
    }
}

impl Inner {
    /// Seats a voter that has proved its key, in place of any older connection of its own.
    pub fn seat(&mut self, voter: Id) -> Result<Receiver<Vec<u8>>> {
        ensure!(self.replica.log()?.trust.voters.contains(&voter), "{voter} is not a voter in this epoch");
        let (outbox, messages) = bounded(OUTBOX);
        let seat = Seat { outbox, live: false, position: None, held: 0, signed: None, clock: None };
        seat.send(frame(&Peer::Ask));
        self.seats.insert(voter, seat);
        Ok(messages)
    }

    /// Forgets the voters whose connections have ended.
    pub fn sweep(&mut self) {
        self.seats.retain(|_, seat| !seat.outbox.is_closed());
    }

    pub fn receive(&mut self, voter: Id, message: Peer) -> Result<()> {
        let (id, vote) = match message {
            Peer::Status(status) => return self.level(&voter, status),
            Peer::Epoch { chain, records } => return self.enter(chain, records),
            Peer::Certified { entry, certificate } => return self.adopt(entry, certificate),
            Peer::Signed { id, envelope, body } => (id, Ok((envelope.to_vec(), body.to_vec()))),
            Peer::Declined { id, reason } => (id, Err(limpet_link::printable(reason).chars().take(200).collect())),
            _ => bail!("a voter sent a message that only a plane may"),
        };
        if let Some(poll) = self.polls.get_mut(&id).and_then(|poll| poll.remove(&voter)) {
            let _ = poll.try_send((voter, vote));
        }
        Ok(())
    }

    /// Drops the network. Its voters, boards and members are unaffected, but can no longer meet here.
    pub fn forget(&mut self) -> Result<()> {
        self.seats.clear();
        self.replica.clear()
    }

    /// Starts a network, or its next epoch.
    pub fn enter(&mut self, chain: &[u8], records: &[u8]) -> Result<()> {
        self.replica.enter(chain, records, &Chain(chain).first()?)?;
        let voters = &self.replica.log()?.trust.voters;
        self.seats.retain(|voter, _| voters.contains(voter));
        for seat in self.seats.values_mut() {
            seat.live = false;
            seat.send(frame(&Peer::Ask));
        }
        Ok(())
    }

    /// The voters' time now, and never before the log's.
    pub fn time(&self) -> Result<u64> {
        let time = quorum_time(self.live().filter_map(Seat::clock)).ok_or_else(|| self.no_quorum())?;
        Ok(time.max(self.replica.log()?.witness.tip().time))
    }

    /// The entry that must be certified before another is proposed.
    pub fn open_entry(&self) -> Result<Option<Vec<u8>>> {
        let own = self.replica.log()?.signed.as_ref().map(|signed| signed.entry.as_slice());
        Ok(unfinished(own, &self.signed_entries()?).map_err(|_| self.no_quorum())?.map(<[u8]>::to_vec))
    }

    /// Whether so many voters have signed other entries that the open one cannot be certified.
    pub fn is_split(&self) -> bool {
        let (Ok(Some(open)), Ok(signed)) = (self.open_entry(), self.signed_entries()) else { return false };
        signed.iter().flatten().filter(|entry| **entry != open).count() > VOTERS - QUORUM
    }

    /// What each live voter has signed after the head. A claim that the others could never sign counts for nothing.
    fn signed_entries(&self) -> Result<Vec<Option<&[u8]>>> {
        let (log, now) = (self.replica.log()?, self.time()?);
        let plausible = |bytes: &&[u8]| {
            Entry::decode(bytes).is_ok_and(|entry| {
                log.head().precedes(&entry)
                    && entry.time <= now.saturating_add(limpet_wire::ssh::VOTER_SKEW_MS)
                    && limpet_wire::ssh::admit(entry.intent, &log.trust, &log.records, &log.head()).is_ok()
            })
        };
        Ok(self.live().map(|seat| seat.signed.as_deref().filter(plausible)).collect())
    }

    /// Sends history to a voter that is behind, or asks for it from one that is ahead.
    fn level(&mut self, voter: &Id, status: Status) -> Result<()> {
        let seat = self.seats.get_mut(voter).context("the voter has left the network")?;
        let own = self.replica.position();
        let (history, complete) = self.replica.history(status.position)?;
        (seat.position, seat.held, seat.signed) = (status.position, status.held, status.signed.map(<[u8]>::to_vec));
        seat.clock = Some((status.clock, Instant::now()));
        seat.live = complete && status.position <= own;
        if status.position > own {
            seat.send(frame(&Peer::Fetch(own)));
        } else if status.position < own {
            seat.send([history, frame(&Peer::Ask)].concat());
        }
        Ok(())
    }

    fn adopt(&mut self, entry: &[u8], certificate: &[u8]) -> Result<()> {
        if self.replica.adopt(entry, certificate)? {
            self.broadcast(&Peer::Certified { entry, certificate });
            self.broadcast(&Peer::Ask);
        }
        Ok(())
    }

    /// Messages leave under one lock and in one order, so every voter answers a read from the same entry.
    fn poll<'a>(&mut self, message: impl FnOnce(u64) -> Peer<'a>) -> Poll {
        let (sender, votes) = bounded(VOTERS);
        self.last_poll += 1;
        self.polls.retain(|_, poll| poll.values().any(|sender| !sender.is_closed()));
        let asked = self.seats.iter().filter(|(_, seat)| seat.live).map(|(voter, _)| (*voter, sender.clone()));
        self.polls.insert(self.last_poll, asked.collect());
        self.broadcast(&message(self.last_poll));
        Poll { votes, asked: self.live().count() }
    }

    fn broadcast(&self, message: &Peer) {
        let framed = frame(message);
        self.live().for_each(|seat| seat.send(framed.clone()));
    }

    pub fn live(&self) -> impl Iterator<Item = &Seat> {
        self.seats.values().filter(|seat| seat.live)
    }

    fn no_quorum(&self) -> anyhow::Error {
        let online = self.live().count();
        anyhow!("no quorum: {online} of the four voters are online, and three must be (see `limpet ssh status`)")
    }
}

impl Seat {
    pub fn clock(&self) -> Option<u64> {
        self.clock.map(|(clock, heard)| clock.saturating_add(heard.elapsed().as_millis() as u64))
    }

    fn send(&self, messages: Vec<u8>) {
        if self.outbox.try_send(messages).is_err() {
            self.outbox.close();
        }
    }
}

struct Poll {
    votes: Receiver<(Id, Vote)>,
    asked: usize,
}

impl Poll {
    /// Waits for three voters to sign the same statement, and no longer.
    async fn quorum(self, domain: Domain, wait: Duration) -> Result<Certified> {
        let mut votes = BTreeMap::<Id, Vote>::new();
        let gathered = within(wait, async {
            while votes.len() < self.asked {
                let (voter, vote) = self.votes.recv().await?;
                let is_own =
                    |envelope: &[u8]| Envelope::open(domain, envelope).is_ok_and(|(_, signer)| signer == voter);
                votes.insert(
                    voter,
                    vote.and_then(|vote| if is_own(&vote.0) { Ok(vote) } else { Err("bad signature".into()) }),
                );
                if let Some(certified) = combine(&votes, &voter) {
                    return Ok(certified);
                }
            }
            bail!("they disagree")
        });
        gathered.await.map_err(|error| {
            let declined = votes.values().find_map(|vote| vote.clone().err());
            anyhow!("no quorum of voters: {}", declined.unwrap_or(error.to_string()))
        })
    }
}

/// The certificate for what `newest` signed, if two others signed the same.
fn combine(votes: &BTreeMap<Id, Vote>, newest: &Id) -> Option<Certified> {
    let (envelope, outcome) = votes.get(newest)?.as_ref().ok()?;
    let payload = Envelope::decode(envelope).ok()?.payload;
    let others = votes.values().flatten().filter(|(_, other)| other == outcome);
    let agreeing =
        others.filter_map(|(other, _)| Envelope::decode(other).ok()).filter(|other| other.payload == payload);
    let certificate = Envelope { payload, signatures: agreeing.flat_map(|envelope| envelope.signatures).collect() };
    let complete = certificate.signatures.len() >= QUORUM;
    Some(Certified { certificate: encode(&certificate).ok().filter(|_| complete)?, outcome: outcome.clone() })
}
