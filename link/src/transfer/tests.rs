//! Copies between two multiplexers in memory, and senders that break the rules.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;

use limpet_wire::stream::{Frame, Priority};
use limpet_wire::transfer::{Path as Name, Step};
use smol::future::{or, poll_fn, zip};

use super::{Outgoing, Receiver, offer, send};
use crate::{Mux, Reset, Stream};

struct Scratch(PathBuf);

impl Scratch {
    fn new() -> Self {
        let path = std::env::temp_dir().join(format!("limpet-transfer-{:x}", u64::from_le_bytes(crate::random())));
        fs::create_dir_all(path.join("out")).unwrap();
        Self(path)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).unwrap();
    }
}

/// Every path below `root`, with a file's contents or a link's target.
fn contents(root: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let mut all = Vec::new();
    for child in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let (name, kind) = (PathBuf::from(child.file_name()), child.file_type().unwrap());
        if kind.is_dir() {
            all.extend(contents(&child.path()).into_iter().map(|(path, bytes)| (name.join(path), bytes)));
        }
        let target = fs::read_link(child.path()).map(|target| target.into_os_string().into_encoded_bytes());
        all.push((name, target.or_else(|_| fs::read(child.path())).unwrap_or_default()));
    }
    all.sort();
    all
}

/// Runs both ends over a link that is lost after `frames` frames. Also returns the bytes that it carried.
fn linked<A, B>(
    mut frames: usize,
    near: impl AsyncFnOnce(&Stream) -> A,
    far: impl AsyncFnOnce(&Stream) -> B,
) -> (A, B, usize) {
    let muxes = [Mux::new(1 << 20), Mux::new(1 << 20)];
    let [ours, theirs] = muxes.each_ref().map(|mux| mux.open(Priority::Bulk).unwrap());
    let carried = AtomicUsize::new(0);
    let link = poll_fn(|cx| {
        for from in [0, 1] {
            while let Some(packet) = muxes[from].next(cx) {
                if frames == 0 {
                    muxes.iter().for_each(Mux::close);
                    break;
                }
                frames -= 1;
                let bytes = packet.unsealed();
                carried.fetch_add(bytes.len(), Ordering::Relaxed);
                muxes[1 - from].receive(Frame::parse(&bytes).unwrap()).unwrap();
            }
        }
        Poll::Pending
    });
    let (sent, received) = smol::block_on(or(zip(near(&ours), far(&theirs)), link));
    (sent, received, carried.into_inner())
}

fn attempt(frames: usize, source: &Path, receiver: &mut Receiver) -> (Result<(), Reset>, usize) {
    let near = async |stream: &Stream| send(stream, source, true, &|_, _| ()).await;
    let (sent, _, carried) = linked(frames, near, async |stream| receiver.run(stream, &|_, _| ()).await);
    (sent, carried)
}

fn sample_tree(root: &Path) {
    fs::create_dir_all(root.join("a/empty")).unwrap();
    fs::write(root.join("a/large"), (0..200_000u32).map(|n| (n % 251) as u8).collect::<Vec<_>>()).unwrap();
    fs::write(root.join("small"), "small").unwrap();
    fs::write(root.join("nothing"), "").unwrap();
    symlink("../small", root.join("a/link")).unwrap();
}

#[test]
fn a_link_lost_at_any_frame_resumes_without_sending_again() {
    let scratch = Scratch::new();
    let source = scratch.0.join("source");
    sample_tree(&source);
    for cut in 0.. {
        let target = scratch.0.join(format!("out/{cut}"));
        let mut receiver = Receiver::upload(target.clone());
        let (first, before) = attempt(cut, &source, &mut receiver);
        if first.is_ok() {
            assert!(cut > 20);
            break;
        }
        assert_eq!(first, Err(Reset::link_lost()));
        let (second, after) = attempt(usize::MAX, &source, &mut receiver);
        assert_eq!(second, Ok(()), "cut at {cut}");
        assert_eq!(contents(&target), contents(&source), "cut at {cut}");
        assert!(before + after < 202_000, "cut at {cut}");
    }
}

#[test]
fn a_source_that_changed_starts_again_and_a_dropped_receiver_leaves_nothing() {
    let scratch = Scratch::new();
    let (source, out) = (scratch.0.join("file"), scratch.0.join("out"));
    fs::write(&source, vec![1; 300_000]).unwrap();
    let mut receiver = Receiver::upload(out.clone());
    assert!(attempt(8, &source, &mut receiver).0.is_err());
    assert_eq!(contents(&out).len(), 1);
    drop(receiver);
    assert_eq!(contents(&out), []);

    let mut receiver = Receiver::upload(out.clone());
    assert!(attempt(8, &source, &mut receiver).0.is_err());
    fs::write(&source, vec![2; 299_999]).unwrap();
    assert_eq!(attempt(usize::MAX, &source, &mut receiver).0, Ok(()));
    assert_eq!(contents(&out), [("file".into(), vec![2; 299_999])]);
}

