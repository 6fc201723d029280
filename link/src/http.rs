//! An HTTP/1.1 client on an open connection: `ureq-proto` speaks, and this module waits.

use std::io;

use smol::io::{AsyncReadExt, AsyncWriteExt};
use ureq_proto::client::state::RecvBody;
use ureq_proto::client::{Call, RecvResponseResult, SendRequestResult};
pub use ureq_proto::http::request::Builder;
pub use ureq_proto::http::{Method, Request, Response, StatusCode, Uri, header};

use crate::{Endpoint, Io};

const BUFFER: usize = 16 * 1024;

/// Starts a request for `path`, below the endpoint's own prefix.
pub fn request(method: Method, endpoint: &Endpoint, path: &str) -> Builder {
    Request::builder().method(method).uri(format!("{}{path}", endpoint.web_url()))
}

/// A response whose body is still on the connection.
pub struct Reply<'a> {
    pub head: Response<()>,
    conn: &'a mut dyn Io,
    body: Option<Call<RecvBody>>,
    received: Vec<u8>,
}

/// Sends a request and reads the head of its response. The caller bounds the time.
pub async fn send<'a>(conn: &'a mut dyn Io, mut request: Builder, body: Option<&[u8]>) -> io::Result<Reply<'a>> {
    if let Some(body) = body {
        request = request.header(header::CONTENT_LENGTH, body.len());
    }
    let mut call = Call::new(request.body(()).map_err(invalid)?).map_err(invalid)?.proceed();
    let mut message = vec![0; BUFFER];
    let length = call.write(&mut message).map_err(invalid)?;
    message.truncate(length);
    message.extend_from_slice(body.unwrap_or_default());
    let mut call = match call.proceed().map_err(invalid)? {
        Some(SendRequestResult::RecvResponse(call)) => Some(call),
        Some(SendRequestResult::SendBody(mut call)) => {
            call.consume_direct_write(message.len() - length).map_err(invalid)?;
            call.proceed()
        }
        _ => None,
    }
    .ok_or_else(|| invalid("the request is too long"))?;
    conn.write_all(&message).await?;
    conn.flush().await?;

    let mut received = Vec::new();
    loop {
        let (used, head) = call.try_response(&received, false).map_err(invalid)?;
        received.drain(..used);
        if let Some(head) = head {
            let body = match call.proceed() {
                Some(RecvResponseResult::RecvBody(body)) => Some(body),
                _ => None,
            };
            return Ok(Reply { head, conn, body, received });
        }
        if used == 0 && !read_more(conn, &mut received).await? {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
}

impl Reply<'_> {
    /// Reads part of the body. Zero means that it is complete.
    pub async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(body) = &mut self.body else { return Ok(0) };
        let until_close = body.body_mode() == ureq_proto::BodyMode::CloseDelimited;
        while until_close || !body.can_proceed() {
            let (used, length) = body.read(&self.received, buffer).map_err(invalid)?;
            self.received.drain(..used);
            if length > 0 {
                return Ok(length);
            }
            if used == 0 && !read_more(self.conn, &mut self.received).await? {
                return if until_close { Ok(0) } else { Err(io::ErrorKind::UnexpectedEof.into()) };
            }
        }
        Ok(0)
    }

    /// The whole body, if it is no longer than `limit`.
    pub async fn bytes(mut self, limit: usize) -> io::Result<Vec<u8>> {
        let (mut all, mut part) = (Vec::new(), vec![0; BUFFER]);
        loop {
            match self.read(&mut part).await? {
                0 => return Ok(all),
                length if all.len() + length > limit => return Err(invalid("the response is too long")),
                length => all.extend_from_slice(&part[..length]),
            }
        }
    }

    /// What arrived after the head of an upgrade.
    pub(crate) fn into_rest(self) -> Vec<u8> {
        self.received
    }
}

async fn read_more(conn: &mut dyn Io, received: &mut Vec<u8>) -> io::Result<bool> {
    let held = received.len();
    if held > BUFFER {
        return Err(invalid("the response's head is too long"));
    }
    received.resize(held + BUFFER, 0);
    let length = conn.read(&mut received[held..]).await?;
    received.truncate(held + length);
    Ok(length > 0)
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
