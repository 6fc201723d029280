//! The trust descriptor, which names a network's roots and voters for one epoch.

use super::cbor::{Field, Reader, Sequence, VERSION, Writer};
use super::envelope::{Domain, Envelope};
use super::{Error, Head, Id, Point, VOTERS, kind};

/// A network and its incarnation. They are two items of the enclosing array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Realm {
    pub network: Id,
    pub incarnation: Id,
}

array! {
    struct Trust [kind::TRUST, VERSION] where is_valid {
        realm: Realm,
        epoch: u64,
        /// The fingerprint of the previous epoch's descriptor.
        predecessor: Option<Id>,
        voters: heapless::Vec<Id, VOTERS>,
        roots: heapless::Vec<Id, 16>,
        /// The digest of the state that the epoch starts from.
        genesis: Id,
    }
}

impl Trust {
    /// What boards, members and voters pin.
    pub fn fingerprint(&self) -> Id {
        let mut buffer = [0; 1024];
        Id::digest(self.encode(&mut buffer).unwrap_or_default())
    }

    /// The head of the epoch's empty log.
    pub fn origin(&self) -> Head {
        Head { point: Point { epoch: self.epoch, height: 0, state: self.genesis }, entry: self.fingerprint(), time: 0 }
    }

    fn is_valid(&self) -> bool {
        let ascending = |keys: &[Id]| keys.is_sorted_by(|a, b| a < b);
        self.voters.len() == VOTERS
            && !self.roots.is_empty()
            && ascending(&self.voters)
            && ascending(&self.roots)
            && !self.roots.iter().any(|root| self.voters.contains(root))
            && self.predecessor.is_some() == (self.epoch > 0)
    }
}

/// Every epoch's descriptor in its envelope, oldest first.
#[derive(Clone, Copy, Debug)]
pub struct Chain<'a>(pub &'a [u8]);

impl Chain<'_> {
    /// The newest descriptor, if the chain holds the `pinned` one and a root of each epoch signed the next.
    pub fn follow(self, pinned: &Id) -> Result<Trust, Error> {
        let mut trusted: Option<Trust> = None;
        for link in Sequence(self.0) {
            let payload = Envelope::decode(link)?.payload;
            let next = Trust::decode(payload)?;
            if let Some(current) = &trusted {
                let follows = next.realm == current.realm
                    && Some(next.epoch) == current.epoch.checked_add(1)
                    && next.predecessor == Some(current.fingerprint())
                    && current.roots.contains(&Envelope::open(Domain::Record, link)?.1);
                if !follows {
                    return Err(Error::ForeignNetwork);
                }
            } else if Id::digest(payload) != *pinned {
                continue;
            }
            trusted = Some(next);
        }
        trusted.ok_or(Error::ForeignNetwork)
    }

    /// The fingerprint of the first epoch, by which people know the network.
    pub fn first(self) -> Result<Id, Error> {
        Ok(Id::digest(Envelope::decode(Reader(self.0).item()?)?.payload))
    }
}

impl Field<'_> for Realm {
    const ITEMS: u64 = 2;

    fn read(reader: &mut Reader) -> Result<Self, Error> {
        Ok(Self { network: Id::read(reader)?, incarnation: Id::read(reader)? })
    }

    fn write(&self, writer: &mut Writer) {
        self.network.write(writer);
        self.incarnation.write(writer);
    }
}
