//! A durable copy of the log and its state. The plane has one and so has each voter.

use anyhow::{Context, Result, ensure};
use fjall::{Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode};
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::Domain;
use limpet_wire::ssh::message::{Peer, Position, first_frame};
use limpet_wire::ssh::{Chain, Entry, Error, Head, Id, State, Statement, Trust, Witness, kind};

use super::codec::{encode, frame};
use super::records::{Execution, Key, Records};

/// Its name carries the format's version.
const KEYSPACE: &str = "ssh.1";
const CHAIN: &[u8] = b"chain";
const GENESIS: &[u8] = b"genesis";
const HEAD: &[u8] = b"head";
const SIGNED: &[u8] = b"signed";
const RECORD: &[u8] = b"R";
const ENTRY: &[u8] = b"E";
/// How many entries one round of catching up carries.
const BATCH: usize = 64;

pub struct Replica {
    database: Database,
    table: Keyspace,
    /// None until a network is known.
    pub log: Option<Log>,
}

/// The current epoch.
pub struct Log {
    pub chain: Vec<u8>,
    pub trust: Trust,
    pub witness: Witness,
    /// As of the last certified entry.
    pub records: Records,
    /// The entry after it that a voter has signed, or the plane has proposed.
    pub signed: Option<Execution>,
}

impl Log {
    pub fn head(&self) -> Head {
        self.witness.certified
    }

    /// The records as of [`Witness::tip`].
    pub fn tip(&self) -> &Records {
        self.signed.as_ref().map_or(&self.records, |signed| &signed.records)
    }

    fn execute(&self, entry: &[u8]) -> Result<Execution, Error> {
        Execution::run(&self.trust, &self.head(), &self.records, entry)
    }

    fn sign(&mut self, execution: Execution, clock: u64) -> Result<(), Error> {
        self.witness.sign(&Entry::decode(&execution.entry)?, execution.statement.head(), clock)?;
        self.signed = Some(execution);
        Ok(())
    }
}

impl Replica {
    pub fn open(database: Database) -> Result<Self> {
        let table = database.keyspace(KEYSPACE, || KeyspaceCreateOptions::default().max_memtable_size(1 << 20))?;
        let log = Self::load(&table).context("the SSH log in the store is damaged")?;
        Ok(Self { database, table, log })
    }

    pub fn log(&self) -> Result<&Log> {
        self.log.as_ref().context("there is no SSH network yet: run `limpet ssh network create`")
    }

    pub fn position(&self) -> Position {
        self.log.as_ref().map(|log| (log.trust.epoch, log.head().point.height))
    }

    /// Starts the newest epoch in `chain`, unless it has begun already. `pinned` counts only for the first.
    pub fn enter(&mut self, chain: &[u8], genesis: &[u8], pinned: &Id) -> Result<()> {
        if self.log.as_ref().is_some_and(|log| log.chain.starts_with(chain)) {
            return Ok(());
        }
        ensure!(self.log.as_ref().is_none_or(|log| chain.starts_with(&log.chain)), Error::ForeignNetwork);
        let trust = Chain(chain).follow(&self.log.as_ref().map_or(*pinned, |log| log.trust.fingerprint()))?;
        ensure!(self.log.as_ref().is_none_or(|log| log.trust.epoch < trust.epoch), Error::ForeignNetwork);
        let records = Records::parse(genesis)?;
        ensure!(records.digest() == trust.genesis, "the records are not those that the descriptor names");
        for key in trust.voters.iter().chain(&trust.roots) {
            let taken = records.get(kind::RESERVATION, key).is_some()
                || trust.voters.contains(key) && records.get(kind::MEMBER, key).is_some();
            ensure!(key.is_key() && !taken, "{key} cannot be a voter or root: it is no key, or has another use");
        }
        let mut batch = self.database.batch().durability(Some(PersistMode::SyncData));
        let old =
            self.log.iter().flat_map(|log| log.records.keys()).filter(|(kind, id)| records.get(*kind, id).is_none());
        self.write_state(&mut batch, trust.origin(), &records, old.chain(records.keys()))?;
        batch.insert(&self.table, CHAIN, [&trust.fingerprint().0, chain].concat());
        batch.insert(&self.table, GENESIS, genesis);
        batch.commit()?;
        let witness = Witness { certified: trust.origin(), signed: None };
        self.log = Some(Log { chain: chain.to_vec(), trust, witness, records, signed: None });
        Ok(())
    }

    pub fn clear(&mut self) -> Result<()> {
        self.log = None;
        Ok(self.table.clear()?)
    }

