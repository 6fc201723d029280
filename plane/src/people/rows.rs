//! A small table that is read from memory and written through to the store.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use event_listener::Event;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::runtime::log;
use crate::server::{ApiError, ApiResult};
use crate::store::Store;
use crate::time::Time;

const MAX_ROWS: usize = 50_000;

pub trait Row: Clone + Serialize + DeserializeOwned {
    const TABLE: &'static str;

    fn key(&self) -> String;

    fn expires_at(&self) -> Option<Time> {
        None
    }
}

/// Readers never see an expired row.
pub struct Rows<T> {
    store: Store,
    changed: Arc<Event>,
    rows: Mutex<BTreeMap<String, T>>,
}

fn is_live(row: &impl Row) -> bool {
    row.expires_at().is_none_or(|at| at > Time::now())
}

impl<T: Row> Rows<T> {
    pub fn load(store: &Store, changed: &Arc<Event>) -> Result<Self> {
        let rows = store.table::<T>(T::TABLE).all()?.into_iter().map(|row| (row.key(), row)).collect();
        Ok(Self { store: store.clone(), changed: changed.clone(), rows: Mutex::new(rows) })
    }

    pub fn read<U>(&self, key: &str, look: impl FnOnce(&T) -> U) -> Option<U> {
        self.rows.lock().get(key).filter(|row| is_live(*row)).map(look)
    }

    pub fn get(&self, key: &str) -> Option<T> {
        self.read(key, T::clone)
    }

    pub fn matching(&self, wanted: impl Fn(&T) -> bool) -> Vec<T> {
        self.rows.lock().values().filter(|row| is_live(*row) && wanted(row)).cloned().collect()
    }

    pub fn put(&self, row: &T) -> ApiResult<()> {
        let (mut rows, key) = (self.rows.lock(), row.key());
        if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
            let message = format!("the plane already has {MAX_ROWS} {}; remove some first", T::TABLE);
            return Err(ApiError::conflict("LIMIT_REACHED", message));
        }
        self.store.table(T::TABLE).put(&key, row)?;
        rows.insert(key, row.clone());
        self.changed.notify(usize::MAX);
        Ok(())
    }

    /// Takes effect even on a full disk. The `sync` that follows reports that.
    pub fn take(&self, unwanted: impl Fn(&T) -> bool) -> Vec<T> {
        let taken: Vec<_> = self.rows.lock().extract_if(.., |_, row| unwanted(row)).collect();
        for (key, _) in &taken {
            if let Err(error) = self.store.table::<T>(T::TABLE).remove(key) {
                log(format_args!("cannot remove a row of {}: {error:#}", T::TABLE));
            }
            self.changed.notify(usize::MAX);
        }
        taken.into_iter().map(|(_, row)| row).collect()
    }

    pub fn take_expired(&self) -> Vec<T> {
        self.take(|row| !is_live(row))
    }

    pub fn next_expiry(&self) -> Option<Time> {
        self.rows.lock().values().filter_map(Row::expires_at).min()
    }
}
