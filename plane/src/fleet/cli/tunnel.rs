//! `limpet forward` and `limpet stdio`.

use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use limpet_link::{Reset, Stream, printable, pump};
use limpet_wire::command::Command;
use limpet_wire::stream::Note;
use serde_json::json;
use smol::future::{or, pending};
use smol::io::AsyncWriteExt;
use smol::lock::Mutex;
use smol::{Async, LocalExecutor, Timer};

use crate::cli::client::Streams;
use crate::cli::exec::{send_stdin, standard};
use crate::cli::output::{self, say, warn};
use crate::cli::{Client, Globals};
use crate::runtime::Signals;

const EXAMPLES: &str = "Examples:
  limpet forward router-7 8080:127.0.0.1:80
  limpet forward router-7 8554:192.168.1.20:554     (the board's policy must allow that address)";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Forward {
    node: String,
    /// HOST is as the node sees it. It listens on 127.0.0.1 unless ADDRESS is given; LPORT 0 picks a free port
    #[arg(required = true, value_name = "[ADDRESS:]LPORT:HOST:PORT", value_parser = Tunnel::parse)]
    tunnels: Vec<Tunnel>,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  ssh -o ProxyCommand='limpet stdio %h 127.0.0.1:22' root@router-7")]
pub struct Stdio {
    node: String,
    #[arg(value_name = "HOST:PORT", value_parser = Target::parse)]
    target: Target,
}

#[derive(Clone, Debug, PartialEq)]
struct Target {
    host: String,
    port: u16,
}

#[derive(Clone, Debug, PartialEq)]
struct Tunnel {
    listen: SocketAddr,
    target: Target,
}

/// Splits off the last field. An IPv6 address is in brackets, which are dropped.
fn last_field(text: &str) -> Option<(&str, &str)> {
    match text.strip_suffix(']') {
        Some(rest) => rest.rsplit_once('[').map(|(before, field)| (before.strip_suffix(':').unwrap_or(before), field)),
        None => Some(text.rsplit_once(':').unwrap_or(("", text))),
    }
}

impl Target {
    /// Takes `HOST:PORT` from the end, and returns what is before it.
    fn split(text: &str) -> Option<(&str, Self)> {
        let (rest, port) = last_field(text.trim())?;
        let (rest, host) = last_field(rest).filter(|(_, host)| !host.is_empty())?;
        Some((rest, Self { host: host.into(), port: port.parse().ok().filter(|&port| port > 0)? }))
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let whole = Self::split(text).filter(|(rest, _)| rest.is_empty());
        whole.map(|(_, target)| target).ok_or("expected HOST:PORT, such as 127.0.0.1:22 or [::1]:22")
    }

    fn open(&self, streams: &Streams) -> Result<Stream, Reset> {
        streams.open(|stream| Command::OpenTcp { stream, host: self.host.as_str().into(), port: self.port })
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

impl Tunnel {
    fn parse(text: &str) -> Result<Self, &'static str> {
        let parsed = Target::split(text).and_then(|(rest, target)| {
            let (rest, port) = last_field(rest)?;
            let address = match last_field(rest)? {
                ("", "" | "localhost") => IpAddr::V4(Ipv4Addr::LOCALHOST),
                ("", address) => address.parse().ok()?,
                _ => return None,
            };
            Some(Self { listen: SocketAddr::new(address, port.parse().ok()?), target })
        });
        parsed.ok_or("expected LPORT:HOST:PORT, such as 8080:127.0.0.1:80")
    }
}

async fn connected(stream: &Stream) -> Result<()> {
    match stream.recv().await?.and_then(|chunk| chunk.note()) {
        Some(Note::Connected) => Ok(()),
        _ => bail!("the node did not open the tunnel"),
    }
}

/// The one WebSocket that carries every connection, dialed again when it has gone.
struct Carrier<'a> {
    client: &'a Client,
    node: &'a str,
    streams: Mutex<Streams>,
}

impl Carrier<'_> {
    async fn open(&self, target: &Target) -> Result<Stream> {
        let mut streams = self.streams.lock().await;
        match target.open(&streams) {
            Err(reset) if reset.is_link_lost() => *streams = self.client.streams(self.node).await?,
            opened => return Ok(opened?),
        }
        Ok(target.open(&streams)?)
    }

    async fn carry(&self, tcp: Async<TcpStream>, target: &Target) -> Result<()> {
        tcp.get_ref().set_nodelay(true)?;
        let stream = self.open(target).await?;
        connected(&stream).await?;
        match pump::splice(&tcp, &stream).await {
            Err(reset) if reset.is_link_lost() => {
                // A reset, so that a download which was cut short does not look complete.
                socket2::SockRef::from(tcp.get_ref()).set_linger(Some(Duration::ZERO))?;
                Err(reset.into())
            }
            _ => Ok(()),
        }
    }
}