    /// Runs `entry` and durably makes it this replica's one choice for its height.
    pub fn sign(&mut self, entry: &[u8], clock: u64) -> Result<&Execution> {
        let log = self.log.as_mut().ok_or(Error::ForeignNetwork)?;
        log.sign(log.execute(entry)?, clock)?;
        // Also for a repeat, in case the first write failed.
        self.table.insert(SIGNED, entry)?;
        self.database.persist(PersistMode::SyncData)?;
        Ok(log.signed.as_ref().ok_or(Error::Stale)?)
    }

    /// Appends a certified entry. Returns false if the log has that height already.
    ///
    /// This write need not be durable: the next signature's is, and until then a peer can supply the entry again.
    pub fn adopt(&mut self, bytes: &[u8], certificate: &[u8]) -> Result<bool> {
        let (log, entry) = (self.log()?, Entry::decode(bytes)?);
        if entry.height <= log.head().point.height {
            return Ok(false);
        }
        let statement = Statement::certified(Domain::Record, certificate, &log.trust)?;
        let Execution { statement: own, records, changed, .. } = log.execute(bytes)?;
        ensure!(statement == own, Error::Mismatch);
        let mut witness = log.witness;
        witness.adopt(&entry, statement.head())?;
        let mut batch = self.database.batch();
        self.write_state(&mut batch, statement.head(), &records, changed.into_iter())?;
        let message = frame(&Peer::Certified { entry: bytes, certificate });
        batch.insert(&self.table, entry_key(log.trust.epoch, entry.height), message);
        batch.commit()?;
        if let Some(log) = &mut self.log {
            (log.witness, log.records, log.signed) = (witness, records, None);
        }
        Ok(true)
    }

    /// Framed messages that take a peer on from `position`, and whether they take it all the way.
    pub fn history(&self, position: Position) -> Result<(Vec<u8>, bool)> {
        let Some(log) = self.log.as_ref().filter(|_| position < self.position()) else { return Ok((Vec::new(), true)) };
        let (mut messages, from) = match position {
            Some((epoch, height)) if epoch == log.trust.epoch => (Vec::new(), height),
            _ => (frame(&Peer::Epoch { chain: &log.chain, records: &required(&self.table, GENESIS)? }), 0),
        };
        for height in (from + 1..=log.head().point.height).take(BATCH) {
            messages.extend_from_slice(&required(&self.table, &entry_key(log.trust.epoch, height))?);
        }
        Ok((messages, log.head().point.height - from <= BATCH as u64))
    }

    /// The head's certificate, unless the epoch has no entry yet.
    pub fn last_certificate(&self) -> Result<Option<Vec<u8>>> {
        let point = self.log()?.head().point;
        let Some(framed) = self.table.get(entry_key(point.epoch, point.height))? else { return Ok(None) };
        match postcard::from_bytes(first_frame(&framed, framed.len())?.unwrap_or_default())? {
            Peer::Certified { certificate, .. } => Ok(Some(certificate.to_vec())),
            _ => Err(Error::Malformed.into()),
        }
    }

    fn load(table: &Keyspace) -> Result<Option<Log>> {
        let Some(stored) = table.get(CHAIN)? else { return Ok(None) };
        let (fingerprint, chain) = stored.split_first_chunk().ok_or(Error::Malformed)?;
        let trust = Chain(chain).follow(&Id(*fingerprint))?;
        let certified = Head::decode(&required(table, HEAD)?)?;
        let mut records = Records::default();
        for item in table.prefix(RECORD) {
            records.insert(&item.value()?)?;
        }
        ensure!(records.digest() == certified.point.state, Error::Mismatch);
        let witness = Witness { certified, signed: None };
        let mut log = Log { chain: chain.to_vec(), trust, witness, records, signed: None };
        if let Some(entry) = table.get(SIGNED)? {
            log.sign(log.execute(&entry)?, u64::MAX)?;
        }
        Ok(Some(log))
    }

    fn write_state(
        &self,
        batch: &mut OwnedWriteBatch,
        head: Head,
        records: &Records,
        changed: impl Iterator<Item = Key>,
    ) -> Result<()> {
        for (kind, id) in changed {
            let key = [RECORD, &kind.to_be_bytes(), &id.0].concat();
            match records.get(kind, &id) {
                Some(record) => batch.insert(&self.table, key, record),
                None => batch.remove(&self.table, key),
            }
        }
        batch.insert(&self.table, HEAD, encode(&head)?);
        batch.remove(&self.table, SIGNED);
        Ok(())
    }
}

fn required(table: &Keyspace, key: &[u8]) -> Result<fjall::Slice> {
    table.get(key)?.context("a part of the SSH log is missing from the store")
}

fn entry_key(epoch: u64, height: u64) -> Vec<u8> {
    [ENTRY, &epoch.to_be_bytes(), &height.to_be_bytes()].concat()
}
