//! A pane on a plain protocol 14 node, through `tail_start`, `input` and `capture`. Viewers cannot tell.

use base64ct::{Base64, Encoding};
use limpet_wire::answer::{Cursor, LogSlice};
use limpet_wire::command::Command;
use limpet_wire::grid::Grid;
use limpet_wire::json::{Nullable, Positive, Text};
use parking_lot::Mutex;
use smol::channel::{Receiver, Sender, bounded};
use smol::future::or;

use super::hub::{Hub, Request};
use crate::keys::new_id;
use crate::nodes::{CallError, Link};

/// Protocol 14 has no flow control, so output past this many unread events is dropped and read again as a gap.
const UNREAD_EVENTS: usize = 16;
const MAX_READ: u64 = 512 * 1024;
const LAST_OUTPUT: u64 = 16 * 1024;
/// An offset past the end of any log, which JavaScript can still count.
const END: u64 = (1 << 53) - 1;

struct Output {
    from: u64,
    bytes: Vec<u8>,
}

/// A link's tails, by `subId`.
#[derive(Default)]
pub struct Tails(Mutex<Vec<(String, Sender<Output>)>>);

impl Tails {
    /// Takes an `output` event, and tells whether it was a sound one that had been asked for.
    pub fn deliver(&self, sub_id: Text<'_>, from: u64, to: u64, base64: Text<'_>) -> bool {
        let tails = self.0.lock();
        let Some((_, tail)) = tails.iter().find(|(id, _)| sub_id == id.as_str()) else { return false };
        let bytes = decode(base64).ok().filter(|bytes| to.checked_sub(from) == Some(bytes.len() as u64));
        bytes.map(|bytes| tail.force_send(Output { from, bytes })).is_some()
    }

    pub fn end_all(&self) {
        for (_, tail) in self.0.lock().drain(..) {
            tail.close();
        }
    }
}

fn decode(base64: Text<'_>) -> Result<Vec<u8>, CallError> {
    Base64::decode_vec(&base64.to_string()).map_err(|_| CallError::Malformed)
}

struct Tail<'a> {
    link: &'a Link,
    id: Text<'a>,
    hub: &'a Hub,
    sub_id: String,
}

impl Drop for Tail<'_> {
    fn drop(&mut self) {
        self.link.tails.0.lock().retain(|(id, _)| *id != self.sub_id);
        drop(self.link.call(&Command::TailStop { sub_id: Text::new(&self.sub_id) }));
    }
}

/// Returns once `ended` has, with the pane's last output delivered.
pub(super) async fn follow(link: &Link, id: &str, hub: &Hub, ended: impl Future<Output = ()>) -> Result<(), String> {
    let tail = Tail { link, id: Text::new(id), hub, sub_id: new_id() };
    let run = async {
        let (sender, outputs) = bounded(UNREAD_EVENTS);
        link.tails.0.lock().push((tail.sub_id.clone(), sender));
        // Subscribe before the screen is read, so that nothing falls between the two.
        let mut next = read(link, tail.id, END, 1).await?.1;
        link.call(&Command::TailStart { id: tail.id, sub_id: Text::new(&tail.sub_id), from: next }).await?;
        let (replays, asked) = bounded(1);
        let live = or(tail.requests(replays), tail.output(&outputs, asked, &mut next));
        or(
            async {
                ended.await;
                Ok(())
            },
            live,
        )
        .await?;
        while let Ok(Output { from, bytes }) = outputs.try_recv() {
            let _the_link_may_be_gone = tail.fill_gap(from, &mut next).await;
            tail.deliver(from, bytes, &mut next);
        }
        if let Ok((bytes, _, after)) = read(link, tail.id, next, MAX_READ).await {
            tail.deliver(after.saturating_sub(bytes.len() as u64), bytes, &mut next);
        }
        Ok(())
    };
    run.await.map_err(|error: CallError| error.to_string())
}

