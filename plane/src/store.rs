//! The plane's store: JSON rows in one fjall keyspace, under keys of the form `table/id`.
//!
//! A write has reached the kernel when it returns, so it survives `kill -9`. [`Store::sync`] makes it survive a power
//! cut too; call that before acknowledging anything that cannot be rebuilt.

use std::marker::PhantomData;
use std::path::Path;

use anyhow::{Context, Result, bail};
use fjall::{Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode};
use serde::Serialize;
use serde::de::DeserializeOwned;

const FORMAT: u32 = 1;

#[derive(Clone)]
pub struct Store {
    pub database: Database,
    pub rows: Keyspace,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let database = match Database::builder(path).cache_size(2 << 20).worker_threads(1).open() {
            Err(fjall::Error::Locked) => bail!("another plane is using {}; stop it first", path.display()),
            opened => {
                opened.with_context(|| format!("cannot open the store in {}; restore a backup", path.display()))?
            }
        };
        let rows = database.keyspace("rows", || KeyspaceCreateOptions::default().max_memtable_size(4 << 20))?;
        let store = Self { database, rows };
        let meta = store.table::<u32>("meta");
        match meta.get("format")? {
            None => meta.put("format", &FORMAT)?,
            Some(FORMAT) => {}
            Some(other) => bail!("the store in {} has format {other}; run a newer limpet", path.display()),
        }
        Ok(store)
    }

    pub fn table<T>(&self, name: &'static str) -> Table<'_, T> {
        Table { rows: &self.rows, name, row: PhantomData }
    }

    /// Writes that all happen or none do.
    pub fn batch(&self) -> OwnedWriteBatch {
        self.database.batch().durability(Some(PersistMode::Buffer))
    }

    pub async fn sync(&self) -> Result<()> {
        let database = self.database.clone();
        Ok(smol::unblock(move || database.persist(PersistMode::SyncData)).await?)
    }
}

pub struct Table<'a, T> {
    rows: &'a Keyspace,
    name: &'static str,
    row: PhantomData<fn() -> T>,
}

impl<T: Serialize + DeserializeOwned> Table<'_, T> {
    pub fn key(&self, id: &str) -> String {
        format!("{}/{id}", self.name)
    }

    pub fn get(&self, id: &str) -> Result<Option<T>> {
        // An id from a request may be longer than fjall's keys can be.
        let row = if id.len() > 1024 { None } else { self.rows.get(self.key(id))? };
        row.map(|row| self.decode(&row)).transpose()
    }

    pub fn put(&self, id: &str, row: &T) -> Result<()> {
        Ok(self.rows.insert(self.key(id), serde_json::to_vec(row)?)?)
    }

    pub fn put_in(&self, batch: &mut OwnedWriteBatch, id: &str, row: &T) -> Result<()> {
        batch.insert(self.rows, self.key(id), serde_json::to_vec(row)?);
        Ok(())
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        Ok(self.rows.remove(self.key(id))?)
    }

    /// Every row, in the order of their ids.
    pub fn all(&self) -> Result<Vec<T>> {
        self.rows.prefix(self.key("")).map(|entry| self.decode(&entry.value()?)).collect()
    }

    fn decode(&self, row: &[u8]) -> Result<T> {
        serde_json::from_slice(row).with_context(|| format!("a row of {} is damaged; restore a backup", self.name))
    }
}
