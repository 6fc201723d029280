//! The receiving end of a copy.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use limpet_wire::stream::Lane;
use limpet_wire::transfer::Step;
use smol::future::yield_now;
use xxhash_rust::xxh64::Xxh64;

use super::destination::Destination;
use super::{Progress, length_limit, out_of_order};
use crate::{Chunk, Reset, Stream};

/// How many frames are written before other tasks get a turn. A frame can take a slow flash chip a while.
const FRAMES_PER_TURN: u32 = 4;

/// Takes one copy, over as many streams as it needs. Dropping it removes whatever is not yet in place.
pub struct Receiver {
    path: PathBuf,
    name: Option<OsString>,
    recursive: bool,
    copy: Option<Partial>,
    finished: bool,
}

struct Partial {
    destination: Destination,
    fingerprint: u64,
    entries: u64,
    bytes: u64,
    file: Option<Incoming>,
}

impl Receiver {
    /// For a copy to a board, whose sender speaks for the user and so may name the root.
    pub fn upload(path: PathBuf) -> Self {
        Self { path, name: None, recursive: true, copy: None, finished: false }
    }

    /// For a copy from a board, which has no say in the root's name or in whether it may be a directory.
    pub fn download(path: PathBuf, name: &OsStr, recursive: bool) -> Self {
        Self { name: Some(name.into()), recursive, ..Self::upload(path) }
    }

    /// Returns once everything is in place. A failure resets the stream; after a lost link, call it with another.
    pub async fn run(&mut self, stream: &Stream, progress: Progress<'_>) -> Result<(), Reset> {
        let received = self.receive(stream, progress).await;
        if let Err(reset) = &received {
            // Clean up before the other end hears of it, since it may look at once.
            self.copy.take_if(|_| !reset.is_link_lost());
            stream.reset(&reset.0);
        }
        received
    }

    async fn receive(&mut self, stream: &Stream, progress: Progress<'_>) -> Result<(), Reset> {
        let first = next_step(stream).await?;
        let Some(Step::Offer { name, directory, bytes: total, fingerprint }) = first.note() else {
            return Err(out_of_order().into());
        };
        if self.finished {
            // Only the acknowledgement was lost. Copying again would put a tree inside its own copy.
            stream.note(&Step::Accept { entries: u64::MAX, offset: 0 }).await?;
            return acknowledge(stream).await;
        }
        if directory && !self.recursive {
            return Err(out_of_order().into());
        }
        let copy = match self.copy.take().filter(|copy| copy.fingerprint == fingerprint) {
            Some(copy) => copy,
            None => {
                let name = self.name.as_deref().unwrap_or(OsStr::from_bytes(name.0));
                let destination = Destination::new(&self.path, name, directory, total)?;
                Partial { destination, fingerprint, entries: 0, bytes: 0, file: None }
            }
        };
        let copy = self.copy.insert(copy);
        let offset = copy.file.as_ref().map_or(0, |file| file.received);
        stream.note(&Step::Accept { entries: copy.entries, offset }).await?;

        let mut frames = 0u32;
        while copy.take(&next_step(stream).await?, directory).await? {
            progress(copy.bytes, total);
            frames = frames.wrapping_add(1);
            if frames.is_multiple_of(FRAMES_PER_TURN) {
                yield_now().await;
            }
        }
        if let Some(copy) = self.copy.take() {
            copy.destination.finish()?;
        }
        self.finished = true;
        // The copy is whole even if the sender never hears so.
        let _ = confirm(stream).await;
        Ok(())
    }
}

impl Partial {
    /// Returns whether more is to come.
    async fn take(&mut self, chunk: &Chunk, directory: bool) -> Result<bool, Reset> {
        // The root comes first, and only a directory has anything after it.
        let in_order = |path: &[u8], is_directory| match self.entries {
            0 => path.is_empty() && is_directory == directory,
            _ => !path.is_empty() && directory,
        };
        match (chunk.note(), &mut self.file) {
            (None, Some(file)) => {
                self.destination.write(file.data(chunk)?)?;
                self.bytes += chunk.bytes.len() as u64;
                return Ok(true);
            }
            (Some(Step::File { path, size, mode }), None) if in_order(path.0, false) => {
                self.destination.begin_file(path, mode)?;
                self.file = Some(Incoming::new(size));
                return Ok(true);
            }
            // A resumed file is announced again. Were it another one, the checksum would tell.
            (Some(Step::File { .. }), Some(_)) => return Ok(true),
            (Some(Step::Sum(sum)), Some(file)) => {
                file.verify(sum)?;
                self.destination.end_file().await?;
                self.file = None;
            }
            (Some(Step::Directory { path, mode }), None) if in_order(path.0, true) => {
                self.destination.directory(path, mode)?;
            }
            (Some(Step::Symlink { path, target }), None) if self.entries > 0 && in_order(path.0, false) => {
                self.destination.symlink(path, target)?;
            }
            (Some(Step::Done), None) if self.entries > 0 => return Ok(false),
            _ => return Err(out_of_order().into()),
        }
        self.entries += 1;
        Ok(true)
    }
}

/// One file on its way in.
pub struct Incoming {
    limit: u64,
    received: u64,
    sum: Xxh64,
}

impl Incoming {
    pub fn new(size: u64) -> Self {
        Self { limit: length_limit(size), received: 0, sum: Xxh64::new(0) }
    }

    /// Counts the file's next bytes.
    pub fn data<'a>(&mut self, chunk: &'a Chunk) -> Result<&'a [u8], String> {
        self.received += chunk.bytes.len() as u64;
        if chunk.lane != Lane::Data || self.received > self.limit {
            return Err(out_of_order());
        }
        self.sum.update(&chunk.bytes);
        Ok(&chunk.bytes)
    }

    pub fn verify(&self, sum: u64) -> Result<(), String> {
        if self.sum.digest() == sum { Ok(()) } else { Err("a file's checksum did not match; copy it again".into()) }
    }
}

/// The next chunk of a copy, which must not end before its `Done`.
pub async fn next_step(stream: &Stream) -> Result<Chunk, Reset> {
    stream.recv().await?.ok_or_else(|| out_of_order().into())
}

/// Takes the sender's `Done` and repeats it.
pub async fn acknowledge(stream: &Stream) -> Result<(), Reset> {
    if next_step(stream).await?.note() != Some(Step::Done) {
        return Err(out_of_order().into());
    }
    confirm(stream).await
}

async fn confirm(stream: &Stream) -> Result<(), Reset> {
    stream.note(&Step::Done).await?;
    stream.end();
    Ok(())
}
