//! libsodium's `crypto_secretstream_xchacha20poly1305`, in place and without associated data.
//!
//! Every byte of a link passes through here. The ciphers are generic, so they take the optimisation level of the crate
//! that uses them; as a crate of its own, this one is built for speed while the rest of the agent is built for size.
#![no_std]
#![forbid(unsafe_code)]

use chacha20::cipher::{KeyIvInit, StreamCipher};
use chacha20::{ChaCha20, R20, hchacha};
use poly1305::Poly1305;
use poly1305::universal_hash::{KeyInit, UniversalHash};
use subtle::ConstantTimeEq;

pub const HEADER: usize = 24;
/// Room that a buffer needs before its plaintext: the stream header, used once, and the tag byte.
pub const HEADROOM: usize = HEADER + 1;
/// Room that a buffer needs after its plaintext, for the MAC.
pub const TAILROOM: usize = 16;
/// What every message but the first grows by.
pub const OVERHEAD: usize = 1 + TAILROOM;

const TAG_REKEY: u8 = 2;

/// The sending half of a stream.
pub struct Sealer {
    state: State,
    unsent_header: Option<[u8; HEADER]>,
}

impl Sealer {
    /// `header` must be random.
    pub fn new(key: &[u8; 32], header: [u8; HEADER]) -> Self {
        Self { state: State::new(key, &header), unsent_header: Some(header) }
    }

    /// Encrypts a buffer laid out as `HEADROOM ‖ plaintext ‖ TAILROOM`, and returns where the message starts in it.
    /// `None` means that the buffer lacks that room.
    pub fn seal(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let (header, rest) = buffer.split_first_chunk_mut::<HEADER>()?;
        let (tag, rest) = rest.split_first_mut()?;
        let (text, mac) = rest.split_last_chunk_mut::<TAILROOM>()?;
        let (mut cipher, mut blocks) = self.state.begin();
        cipher.apply_keystream(text);
        *tag = blocks[64];
        *mac = authenticate(&mut blocks, *tag, text);
        self.state.advance(mac, 0);
        Some(self.unsent_header.take().map_or(HEADER, |first| {
            *header = first;
            0
        }))
    }
}

/// The receiving half of a stream. It never resynchronises: after one failure the link is dead.
pub struct Opener {
    key: [u8; 32],
    state: Option<State>,
}

impl Opener {
    pub fn new(key: &[u8; 32]) -> Self {
        Self { key: *key, state: None }
    }

    /// Checks and decrypts one message, and returns the part of it that is now plaintext.
    pub fn open<'a>(&mut self, message: &'a mut [u8]) -> Option<&'a mut [u8]> {
        let (state, message) = match &mut self.state {
            Some(state) => (state, message),
            unstarted => {
                let (header, rest) = message.split_first_chunk_mut()?;
                (unstarted.insert(State::new(&self.key, header)), rest)
            }
        };
        let (&mut sealed_tag, rest) = message.split_first_mut()?;
        let (text, mac) = rest.split_last_chunk_mut::<TAILROOM>()?;
        let (mut cipher, mut blocks) = state.begin();
        let tag = sealed_tag ^ blocks[64];
        bool::from(authenticate(&mut blocks, sealed_tag, text).ct_eq(mac)).then_some(())?;
        cipher.apply_keystream(text);
        state.advance(mac, tag);
        Some(text)
    }
}

struct State {
    key: [u8; 32],
    counter: u32,
    nonce: [u8; 8],
}

impl State {
    fn new(key: &[u8; 32], header: &[u8; HEADER]) -> Self {
        let salt: [u8; 16] = core::array::from_fn(|at| header[at]);
        let key = hchacha::<R20>(key.into(), &salt.into()).into();
        Self { key, counter: 1, nonce: core::array::from_fn(|at| header[16 + at]) }
    }

    fn cipher(&self) -> ChaCha20 {
        let mut nonce = [0; 12];
        nonce[..4].copy_from_slice(&self.counter.to_le_bytes());
        nonce[4..].copy_from_slice(&self.nonce);
        ChaCha20::new(&self.key.into(), &nonce.into())
    }

    /// The cipher for one message, and its first two blocks: the MAC's key, and the block that hides the tag.
    fn begin(&self) -> (ChaCha20, [u8; 128]) {
        let (mut cipher, mut blocks) = (self.cipher(), [0; 128]);
        cipher.apply_keystream(&mut blocks);
        (cipher, blocks)
    }

    fn advance(&mut self, mac: &[u8; TAILROOM], tag: u8) {
        self.nonce.iter_mut().zip(mac).for_each(|(byte, mix)| *byte ^= mix);
        self.counter = self.counter.wrapping_add(1);
        if tag & TAG_REKEY != 0 || self.counter == 0 {
            let mut cipher = self.cipher();
            cipher.apply_keystream(&mut self.key);
            cipher.apply_keystream(&mut self.nonce);
            self.counter = 1;
        }
    }
}

fn authenticate(blocks: &mut [u8; 128], sealed_tag: u8, ciphertext: &[u8]) -> [u8; TAILROOM] {
    let key: [u8; 32] = core::array::from_fn(|at| blocks[at]);
    let mut mac = Poly1305::new(&key.into());
    blocks[64] = sealed_tag;
    mac.update_padded(&blocks[64..]);
    let (whole, part) = ciphertext.split_at(ciphertext.len() & !15);
    mac.update_padded(whole);
    // libsodium pads with `length mod 16` zeros rather than up to a block, so the lengths may sit off a boundary.
    let mut tail = [0; 48];
    let end = 2 * part.len() + 16;
    tail[..part.len()].copy_from_slice(part);
    tail[end - 8..end].copy_from_slice(&(64 + ciphertext.len() as u64).to_le_bytes());
    mac.compute_unpadded(&tail[..end]).into()
}