impl Tail<'_> {
    async fn requests(&self, replays: Sender<()>) -> Result<(), CallError> {
        let Self { link, id, hub, .. } = *self;
        let mut unsent = Vec::new();
        loop {
            match hub.request().await {
                Request::Keys(keys) => {
                    // `input` takes a string, so a character that was cut in two waits for its other half.
                    unsent.extend(keys);
                    let cut = unsent.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
                    let incomplete = str::from_utf8(cut).is_err_and(|error| error.error_len().is_none());
                    let whole = unsent.len() - if incomplete { cut.len() } else { 0 };
                    let text = String::from_utf8_lossy(&unsent[..whole]).into_owned();
                    unsent.drain(..whole);
                    let mut rest = text.as_str();
                    while !rest.is_empty() {
                        let (part, later) = rest.split_at(rest.floor_char_boundary(8192));
                        link.call(&Command::Input { id, data: Text::new(part) }).await?;
                        rest = later;
                    }
                }
                Request::Fit(grid) => {
                    let (cols, rows) = (Positive(grid.cols.into()), Positive(grid.rows.into()));
                    drop(link.call(&Command::Resize { id, cols, rows }));
                    self.confirm_size().await?;
                }
                Request::Replay => drop(replays.try_send(())),
            }
        }
    }

    async fn confirm_size(&self) -> Result<(), CallError> {
        let size = self.link.call(&Command::PaneSize { id: self.id }).await?.parse::<Nullable<Grid>>()?;
        size.0.into_iter().for_each(|grid| self.hub.sized(grid));
        Ok(())
    }

    async fn output(&self, outputs: &Receiver<Output>, replays: Receiver<()>, next: &mut u64) -> Result<(), CallError> {
        loop {
            self.hub.room().await;
            let replay = async { replays.recv().await.map(|()| None) };
            match or(replay, async { outputs.recv().await.map(Some) }).await.map_err(|_| CallError::Lost)? {
                Some(Output { from, bytes }) => {
                    self.fill_gap(from, next).await?;
                    self.deliver(from, bytes, next);
                }
                None => self.replay(next).await?,
            }
        }
    }

    /// Reads what lies between `next` and `until`. If the node no longer has it, viewers get the screen afresh.
    async fn fill_gap(&self, until: u64, next: &mut u64) -> Result<(), CallError> {
        let missing = until.saturating_sub(*next);
        if (1..=MAX_READ).contains(&missing) {
            let (bytes, _, after) = read(self.link, self.id, *next, missing).await?;
            if after == until && bytes.len() as u64 == missing {
                self.deliver(*next, bytes, next);
            }
        }
        if *next < until {
            *next = until;
            self.hub.missed_output();
        }
        Ok(())
    }

    fn deliver(&self, from: u64, bytes: Vec<u8>, next: &mut u64) {
        let (seen, end) = (next.saturating_sub(from), from.saturating_add(bytes.len() as u64));
        if end > *next {
            self.hub.output(limpet_link::socket::Bytes::from(bytes).slice(seen as usize..));
            *next = end;
        }
    }

    async fn replay(&self, next: &mut u64) -> Result<(), CallError> {
        let Self { link, id, hub, .. } = *self;
        self.confirm_size().await?;
        // Output between the log's end and the capture would be shown twice, so look again if there was any.
        let mut tries = 0;
        let (joined_at, capture, cursor) = loop {
            let before = read(link, id, END, 1);
            let (capture, cursor) =
                (link.call(&Command::Capture { id, lines: None }), link.call(&Command::PaneCursor { id }));
            let after = read(link, id, END, 1);
            let (before, capture, cursor, after) = (before.await?.1, capture.await?, cursor.await?, after.await?.1);
            tries += 1;
            if before == after || tries == 3 {
                break (before, capture, cursor);
            }
        };
        // Those who already watch need everything up to the join point first.
        self.fill_gap(joined_at, next).await?;
        let lines = capture.parse::<Text<'_>>()?.to_string();
        let mut screen =
            format!("\x1b[H\x1b[2J{}\x1b[m", lines.strip_suffix('\n').unwrap_or(&lines).replace('\n', "\r\n"));
        if let Nullable(Some(Cursor { x, y })) = cursor.parse()? {
            screen += &format!("\x1b[{};{}H", u32::from(y) + 1, u32::from(x) + 1);
        }
        hub.screen(screen.into());
        hub.replayed();
        Ok(())
    }
}

/// The bytes, the log's size, and the offset after the bytes.
fn read(
    link: &Link,
    id: Text<'_>,
    from: u64,
    most: u64,
) -> impl Future<Output = Result<(Vec<u8>, u64, u64), CallError>> + use<> {
    let answer = link.call(&Command::LogRead { id, from, most: Positive(most) });
    async move {
        let answer = answer.await?;
        let slice: LogSlice<'_> = answer.parse()?;
        Ok((decode(slice.base64)?, slice.size, slice.next))
    }
}

/// The end of a pane's log, on a node of either profile.
pub(super) async fn last_output(link: &Link, id: &str) -> Result<Vec<u8>, CallError> {
    let size = read(link, Text::new(id), END, 1).await?.1;
    Ok(read(link, Text::new(id), size.saturating_sub(LAST_OUTPUT), LAST_OUTPUT).await?.0)
}
