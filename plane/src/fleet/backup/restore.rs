//! Turning a backup into a data directory.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fjall::{KeyspaceCreateOptions, PersistMode};
use limpet_link::files;

use super::archive::{self, Record};
use crate::fleet::jobs;
use crate::keys;
use crate::store::Store;

pub struct Restored {
    /// Where the state that was there before now is.
    pub set_aside: Option<PathBuf>,
    /// How many commands were unfinished in the backup, and are now `unknown`.
    pub given_up: usize,
}

/// Nothing in `data_dir` changes until the whole backup has been read, and nothing in it is ever deleted.
pub fn restore(backup: &Path, data_dir: &Path, replace: bool) -> Result<Restored> {
    archive::verify(backup).with_context(|| format!("cannot restore {}", backup.display()))?;
    let present: Vec<_> = ["store", keys::FILE].into_iter().filter(|name| data_dir.join(name).exists()).collect();
    let dir = data_dir.display();
    ensure!(crate::server::connect_local(data_dir).is_err(), "a plane is running in {dir}; stop it first");
    ensure!(replace || present.is_empty(), "{dir} already holds a plane; add --force to set that aside");

    files::create_private_dir(data_dir).with_context(|| format!("cannot create {dir}"))?;
    let draft = data_dir.join("restoring");
    let _left_by_a_crash = fs::remove_dir_all(&draft);
    files::create_private_dir(&draft).with_context(|| format!("cannot write to {dir}"))?;
    let given_up = unpack(backup, &draft).inspect_err(|_| drop(fs::remove_dir_all(&draft)))?;
    if rustix::process::geteuid().is_root() {
        // The service's own account must be able to open what root restores for it.
        hand_over(&draft, &fs::metadata(data_dir)?)?;
    }

    let set_aside = (!present.is_empty()).then(|| data_dir.join(format!("before-restore-{}", super::stamp())));
    if let Some(aside) = &set_aside {
        files::create_private_dir(aside)?;
        present.iter().try_for_each(|name| fs::rename(data_dir.join(name), aside.join(name)))?;
    }
    // A plane refuses a store without keys, whereas with keys alone it would start empty.
    ["store", keys::FILE].iter().try_for_each(|name| fs::rename(draft.join(name), data_dir.join(name)))?;
    fs::remove_dir(&draft)?;
    File::open(data_dir)?.sync_all()?;
    Ok(Restored { set_aside, given_up })
}

fn hand_over(path: &Path, like: &fs::Metadata) -> std::io::Result<()> {
    if fs::symlink_metadata(path)?.is_dir() {
        fs::read_dir(path)?.try_for_each(|child| hand_over(&child?.path(), like))?;
    }
    lchown(path, Some(like.uid()), Some(like.gid()))
}

fn unpack(backup: &Path, dir: &Path) -> Result<usize> {
    let store = Store::open(&dir.join("store"))?;
    let mut keyspace = store.rows.clone();
    archive::read(backup, |record| {
        match record {
            Record::Keys(keys) => files::write_private(&dir.join(keys::FILE), &keys)?,
            Record::Keyspace(name) => {
                let options = || KeyspaceCreateOptions::default().max_memtable_size(4 << 20);
                keyspace = store.database.keyspace(&name, options)?;
            }
            Record::Row(key, value) => keyspace.insert(key, value)?,
        }
        Ok(())
    })?;
    keys::Keys::open(dir, false)?;
    let given_up = jobs::give_up_unfinished(&store)?;
    store.database.persist(PersistMode::SyncAll)?;
    Ok(given_up)
}
