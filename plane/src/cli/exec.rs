//! `limpet exec` on one node: standard input, output, error and the exit status pass through exactly.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use limpet_link::{Reset, Stream};
use limpet_wire::command::Command;
use limpet_wire::json::{List, Positive, Text};
use limpet_wire::stream::{Lane, MAX_CHUNK, Note};
use smol::Unblock;
use smol::future::or;
use smol::io::{AsyncReadExt, AsyncWriteExt};

use super::Client;
use super::output::warn;

/// The status of a command that its timeout stopped, as timeout(1) has it.
pub const TIMED_OUT: u8 = 124;

pub async fn one(client: &Client, node: &str, argv: &[String], timeout: Option<Duration>) -> Result<ExitCode> {
    let streams = client.streams(node).await?;
    let argv: Vec<_> = argv.iter().map(|word| Text::new(word)).collect();
    let timeout_ms = timeout.map(|limit| Positive(limit.as_millis().clamp(1, 1 << 52) as u64));
    let stream = streams.open(|stream| Command::OpenExec {
        stream,
        argv: List::Of(&argv),
        timeout_ms,
        detach: None,
        undo: None,
    })?;
    let input = async {
        // The command may exit without reading it all.
        let _ = send_stdin(&stream).await;
        std::future::pending().await
    };
    or(input, receive(&stream)).await
}

/// One of this process's standard streams. It may block, and is shared with other processes, so a thread waits on it.
pub fn standard(stream: impl AsFd) -> io::Result<Unblock<File>> {
    Ok(Unblock::with_capacity(4 * MAX_CHUNK, stream.as_fd().try_clone_to_owned()?.into()))
}

/// Sends standard input, and ends the stream after it.
pub async fn send_stdin(stream: &Stream) -> Result<(), Reset> {
    let (mut stdin, mut buffer) = (standard(io::stdin())?, vec![0; MAX_CHUNK]);
    while let Ok(length @ 1..) = stdin.read(&mut buffer).await {
        stream.send(Lane::Data, &buffer[..length]).await?;
    }
    stream.end();
    Ok(())
}

async fn receive(stream: &Stream) -> Result<ExitCode> {
    let mut outputs = [standard(io::stdout())?, standard(io::stderr())?];
    let mut current = 0;
    let status = loop {
        let chunk = match stream.recv().await {
            Ok(Some(chunk)) => chunk,
            Ok(None) => break Err(anyhow!("the node sent no exit status")),
            Err(reset) if reset.is_link_lost() => break Err(anyhow!("{reset}, so the command's outcome is unknown")),
            Err(reset) => break Err(reset.into()),
        };
        match (chunk.lane, chunk.note()) {
            (lane @ (Lane::Data | Lane::Stderr), _) => {
                // Where both go to one place, they keep their order.
                let previous = std::mem::replace(&mut current, usize::from(lane == Lane::Stderr));
                if previous != current {
                    outputs[previous].flush().await?;
                }
                match outputs[current].write_all(&chunk.bytes).await {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(ExitCode::from(141)),
                    written => written?,
                }
            }
            (_, Some(Note::Exit(code))) => break Ok(exit_status(code)),
            (_, Some(Note::TimedOut)) => {
                outputs[current].flush().await?;
                warn("limpet: the command was stopped at its timeout");
                break Ok(ExitCode::from(TIMED_OUT));
            }
            _ => {}
        }
    };
    match outputs[current].flush().await {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot write the command's output: {error}"),
        _ => status,
    }
}

/// A remote status as this process's own. One that is unknown is a failure.
pub fn exit_status(code: Option<i32>) -> ExitCode {
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
