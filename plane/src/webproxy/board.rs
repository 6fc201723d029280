//! A connection to a port on a board's loopback.

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use axum::body::Bytes;
use limpet_link::tls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use limpet_link::tls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use limpet_link::tls::rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};
use limpet_link::{Conn, Stream, tls};
use limpet_wire::command::Command;
use limpet_wire::stream::Lane;
use smol::io::{AsyncRead, AsyncWrite};

use crate::nodes::Node;

#[derive(Clone, Copy)]
pub struct Target {
    pub port: u16,
    pub tls: bool,
}

/// It does not wait for the board to connect, which saves a round trip; a refusal is the first read's error.
pub async fn connect(node: &Node, Target { port, tls }: Target) -> io::Result<Conn> {
    let link = node.link().map_err(|error| io::Error::other(error.message))?;
    let stream = link.open_stream(|stream| Command::OpenTcp { stream, host: "127.0.0.1".into(), port });
    let conn = StreamIo { stream: stream.map_err(|error| io::Error::other(error.to_string()))?, unread: Bytes::new() };
    if !tls {
        return Ok(Box::new(conn));
    }
    let config = ClientConfig::builder_with_provider(Arc::new(tls::provider()))
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(ProvenByLink))
        .with_no_client_auth();
    let name = ServerName::from(IpAddr::from(Ipv4Addr::LOCALHOST));
    Ok(Box::new(Abrupt(futures_rustls::TlsConnector::from(Arc::new(config)).connect(name, conn).await?)))
}

struct StreamIo {
    stream: Stream,
    unread: Bytes,
}

impl AsyncRead for StreamIo {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        while self.unread.is_empty() {
            match ready!(self.stream.poll_recv(cx)).map_err(io::Error::other)? {
                Some(chunk) if chunk.lane == Lane::Data => self.unread = chunk.bytes.into(),
                Some(_) => {}
                None => break,
            }
        }
        let length = self.unread.len().min(buffer.len());
        buffer[..length].copy_from_slice(&self.unread.split_to(length));
        Poll::Ready(Ok(length))
    }
}

impl AsyncWrite for StreamIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let length = ready!(self.stream.poll_room(cx)).map_err(io::Error::other)?.min(bytes.len());
        if length > 0 {
            self.stream.push(Lane::Data, &bytes[..length]);
        }
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.end();
        Poll::Ready(Ok(()))
    }
}

/// Small servers end a page by closing, with no `close_notify`. Nobody could forge that end here.
struct Abrupt(futures_rustls::client::TlsStream<StreamIo>);

impl AsyncRead for Abrupt {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, buffer).map(|read| match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(0),
            read => read,
        })
    }
}

impl AsyncWrite for Abrupt {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(cx)
    }
}

/// A router's certificate is self-signed. The link has already proven the board, and the rest is its loopback.
#[derive(Debug)]
struct ProvenByLink;

type Signed = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for ProvenByLink {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        tls::provider().signature_verification_algorithms.supported_schemes()
    }
}
