//! One stream's credit window, over a path with a rate and a round trip.

use std::collections::VecDeque;

use limpet_wire::stream::{MAX_CHUNK, Priority};
use limpet_wire::window::{ReceiveWindow, SendCredit};

const BUDGET: u32 = 16 << 20;
const UNLIMITED: u64 = 1 << 30;

/// Rates are in bytes a millisecond, which is kB/s.
struct Flow {
    link_rate: u64,
    one_way_ms: u64,
    reader_rate: u64,
    time: u64,
    sender: SendCredit,
    receiver: ReceiveWindow,
    budget: u32,
    /// In bytes since time zero, at the link's rate.
    link_busy_until: u64,
    frames: VecDeque<(u64, usize)>,
    credits: VecDeque<(u64, u32)>,
    unread: VecDeque<usize>,
    reader_allowance: u64,
}

#[derive(Debug, Default)]
struct Outcome {
    rate: u64,
    /// The longest that another stream's frame would have waited behind this one's.
    worst_wait_ms: u64,
    most_unread: usize,
}

impl Flow {
    fn new(priority: Priority, link_rate: u64, round_trip_ms: u32, reader_rate: u64) -> Self {
        Self {
            link_rate,
            one_way_ms: u64::from(round_trip_ms / 2),
            reader_rate,
            time: 0,
            sender: SendCredit::new(priority),
            receiver: ReceiveWindow::new(priority, round_trip_ms, 0),
            budget: BUDGET,
            link_busy_until: 0,
            frames: VecDeque::new(),
            credits: VecDeque::new(),
            unread: VecDeque::new(),
            reader_allowance: 0,
        }
    }

    fn run(&mut self, duration_ms: u64) -> Outcome {
        let (mut outcome, mut read) = (Outcome::default(), 0);
        for _ in 0..duration_ms {
            self.time += 1;
            self.send();
            read += self.receive();
            let wait_ms = (self.link_busy_until / self.link_rate).saturating_sub(self.time);
            outcome.worst_wait_ms = outcome.worst_wait_ms.max(wait_ms);
            outcome.most_unread = outcome.most_unread.max(self.unread.iter().sum());
            assert_eq!(self.budget + self.receiver.borrowed(), BUDGET);
        }
        Outcome { rate: read / duration_ms, ..outcome }
    }

    fn send(&mut self) {
        while let Some((_, credit)) = self.credits.pop_front_if(|(due, _)| *due <= self.time) {
            self.sender.grant(credit);
        }
        while let Some(length) = self.sender.chunk() {
            self.sender.spend(length);
            self.link_busy_until = self.link_busy_until.max(self.time * self.link_rate) + length as u64;
            self.frames.push_back((self.link_busy_until / self.link_rate + self.one_way_ms, length));
        }
    }

    fn receive(&mut self) -> u64 {
        while let Some((_, length)) = self.frames.pop_front_if(|(due, _)| *due <= self.time) {
            assert!(self.receiver.receive(length), "an honest sender was refused");
            self.unread.push_back(length);
        }
        self.reader_allowance = self.reader_allowance.min(MAX_CHUNK as u64) + self.reader_rate;
        let mut read = 0;
        while let Some(length) = self.unread.pop_front_if(|length| *length as u64 <= self.reader_allowance) {
            (self.reader_allowance, read) = (self.reader_allowance - length as u64, read + length as u64);
            let credit = self.receiver.consume(length, self.time, &mut self.budget);
            self.credits.extend(credit.map(|credit| (self.time + self.one_way_ms, credit)));
        }
        read
    }
}

#[test]
fn the_window_fills_any_path_within_ten_round_trips() {
    for (link_rate, round_trip_ms) in [(32, 300), (1250, 20), (12_500, 100), (50_000, 100), (2500, 700)] {
        let mut flow = Flow::new(Priority::Bulk, link_rate, round_trip_ms, UNLIMITED);
        flow.run(10 * u64::from(round_trip_ms));
        let outcome = flow.run(10_000);
        assert!(outcome.rate >= link_rate * 9 / 10, "{link_rate} kB/s over {round_trip_ms} ms: {outcome:?}");
    }
}

#[test]
fn a_full_slow_link_holds_up_other_streams_for_under_a_second() {
    for priority in [Priority::Interactive, Priority::Bulk] {
        for link_rate in [32, 125, 1250] {
            let mut flow = Flow::new(priority, link_rate, 100, UNLIMITED);
            flow.run(5000);
            let outcome = flow.run(20_000);
            assert!(outcome.worst_wait_ms < 1000, "{priority:?} at {link_rate} kB/s: {outcome:?}");
        }
    }
}

#[test]
fn a_slow_reader_costs_little_memory() {
    for reader_rate in [0, 10, 100] {
        let outcome = Flow::new(Priority::Bulk, 100_000, 20, reader_rate).run(20_000);
        assert!(outcome.most_unread <= 128 * 1024 && outcome.rate >= reader_rate * 9 / 10, "{outcome:?}");
    }
}

#[test]
fn a_reader_that_slows_down_returns_its_share_of_the_budget() {
    let mut flow = Flow::new(Priority::Bulk, 10_000, 100, UNLIMITED);
    flow.run(3000);
    assert!(flow.receiver.borrowed() > 1 << 20);
    flow.reader_rate = 200;
    flow.run(60_000);
    assert!(flow.receiver.borrowed() < 128 * 1024 && flow.run(10_000).rate >= 180);
}

#[test]
fn no_mix_of_rates_and_stalls_wedges_a_stream_or_exceeds_the_budget() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut flow = Flow::new(Priority::Bulk, 1 << random.u32(6..17), random.u32(..600), 0);
        for _ in 0..10 {
            flow.reader_rate = (1 << random.u32(..20)) - 1;
            assert!(flow.run(random.u64(1..1500)).most_unread <= BUDGET as usize + 2 * MAX_CHUNK);
        }
        flow.reader_rate = UNLIMITED;
        flow.run(3000);
        assert!(flow.run(3000).rate >= flow.link_rate / 10, "seed {seed}");
    }
}

#[test]
fn a_sender_that_ignores_its_credit_is_caught_whatever_its_frames() {
    for (length, most_frames) in [(0, 1024), (1, 1024), (MAX_CHUNK, 1)] {
        let mut window = ReceiveWindow::new(Priority::Bulk, 0, 0);
        let accepted = (0..100_000).take_while(|_| window.receive(length)).count();
        assert!((1..=most_frames).contains(&accepted), "{accepted} frames of {length} bytes");
    }
}
