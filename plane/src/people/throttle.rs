//! Slows guessing. Time is passed in, as Unix seconds.
//!
//! An attempt counts as a failure from the start, so parallel guesses gain nothing, and is forgiven if it succeeds.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};

const MAX_TRACKED: usize = 20_000;

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// One guesser and one account.
    Pair(String, Option<IpAddr>),
    /// One guesser trying many accounts.
    Address(Option<IpAddr>),
    /// Many guessers and one account.
    Account(String),
}

impl Key {
    /// How many failures are free, and the seconds in which one is forgotten.
    fn allowance(&self) -> (u64, u64) {
        match self {
            Key::Pair(..) => (5, 60),
            Key::Address(_) => (20, 20),
            Key::Account(_) => (30, 30),
        }
    }
}

/// For each key, the time at which its failures will all be forgotten.
#[derive(Default)]
pub struct Throttle(HashMap<Key, u64>);

pub struct Attempt(Vec<Key>);

impl Throttle {
    /// Refuses with the seconds to wait. An address from which the account has signed in is `familiar`: guessers
    /// elsewhere cannot lock it out.
    pub fn begin(&mut self, account: &str, address: Option<IpAddr>, familiar: bool, now: u64) -> Result<Attempt, u64> {
        let address = address.map(network);
        let mut keys = vec![Key::Pair(account.into(), address), Key::Address(address)];
        if !familiar {
            keys.push(Key::Account(account.into()));
        }
        let wait = |key: &Key| {
            let (free, period) = key.allowance();
            self.0.get(key).map_or(0, |clear| clear.saturating_sub(now + (free - 1) * period))
        };
        if let Some(seconds @ 1..) = keys.iter().map(wait).max() {
            return Err(seconds);
        }
        if self.0.len() >= MAX_TRACKED {
            // Forgetting the mildest half means that a flood of new names frees nobody who is being held back.
            let mut times: Vec<u64> = self.0.values().copied().collect();
            let median = *times.select_nth_unstable(MAX_TRACKED / 2).1;
            self.0.retain(|_, clear| *clear > median);
        }
        for key in &keys {
            let clear = self.0.entry(key.clone()).or_default();
            *clear = now.max(*clear) + key.allowance().1;
        }
        Ok(Attempt(keys))
    }

    pub fn forgive(&mut self, attempt: Attempt) {
        for key in attempt.0 {
            if let Some(clear) = self.0.get_mut(&key) {
                *clear = clear.saturating_sub(key.allowance().1);
            }
        }
    }
}

/// One subscriber has a whole IPv6 /64.
fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() >> 64 << 64).into(),
        v4 => v4,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn from(address: &str) -> Option<IpAddr> {
        Some(address.parse().unwrap())
    }

    #[test]
    fn five_failures_then_one_a_minute_from_a_whole_prefix() {
        let mut throttle = Throttle::default();
        for host in 1..=5 {
            assert!(throttle.begin("ann", from(&format!("2001:db8::{host}")), false, 1000).is_ok());
        }
        assert_eq!(throttle.begin("ann", from("2001:db8::9"), false, 1000).err(), Some(60));
        assert!(throttle.begin("ann", from("2001:db8::9"), false, 1060).is_ok());
        assert!(throttle.begin("ann", from("2001:db8::9"), false, 1061).is_err());
    }

    #[test]
    fn successes_cost_nothing() {
        let mut throttle = Throttle::default();
        for _ in 0..100 {
            let attempt = throttle.begin("ann", None, false, 1000).unwrap();
            throttle.forgive(attempt);
        }
    }

    #[test]
    fn a_crowd_is_held_back_but_cannot_lock_the_owner_out() {
        let mut throttle = Throttle::default();
        let guess = |host: &u8| throttle.begin("ann", from(&format!("192.0.2.{host}")), false, 1000).is_ok();
        assert_eq!((0..200).filter(guess).count(), 30);
        assert!(throttle.begin("ann", from("198.51.100.1"), true, 1000).is_ok());
    }

    #[test]
    fn a_flood_of_names_is_bounded_and_frees_nobody() {
        let mut throttle = Throttle::default();
        while throttle.begin("ann", None, false, 1000).is_ok() {}
        for n in 0..50_000u32 {
            assert!(throttle.begin(&n.to_string(), Some(IpAddr::from(n.to_be_bytes())), false, 1000).is_ok());
            assert!(throttle.0.len() < MAX_TRACKED + 3);
        }
        assert!(throttle.begin("ann", None, false, 1000).is_err());
    }
}
