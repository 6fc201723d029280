//! Moving bytes between descriptors and streams, with no buffer held while idle.

use std::cell::RefCell;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsFd;

use limpet_wire::stream::{Lane, MAX_CHUNK};
use rustix::io::Errno;
use smol::Async;
use smol::future::{or, try_zip};

use crate::{Reset, Stream};

/// Lends the thread's one read buffer, of [`MAX_CHUNK`] bytes. Calls must not nest.
pub fn with_buffer<T>(borrow: impl FnOnce(&mut [u8]) -> T) -> T {
    thread_local!(static BUFFER: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_CHUNK]));
    BUFFER.with_borrow_mut(|buffer| borrow(buffer))
}

/// Sends all that a non-blocking descriptor yields, until its end. It does not end the stream.
pub async fn send_from<T: AsFd>(source: &Async<T>, stream: &Stream, lane: Lane) -> Result<(), Reset> {
    loop {
        let room = stream.room().await?;
        let read = with_buffer(|buffer| {
            rustix::io::read(source, &mut buffer[..room]).inspect(|&length| {
                if length > 0 {
                    stream.push(lane, &buffer[..length]);
                }
            })
        });
        match read {
            Ok(0) => return Ok(()),
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => source.readable().await?,
            Err(error) => return Err(io::Error::from(error).into()),
        }
    }
}

pub async fn write_all<T: AsFd>(sink: &Async<T>, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[sink.write_with(|sink| Ok(rustix::io::write(sink, bytes)?)).await?..];
    }
    Ok(())
}

/// Writes the stream's data lane to a descriptor, until the peer's end.
pub async fn receive_into<T: AsFd>(stream: &Stream, sink: &Async<T>) -> Result<(), Reset> {
    while let Some(chunk) = stream.recv().await? {
        if chunk.lane == Lane::Data {
            write_all(sink, &chunk.bytes).await?;
        }
    }
    Ok(())
}

/// Joins a TCP connection to a stream until both directions have ended; each half-close is passed on.
pub async fn splice(tcp: &Async<TcpStream>, stream: &Stream) -> Result<(), Reset> {
    let outward = async {
        // After a failure here, what the peer has already sent is still delivered.
        match or(send_from(tcp, stream, Lane::Data), async { Err(stream.aborted().await) }).await {
            Ok(()) => stream.end(),
            Err(reset) => stream.reset(&reset.0),
        }
        Ok(())
    };
    let inward = async {
        receive_into(stream, tcp).await?;
        Ok::<_, Reset>(tcp.get_ref().shutdown(Shutdown::Write)?)
    };
    try_zip(outward, inward).await.map(drop).inspect_err(|reset| stream.reset(&reset.0))
}

/// Joins two streams, as the plane does between an operator and a board. Everything that the board sent before a reset
/// is delivered; the operator's reset acts at once, even while the board takes no data.
pub async fn bridge(operator: &Stream, board: &Stream) {
    async fn forward(from: &Stream, to: &Stream) -> Result<(), Reset> {
        while let Some(chunk) = from.recv().await? {
            // The other direction reports why `to` has gone, after its last chunks.
            if to.send(chunk.lane, &chunk.bytes).await.is_err() {
                return Ok(());
            }
        }
        to.end();
        Ok(())
    }
    let outward = async {
        let _seen_again_below = or(forward(operator, board), async { Err(board.aborted().await) }).await;
        Ok(())
    };
    let both = async { try_zip(outward, forward(board, operator)).await.map(drop) };
    if let Err(reset) = or(async { Err(operator.aborted().await) }, both).await {
        board.reset(&reset.0);
        operator.reset(&reset.0);
    }
}
