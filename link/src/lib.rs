//! The std code that Limpet's agent and plane share: dialing, TLS, HTTP, WebSockets and streams.

mod ahead;
mod dial;
mod endpoint;
pub mod files;
pub mod http;
mod mux;
pub mod pump;
mod reactor;
pub mod socket;
mod stream;
mod system;
pub mod tls;
pub mod transfer;

pub use ahead::ReadAhead;
pub use dial::{Conn, DialError, Dialer, Io, tune};
pub use endpoint::{Endpoint, Security};
pub use mux::{Mux, Packet};
pub use reactor::{Watched, block_on};
pub use stream::{Chunk, Reset, Stream};
pub use system::{now, printable, random, timeout};
