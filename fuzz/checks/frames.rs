//! The binary frames of `limpet/1`, and the messages on their control lanes.

use std::path::{Component, Path};

use limpet_wire::grid::Grid;
use limpet_wire::stream::{DATA_HEADER, Frame, Health, Lane, MAX_CHUNK, Note};
use limpet_wire::transfer::{self, Step};

fn written(message: &impl serde::Serialize, room: usize) -> Vec<u8> {
    postcard::to_slice(message, &mut vec![0; room]).unwrap().to_vec()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let path = transfer::Path(b"etc/config/network");
    let frames = [
        Frame::Data { id: u32::MAX, lane: Lane::Screen, bytes: b"bytes" },
        Frame::Credit { id: 1, bytes: 65_536 },
        Frame::End { id: 300 },
        Frame::Reset { id: 2, reason: "cancelled" },
        Frame::Ping { link_age_s: 30 },
        Frame::Health(Health { wall_s: u64::MAX, ..Health::default() }),
    ];
    let notes = [Note::Fit(Grid::DEFAULT), Note::Exit(Some(-1))];
    let steps = [Step::File { path, size: 9, mode: 0o644 }, Step::Symlink { path, target: transfer::Path(b"../x") }];
    [&frames.map(|m| written(&m, 64))[..], &notes.map(|m| written(&m, 64)), &steps.map(|m| written(&m, 64))].concat()
}

pub fn check(input: &[u8]) -> bool {
    let frame = Frame::parse(input).inspect(|frame| {
        let again = written(frame, input.len());
        assert!(Frame::is_frame(&again));
        assert_eq!(Frame::parse(&again), Some(*frame));
        if let Frame::Data { bytes, .. } = frame {
            assert!(bytes.len() <= MAX_CHUNK && again.len() <= bytes.len() + DATA_HEADER);
        }
    });
    let note = postcard::from_bytes::<Note>(input);
    let step = postcard::from_bytes::<Step<'_>>(input);
    if let Ok(Step::File { path, .. } | Step::Directory { path, .. } | Step::Symlink { path, .. }) = step
        && let Some(names) = path.names()
    {
        for name in names.map(String::from_utf8_lossy) {
            assert!(Path::new(&*name).components().eq([Component::Normal(name.as_ref().as_ref())]), "{name}");
        }
    }
    frame.is_some() || note.is_ok() || step.is_ok()
}