pub async fn forward(client: &Client, globals: &Globals, Forward { node, tunnels }: Forward) -> Result<()> {
    let stop = Signals::to_stop()?;
    let carrier = Carrier { client, node: &node, streams: Mutex::new(client.streams(&node).await?) };
    let listeners = tunnels.iter().map(|Tunnel { listen, target }| {
        let listener = Async::<TcpListener>::bind(*listen)
            .with_context(|| format!("cannot listen on {listen}; choose another port, or 0 for any"))?;
        rustix::net::listen(&listener, 1024)?;
        Ok((listener.get_ref().local_addr()?, listener, target))
    });
    let listeners = listeners.collect::<Result<Vec<_>>>()?;
    let listing = listeners.iter().map(|(listen, _, target)| json!({"listen": listen, "target": target.to_string()}));
    if globals.json {
        output::json(&listing.collect::<Vec<_>>())?;
    } else {
        for (listen, _, target) in &listeners {
            say(printable(&format!("Forwarding {listen} to {target} on {node}")));
        }
    }
    let (carrier, connections) = (&carrier, LocalExecutor::new());
    let complain = |target: &Target, error: anyhow::Error| warn(printable(&format!("limpet: {target}: {error:#}")));
    let accepting = listeners.iter().map(|(_, listener, target)| async {
        let target = *target;
        loop {
            match listener.accept().await {
                Ok((tcp, _)) => connections
                    .spawn(
                        async move { carrier.carry(tcp, target).await.unwrap_or_else(|error| complain(target, error)) },
                    )
                    .detach(),
                Err(error) => {
                    complain(target, error.into());
                    Timer::after(Duration::from_millis(200)).await;
                }
            }
        }
    });
    let accepting = async { drop::<Vec<()>>(futures_util::future::join_all(accepting).await) };
    connections.run(or(stop.next(), accepting)).await;
    Ok(())
}

/// The end of standard input is passed on as a half-close. The far end's close ends the command.
pub async fn stdio(client: &Client, Stdio { node, target }: Stdio) -> Result<()> {
    let streams = client.streams(&node).await?;
    let stream = target.open(&streams)?;
    let input = async {
        // The other direction reports why.
        let _ = send_stdin(&stream).await;
        pending().await
    };
    let output = async {
        connected(&stream).await?;
        let mut stdout = standard(io::stdout())?;
        let ending = loop {
            match stream.recv().await {
                Ok(Some(chunk)) => stdout.write_all(&chunk.bytes).await?,
                ending => break ending,
            }
        };
        stdout.flush().await?;
        anyhow::Ok(ending.map(drop)?)
    };
    match or(input, output).await {
        Err(error) if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => Ok(()),
        ending => ending,
    }
}

#[cfg(test)]
mod tests {
    use super::Tunnel;

    #[test]
    fn tunnels_are_written_as_for_ssh() {
        for (text, listen, target) in [
            (" 8080:camera.lan:80 ", "127.0.0.1:8080", "camera.lan:80"),
            ("0.0.0.0:1:[fe80::1]:2", "0.0.0.0:1", "[fe80::1]:2"),
            ("[::1]:0:127.0.0.1:22", "[::1]:0", "127.0.0.1:22"),
        ] {
            let tunnel = Tunnel::parse(text).unwrap();
            assert_eq!((tunnel.listen.to_string(), tunnel.target.to_string()), (listen.into(), target.into()));
        }
        for text in ["", "80", "8080:80", "1::2", "1:host:0", "70000:host:80", "1:::1:22", "a:b:1:host:2", "1:host]:2"]
        {
            assert!(Tunnel::parse(text).is_err(), "{text}");
        }
    }
}
