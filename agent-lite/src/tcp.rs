//! `open_tcp`: a tunnel to an address that the board's policy lists.

use std::net::{SocketAddr, TcpStream};

use limpet_link::{Dialer, Stream, pump};
use limpet_wire::stream::Note;
use smol::Async;

use crate::policy::Policy;
use crate::{Context, Result};

pub async fn serve(policy: Policy, host: String, port: u16, stream: Stream) {
    let abandoned = async { Err(stream.aborted().await.0) };
    match smol::future::or(connect(&policy, &host, port), abandoned).await {
        Ok(tcp) if stream.note(&Note::Connected).await.is_ok() => drop(pump::splice(&tcp, &stream).await),
        Ok(_) => {}
        Err(error) => stream.reset(&error),
    }
}

/// The policy judges the addresses that are dialed, so a name cannot lead around it.
async fn connect(policy: &Policy, host: &str, port: u16) -> Result<Async<TcpStream>> {
    let addresses: Vec<SocketAddr> = match host.parse() {
        Ok(address) => vec![SocketAddr::new(address, port)],
        Err(_) => smol::net::resolve((host, port)).await.context(format_args!("the board cannot resolve {host}"))?,
    };
    let mut outcome =
        Err(format!("refused by the board's policy; run `limpet-agent policy forward loopback {host}` on the board"));
    for address in addresses.into_iter().filter(|address| policy.may_forward(host, *address)) {
        let connected = Dialer::tcp(&address.ip().to_string(), port).await;
        outcome = connected.context(format_args!("the board cannot connect to {address}"));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}