/// Plays `steps` to a download of `wanted`. Each file is given one byte.
fn from_board(out: &Path, recursive: bool, directory: bool, steps: &[Step<'_>]) -> Result<(), Reset> {
    let board = async |stream: &Stream| {
        offer(stream, &Step::Offer { name: Name(b"chosen"), directory, bytes: 1, fingerprint: 0 }).await?;
        for step in steps {
            if let Step::File { path, mode, .. } = *step {
                let mut file = Outgoing::begin(stream, path.0, 1, mode).await?;
                file.write(b"x").await?;
                file.end().await?;
            } else {
                stream.note(step).await?;
            }
        }
        super::finish(stream).await
    };
    let mut receiver = Receiver::download(out.into(), "wanted".as_ref(), recursive);
    linked(usize::MAX, board, async |stream| receiver.run(stream, &|_, _| ()).await).1
}

fn file(path: &[u8]) -> Step<'_> {
    Step::File { path: Name(path), size: 1, mode: 0o4755 }
}

fn directory(path: &[u8]) -> Step<'_> {
    Step::Directory { path: Name(path), mode: 0o755 }
}

#[test]
fn no_name_from_a_board_leads_out_of_the_destination() {
    let scratch = Scratch::new();
    let (out, outside) = (scratch.0.join("out"), scratch.0.join("outside"));
    fs::create_dir(&outside).unwrap();
    let absolute = outside.join("file").into_os_string().into_encoded_bytes();
    let link = Step::Symlink { path: Name(b"link"), target: Name(outside.as_os_str().as_encoded_bytes()) };
    let attempts = [
        vec![directory(b""), file(b"../../outside/file")],
        vec![directory(b""), file(&absolute)],
        vec![directory(b""), directory(b".."), file(b"../file")],
        vec![directory(b""), link, file(b"link/file")],
        vec![directory(b""), link, directory(b"link"), file(b"link/file")],
        vec![directory(b""), file(b"")],
        vec![directory(b""), file(b"a\0b")],
        vec![Step::Symlink { path: Name(b""), target: Name(b"../outside") }, file(b"file")],
        vec![file(b"sibling")],
    ];
    for merging in [false, true] {
        for steps in &attempts {
            if merging {
                fs::create_dir_all(out.join("wanted")).unwrap();
            }
            assert!(from_board(&out, true, true, steps).is_err(), "{steps:?}");
            assert_eq!(contents(&outside), [], "{steps:?}");
            assert!(contents(&out).iter().all(|(path, _)| merging && path.starts_with("wanted")), "{steps:?}");
        }
    }
}

#[test]
fn a_board_chooses_neither_the_name_nor_the_kind_nor_a_setuid_bit() {
    let scratch = Scratch::new();
    let out = scratch.0.join("out");
    assert!(from_board(&out, false, true, &[directory(b""), file(b"a")]).is_err());
    assert!(from_board(&out, false, false, &[directory(b""), file(b"a")]).is_err());
    assert_eq!(contents(&out), []);
    assert_eq!(from_board(&out, false, false, &[file(b"")]), Ok(()));
    assert_eq!(contents(&out), [("wanted".into(), b"x".to_vec())]);
    assert_eq!(rustix::fs::stat(out.join("wanted")).unwrap().st_mode & 0o7777, 0o755);
}

#[test]
fn a_wrong_checksum_or_surplus_bytes_keep_the_old_file() {
    for (bytes, complaint) in [(&b"new"[..], "checksum"), (b"too long", "rules")] {
        let scratch = Scratch::new();
        let out = scratch.0.join("out");
        fs::write(out.join("file"), "old").unwrap();
        let sender = async |stream: &Stream| {
            offer(stream, &Step::Offer { name: Name(b"file"), directory: false, bytes: 3, fingerprint: 0 }).await?;
            Outgoing::begin(stream, b"", 3, 0o644).await?.write(bytes).await?;
            stream.note(&Step::Sum(1)).await
        };
        let mut receiver = Receiver::upload(out.clone());
        let (_, received, _) = linked(usize::MAX, sender, async |stream| receiver.run(stream, &|_, _| ()).await);
        assert!(received.unwrap_err().0.contains(complaint));
        assert_eq!(contents(&out), [("file".into(), b"old".to_vec())]);
    }
}
