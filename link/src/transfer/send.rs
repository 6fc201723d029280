//! The sending end of a copy.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use limpet_wire::stream::{Lane, MAX_CHUNK};
use limpet_wire::transfer::{self, Step};
use rustix::fs::{Mode, OFlags};
use smol::future::yield_now;
use xxhash_rust::xxh64::Xxh64;

use super::walk::{Entry, Walk};
use super::{Progress, failed, length_limit, next_step, out_of_order, root_name};
use crate::pump::with_buffer;
use crate::{Reset, Stream};

/// How many entries are looked at before other tasks get a turn.
const ENTRIES_PER_TURN: u64 = 64;

/// Sends a file or a tree, and returns once the receiver has it in place. After a failure, reset the stream or
/// [`withdraw`].
pub async fn send(stream: &Stream, source: &Path, recursive: bool, progress: Progress<'_>) -> Result<(), Reset> {
    let (total, fingerprint) = survey(Walk::new(source, recursive)?).await?;
    let name = transfer::Path(root_name(source).as_bytes());
    let step = Step::Offer { name, directory: source.is_dir(), bytes: total, fingerprint };
    let (mut complete, mut offset) = offer(stream, &step).await?;

    let (mut walk, mut done) = (Walk::new(source, recursive)?, 0);
    while let Some(entry) = walk.next()? {
        let path = transfer::Path(entry.relative());
        if complete > 0 {
            complete -= 1;
            if complete.is_multiple_of(ENTRIES_PER_TURN) {
                yield_now().await;
            }
        } else if entry.metadata.is_dir() {
            stream.note(&Step::Directory { path, mode: entry.metadata.mode() }).await?;
        } else if entry.metadata.is_symlink() {
            let target = fs::read_link(&entry.path).map_err(|error| failed("read", &entry.path, error))?;
            stream.note(&Step::Symlink { path, target: transfer::Path(target.as_os_str().as_bytes()) }).await?;
        } else {
            send_file(stream, &entry, std::mem::take(&mut offset), &|sent, _| progress(done + sent, total)).await?;
        }
        done += file_size(&entry);
    }
    progress(total, total);
    finish(stream).await
}

fn file_size(entry: &Entry) -> u64 {
    if entry.metadata.is_file() { entry.metadata.len() } else { 0 }
}

/// The source's total size and its fingerprint.
async fn survey(mut walk: Walk) -> Result<(u64, u64), Reset> {
    let (mut total, mut entries, mut fingerprint) = (0u64, 0u64, Xxh64::new(0));
    while let Some(entry) = walk.next()? {
        let (size, metadata) = (file_size(&entry), &entry.metadata);
        total = total.saturating_add(size);
        fingerprint.update(entry.relative());
        // A directory's time also moves with names that are not copied, such as those of a copy into it.
        let (seconds, nanoseconds) = if metadata.is_dir() { (0, 0) } else { (metadata.mtime(), metadata.mtime_nsec()) };
        for fact in [size, seconds as u64, nanoseconds as u64] {
            fingerprint.update(&fact.to_le_bytes());
        }
        entries += 1;
        if entries.is_multiple_of(ENTRIES_PER_TURN) {
            yield_now().await;
        }
    }
    Ok((total, fingerprint.digest()))
}

/// The first `offset` bytes are read for the checksum alone.
async fn send_file(stream: &Stream, entry: &Entry, offset: u64, progress: Progress<'_>) -> Result<(), Reset> {
    let unreadable = |error| failed("read", &entry.path, error);
    // Without NONBLOCK a file such as /proc/kmsg would stop the whole process.
    let file = rustix::fs::open(&entry.path, OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).map_err(unreadable)?;
    let (file, size) = (File::from(file), entry.metadata.len());
    let mut outgoing = Outgoing::begin(stream, entry.relative(), size, entry.metadata.mode()).await?;
    let mut position = 0;
    while position < length_limit(size) {
        let (room, end) = if position < offset {
            yield_now().await;
            (MAX_CHUNK, offset)
        } else {
            (stream.room().await?, length_limit(size))
        };
        let length = with_buffer(|buffer| {
            let length = rustix::io::read(&file, &mut buffer[..(end - position).min(room as u64) as usize])?;
            outgoing.sum.update(&buffer[..length]);
            if position >= offset && length > 0 {
                stream.push(Lane::Data, &buffer[..length]);
            }
            Ok(length)
        });
        match length.map_err(unreadable)? {
            // A file in /sys is shorter than it claims, but does not change its claim.
            0 if size == 0 || file.metadata().is_ok_and(|now| now.len() == size) => return outgoing.end().await,
            0 => return Err(format!("{} shrank while it was read; copy it again", entry.path.display()).into()),
            length => position += length as u64,
        }
        progress(position.min(size), size);
    }
    if size == 0 {
        return Err(format!("{} has no size and no end; pipe it through `limpet exec`", entry.path.display()).into());
    }
    outgoing.end().await
}

/// Makes an offer. Returns how many entries the receiver has already, and how much of the next.
pub async fn offer(stream: &Stream, offer: &Step<'_>) -> Result<(u64, u64), Reset> {
    stream.note(offer).await?;
    match next_step(stream).await?.note() {
        Some(Step::Accept { entries, offset }) => Ok((entries, offset)),
        _ => Err(out_of_order().into()),
    }
}

/// Waits until the receiver has everything in place.
pub async fn finish(stream: &Stream) -> Result<(), Reset> {
    stream.note(&Step::Done).await?;
    if next_step(stream).await?.note() != Some(Step::Done) {
        return Err(out_of_order().into());
    }
    stream.end();
    Ok(())
}

/// Breaks a copy off. Unlike a reset, this returns only once the receiver has cleaned up.
pub async fn withdraw(stream: &Stream) {
    stream.end();
    while let Ok(Some(_)) = stream.recv().await {}
}

/// One file on its way out.
pub struct Outgoing<'a> {
    stream: &'a Stream,
    sum: Xxh64,
}

impl<'a> Outgoing<'a> {
    pub async fn begin(stream: &'a Stream, path: &[u8], size: u64, mode: u32) -> Result<Self, Reset> {
        stream.note(&Step::File { path: transfer::Path(path), size, mode }).await?;
        Ok(Self { stream, sum: Xxh64::new(0) })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<(), Reset> {
        self.sum.update(bytes);
        self.stream.send(Lane::Data, bytes).await
    }

    pub async fn end(&self) -> Result<(), Reset> {
        self.stream.note(&Step::Sum(self.sum.digest())).await
    }
}
