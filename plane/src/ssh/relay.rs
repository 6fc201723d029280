//! Between a member and a board: the plane carries SSH's ciphertext, and the board's requests to the voters.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use limpet_link::{Stream, timeout};
use limpet_wire::command::Command;
use limpet_wire::json::Text;
use limpet_wire::ssh::message::{Notice, Request};
use limpet_wire::ssh::{Id, MAX_REQUEST, Refusal, Session, kind};
use limpet_wire::stream::Lane;
use smol::future::{or, pending};

use super::codec::{frame, to_token, within};
use super::desk::Desk;
use super::overview::describe;
use super::protocol::{Ask, SMALL, Tell};
use super::routes::open_greeting;
use super::socket::{Incoming, Outgoing, Reassembly, Socket};
use crate::nodes::Node;
use crate::people::{Caller, audit};
use crate::plane::Plane;

/// A supervisor speaks at least every few seconds once it has started.
const BOARD_SILENCE: Duration = Duration::from_secs(30);
/// The member's OpenSSH sends a keep-alive every few seconds.
const MEMBER_SILENCE: Duration = Duration::from_secs(45);
/// How long SSH's last bytes may trail the news that the session has ended.
const DRAIN: Duration = Duration::from_secs(2);

/// Runs a session to its end, and returns the framed notice of that.
pub async fn session(plane: &'static Plane, caller: &Caller, greeting: &[u8], member: &mut Socket) -> Result<Vec<u8>> {
    // A session runs once, so nobody but its member may spend it.
    let (signer, id) = open_greeting(greeting)?;
    let service = {
        let inner = plane.ssh.lock().await;
        let session: Session = inner.replica.log()?.records.view().body(kind::SESSION, &id).ok_or(Refusal::Unknown)?;
        ensure!(session.member == signer, Refusal::WrongCaller);
        session.service
    };
    let (node, request) = (host(plane, &service).await?, format!("lease {id}"));
    let mut board = Board::open(plane, &node, &request)?;
    let first = board.notice().await?;
    if notice(&first)? != Notice::Started {
        return Ok(frame(&Tell::Notice(notice(&first)?)));
    }
    audit(plane, caller, "ssh.session", Some(&node), format_args!("session {id} for member {signer}"));
    let _running = plane.ssh.mark_running(id);
    let data = open(&node, &format!("data {request}"))?;
    member.outgoing.send(&Tell::Notice(Notice::Started)).await?;

    let mut download = std::pin::pin!(futures_util::future::maybe_done(download(&data, &mut member.outgoing)));
    let carry = async {
        download.as_mut().await;
        pending().await
    };
    let last = or(board.notice(), or(upload(&mut member.incoming, &data), carry)).await?;
    timeout(DRAIN, download).await;
    Ok(frame(&Tell::Notice(notice(&last)?)))
}

/// Hands a fence to a service's board, and returns the framed notice of what its store now holds.
pub async fn fence(plane: &'static Plane, caller: &Caller, service: &Id, signed: &[u8]) -> Result<Vec<u8>> {
    let node = host(plane, service).await?;
    ensure!(signed.len() <= 512, limpet_wire::ssh::Error::TooLarge);
    let answer = Board::open(plane, &node, &to_token("fence ", signed))?.notice().await?;
    if !signed.is_empty() && matches!(notice(&answer)?, Notice::Store { .. }) {
        audit(plane, caller, "ssh.fence", Some(&node), service);
    }
    Ok(frame(&Tell::Notice(notice(&answer)?)))
}

async fn host(plane: &Plane, service: &Id) -> Result<Arc<Node>> {
    let inner = plane.ssh.lock().await;
    let (_, consent) = describe(&inner.replica.log()?.records, service).ok_or(Refusal::Unknown)?;
    plane.nodes.by_id(consent.host.0).context("the service's node has been deleted")
}

fn open(node: &Node, request: &str) -> Result<Stream> {
    let link = node.link().map_err(|error| anyhow!(error.message))?;
    link.open_stream(|stream| Command::OpenSsh { stream, request: Text::new(request) })
        .map_err(|error| anyhow!("{error}"))
}

async fn download(board: &Stream, member: &mut Outgoing) {
    while let Ok(Some(chunk)) = board.recv().await {
        if member.send(&Tell::Data(&chunk.bytes)).await.is_err() {
            break;
        }
    }
}

/// Ends only when the member has gone.
async fn upload<T>(member: &mut Incoming, board: &Stream) -> Result<T> {
    loop {
        match postcard::from_bytes(&within(MEMBER_SILENCE, member.next(SMALL)).await?)? {
            Ask::Data([]) => board.end(),
            // The board's other stream will say why it takes no more.
            Ask::Data(bytes) => _ = board.send(Lane::Data, bytes).await,
            _ => bail!("only SSH's bytes may follow the start of a session"),
        }
    }
}

/// The channel to a warden and its supervisor.
struct Board {
    stream: Stream,
    received: Reassembly,
    desk: Desk<'static>,
}

impl Board {
    fn open(plane: &'static Plane, node: &Node, request: &str) -> Result<Self> {
        Ok(Self {
            stream: open(node, request)?,
            received: Reassembly::default(),
            desk: Desk::new(&plane.ssh, &node.id),
        })
    }

    /// Answers the board's requests until it has news, and returns that message.
    async fn notice(&mut self) -> Result<Vec<u8>> {
        loop {
            let Some(message) = self.received.pop(MAX_REQUEST)? else {
                let next = within(BOARD_SILENCE, async { Ok(self.stream.recv().await?) });
                let chunk = self.desk.wait(next).await.context("the board")?;
                self.received.push(&chunk.context("the board stopped without a word")?.bytes);
                continue;
            };
            let reply = match postcard::from_bytes(&message)? {
                Request::Notice(_) => return Ok(message),
                request => frame(&self.desk.answer(request).await.reply()),
            };
            // A supervisor that has gone cannot take its answer, and its warden's notice may be waiting.
            let _ = self.desk.wait(timeout(BOARD_SILENCE, self.stream.send(Lane::Data, &reply))).await;
        }
    }
}

fn notice(message: &[u8]) -> Result<Notice<'_>> {
    let Request::Notice(notice) = postcard::from_bytes(message)? else { bail!("the board sent no notice") };
    Ok(notice)
}
