//! The backup file: the plane's keys and one snapshot of its whole store.
//!
//! After [`MAGIC`] come records of a kind byte and a field, which is a big-endian `u32` length and that many bytes.
//! `K` holds keys.json, `S` names the keyspace of the rows that follow, and `R` has two fields, a key and a value.
//! `E` has none and is followed by the SHA-256 of everything before.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fjall::{KeyspaceCreateOptions, Readable};
use ring::digest;

use crate::store::Store;

const MAGIC: &[u8] = b"limpet backup 1\n";
const MAX_FIELD: usize = 64 << 20;

pub enum Record {
    Keys(Vec<u8>),
    Keyspace(String),
    Row(Vec<u8>, Vec<u8>),
}

struct Summed<T> {
    inner: T,
    sum: digest::Context,
}

impl<T> Summed<T> {
    fn new(inner: T) -> Self {
        Self { inner, sum: digest::Context::new(&digest::SHA256) }
    }
}

impl<W: Write> Summed<W> {
    fn put(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.sum.update(bytes);
        self.inner.write_all(bytes)
    }

    fn record(&mut self, kind: u8, fields: &[&[u8]]) -> Result<()> {
        self.put(&[kind])?;
        for field in fields {
            ensure!(field.len() <= MAX_FIELD, "a row is too large for a backup");
            self.put(&(field.len() as u32).to_be_bytes())?;
            self.put(field)?;
        }
        Ok(())
    }
}

impl<R: Read> Summed<R> {
    fn take(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        match self.inner.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => bail!("it is cut short; use another backup"),
            read => read?,
        }
        self.sum.update(&bytes);
        Ok(bytes)
    }

    fn field(&mut self) -> Result<Vec<u8>> {
        let length = self.take(4)?.iter().fold(0, |length, &byte| length << 8 | usize::from(byte));
        ensure!(length <= MAX_FIELD, "it is damaged; use another backup");
        self.take(length)
    }
}

/// It blocks, and the plane may go on writing meanwhile.
pub fn write(data_dir: &Path, store: &Store, sink: impl Write) -> Result<()> {
    let snapshot = store.database.snapshot();
    let mut out = Summed::new(BufWriter::with_capacity(64 * 1024, sink));
    out.put(MAGIC)?;
    out.record(b'K', &[&fs::read(data_dir.join(crate::keys::FILE)).context("cannot read the plane's keys")?])?;
    for name in store.database.list_keyspace_names() {
        out.record(b'S', &[name.as_bytes()])?;
        for row in snapshot.iter(&store.database.keyspace(&name, KeyspaceCreateOptions::default)?) {
            let (key, value) = row.into_inner()?;
            out.record(b'R', &[&key, &value])?;
        }
    }
    out.record(b'E', &[])?;
    out.inner.write_all(out.sum.finish().as_ref())?;
    Ok(out.inner.flush()?)
}

/// The checksum comes last, so [`verify`] a file before acting on its records.
pub fn read(path: &Path, mut take: impl FnMut(Record) -> Result<()>) -> Result<()> {
    let mut file = Summed::new(BufReader::new(File::open(path)?));
    let magic = file.take(MAGIC.len()).unwrap_or_default();
    ensure!(magic.starts_with(b"limpet backup "), "it is not a file that `limpet backup` made");
    ensure!(magic == MAGIC, "it was made by a newer limpet; restore it with that");
    loop {
        take(match file.take(1)?[0] {
            b'K' => Record::Keys(file.field()?),
            b'S' => Record::Keyspace(String::from_utf8_lossy(&file.field()?).into_owned()),
            b'R' => Record::Row(file.field()?, file.field()?),
            kind => {
                let sum = file.sum.clone().finish();
                let whole = kind == b'E' && file.take(sum.as_ref().len())? == sum.as_ref();
                ensure!(whole, "it is damaged; use another backup");
                return Ok(());
            }
        })?;
    }
}

pub fn verify(path: &Path) -> Result<()> {
    read(path, |_| Ok(()))
}

/// A private file that takes its real name only once it is a whole backup, and is otherwise removed.
pub struct Draft {
    pub file: File,
    path: PathBuf,
    target: PathBuf,
}

impl Draft {
    pub fn new(target: &Path) -> Result<Self> {
        ensure!(fs::metadata(target).map_or(true, |old| old.is_file()), "it is not a regular file; name one");
        let path = target.with_added_extension(format!("{}.part", hex::encode(limpet_link::random::<4>())));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Self { file, path, target: target.into() })
    }

    pub fn commit(self) -> Result<()> {
        self.file.sync_all()?;
        verify(&self.path)?;
        fs::rename(&self.path, &self.target)?;
        Ok(File::open(std::path::absolute(&self.target)?.parent().unwrap_or(Path::new("/")))?.sync_all()?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _gone_if_committed = fs::remove_file(&self.path);
    }
}
