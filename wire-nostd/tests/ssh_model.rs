//! Explores every interleaving of the witnessed log's own code, for a few heights.
//!
//! Signatures and execution are abstract: a history is the list of its operations, and stands for its own digest.
//! Each property is also checked against a deliberately broken variant, to show that the checker can find the fault.
#![cfg(target_arch = "x86_64")]

use std::collections::BTreeSet;

use limpet_wire::ssh::{Entry, Head, Id, Point, QUORUM, VOTERS, Witness, unfinished};
use stateright::{Checker, Model, Property};

const REVOKE: u8 = 1;
const OPERATIONS: [u8; 3] = [REVOKE, 2, 3];

/// Operations, oldest first, padded with zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct History([u8; 4]);

impl History {
    fn of(head: Head) -> Self {
        Self(head.entry.0[..4].try_into().unwrap())
    }

    fn height(self) -> usize {
        self.0.iter().take_while(|&&operation| operation != 0).count()
    }

    fn then(mut self, operation: u8) -> Self {
        self.0[self.height()] = operation;
        self
    }

    fn head(self) -> Head {
        let mut entry = Id([0; 32]);
        entry.0[..4].copy_from_slice(&self.0);
        Head { point: Point { epoch: 0, height: self.height() as u64, state: entry }, entry, time: 0 }
    }

    fn entry(mut self) -> Entry<'static> {
        self.0[self.height() - 1] = 0;
        self.head().successor(&[], 0)
    }

    fn is_revoked(self) -> bool {
        self.0.contains(&REVOKE)
    }
}

fn origin() -> Witness {
    Witness { certified: History::default().head(), signed: None }
}

fn check<M: Model + Send + Sync + 'static>(model: M) -> impl Checker<M>
where
    M::State: std::hash::Hash + Send + Sync + Clone + PartialEq,
    M::Action: Clone + PartialEq,
{
    model.checker().spawn_bfs().join()
}

/// The plane sends anything to anyone, and the fourth voter signs everything.
#[derive(Clone, Copy, Default)]
struct Hostile {
    voters_forget_in_a_crash: bool,
    reads_ignore_the_signed_entry: bool,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Attack {
    honest: [Witness; VOTERS - 1],
    votes: BTreeSet<(History, usize)>,
    /// Permits for a challenge that was made after a revocation had its certificate.
    permits: BTreeSet<(History, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
enum Move {
    Propose(usize, History),
    Deliver(usize, History),
    Read(usize),
    Crash(usize),
}

/// What has a quorum, counting the hostile voter.
fn with_quorum(signatures: &BTreeSet<(History, usize)>) -> BTreeSet<History> {
    let count = |history| signatures.iter().filter(|(other, _)| *other == history).count();
    signatures.iter().map(|(history, _)| *history).filter(|&history| count(history) + 1 >= QUORUM).collect()
}

impl Model for Hostile {
    type State = Attack;
    type Action = Move;

    fn init_states(&self) -> Vec<Attack> {
        vec![Attack { honest: [origin(); 3], votes: BTreeSet::new(), permits: BTreeSet::new() }]
    }

    fn actions(&self, state: &Attack, actions: &mut Vec<Move>) {
        let certified = with_quorum(&state.votes);
        let signed = state.votes.iter().map(|(history, _)| *history);
        let parents: BTreeSet<_> = signed.chain([History::default()]).filter(|parent| parent.height() < 3).collect();
        for voter in 0..state.honest.len() {
            for parent in &parents {
                actions.extend(OPERATIONS[..2].iter().map(|&operation| Move::Propose(voter, parent.then(operation))));
            }
            actions.extend(certified.iter().map(|&history| Move::Deliver(voter, history)));
            actions.extend(certified.iter().any(|history| history.is_revoked()).then_some(Move::Read(voter)));
            actions.extend(self.voters_forget_in_a_crash.then_some(Move::Crash(voter)));
        }
    }

    fn next_state(&self, state: &Attack, action: Move) -> Option<Attack> {
        let mut next = state.clone();
        match action {
            Move::Propose(voter, history) => {
                next.honest[voter].sign(&history.entry(), history.head(), 0).ok()?;
                next.votes.insert((history, voter));
            }
            Move::Deliver(voter, history) => next.honest[voter].adopt(&history.entry(), history.head()).ok()?,
            Move::Read(voter) => {
                let witness = next.honest[voter];
                let from =
                    History::of(if self.reads_ignore_the_signed_entry { witness.certified } else { witness.tip() });
                next.permits.extend((!from.is_revoked()).then_some((from, voter)));
            }
            Move::Crash(voter) => next.honest[voter].signed = None,
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let no_fork = Property::<Self>::always("no fork", |_, state| {
            let certified = with_quorum(&state.votes);
            certified.iter().map(|history| history.height()).collect::<BTreeSet<_>>().len() == certified.len()
        });
        let no_permit = Property::<Self>::always("no permit", |_, state| with_quorum(&state.permits).is_empty());
        if self.voters_forget_in_a_crash {
            return vec![no_fork];
        }
        if self.reads_ignore_the_signed_entry {
            return vec![no_permit];
        }
        let reached = Property::<Self>::sometimes("a late revocation meets a stale voter", |_, state| {
            !state.permits.is_empty() && with_quorum(&state.votes).contains(&History([2, 2, REVOKE, 0]))
        });
        vec![no_fork, no_permit, reached]
    }
}

#[test]
fn a_hostile_plane_and_voter_get_no_fork_and_no_permit_after_a_revocation() {
    let checker = check(Hostile::default());
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn the_checker_finds_both_attacks_on_weaker_voters() {
    check(Hostile { voters_forget_in_a_crash: true, ..Hostile::default() }).assert_any_discovery("no fork");
    check(Hostile { reads_ignore_the_signed_entry: true, ..Hostile::default() }).assert_any_discovery("no permit");
}

/// Everyone is honest, but the plane may stop at any step, and any voter may be down when it starts.
struct Crashes {
    /// How often the plane may lose its record of what it proposed.
    losses: u8,
}

#[derive(Clone, Debug, PartialEq, Hash)]
struct Service {
    voters: [Witness; VOTERS],
    certified: History,
    proposal: Option<History>,
    losses: u8,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    /// Collects the heads of all voters but one, then finishes an entry or proposes this operation.
    Start {
        down: usize,
        operation: u8,
    },
    Vote(usize),
    Certify,
    CatchUp(usize),
    Lose,
}

impl Service {
    fn signed(&self, voter: usize) -> Option<History> {
        let witness = self.voters[voter];
        witness.signed.filter(|_| witness.certified == self.certified.head()).map(History::of)
    }

    /// The voters that have signed `entry`, or still can once they have caught up.
    fn open_to(&self, entry: History) -> usize {
        (0..VOTERS).filter(|&voter| self.signed(voter).is_none_or(|signed| signed == entry)).count()
    }
}

impl Model for Crashes {
    type State = Service;
    type Action = Step;

    fn init_states(&self) -> Vec<Service> {
        vec![Service { voters: [origin(); VOTERS], certified: History::default(), proposal: None, losses: 0 }]
    }

    fn actions(&self, state: &Service, actions: &mut Vec<Step>) {
        for voter in (0..VOTERS).filter(|_| state.certified.height() < 2) {
            actions.extend(OPERATIONS.map(|operation| Step::Start { down: voter, operation }));
            actions.extend([Step::Vote(voter), Step::CatchUp(voter)]);
        }
        actions.push(Step::Certify);
        actions.extend((state.losses < self.losses).then_some(Step::Lose));
    }

    fn next_state(&self, state: &Service, action: Step) -> Option<Service> {
        let mut next = state.clone();
        match action {
            Step::Start { down, operation } => {
                let heads: Vec<_> =
                    (0..VOTERS).filter(|&voter| voter != down).map(|voter| state.signed(voter)).collect();
                next.proposal = unfinished(state.proposal, &heads).ok()?.or(Some(state.certified.then(operation)));
            }
            Step::Vote(voter) => next.voters[voter].sign(&state.proposal?.entry(), state.proposal?.head(), 0).ok()?,
            Step::Certify => {
                let votes = (0..VOTERS).filter(|&voter| state.signed(voter) == state.proposal).count();
                next.certified = next.proposal.take().filter(|_| votes >= QUORUM)?;
            }
            Step::CatchUp(voter) => {
                let own = History::of(state.voters[voter].certified);
                let missing = own.then(*state.certified.0.get(own.height()).filter(|&&operation| operation != 0)?);
                next.voters[voter].adopt(&missing.entry(), missing.head()).ok()?;
            }
            Step::Lose => (next.proposal, next.losses) = (None, state.losses + 1),
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            // Until the plane has lost something, its proposal must even survive the loss of any one voter.
            Property::<Self>::always("the proposal can be certified", |_, state| {
                state
                    .proposal
                    .is_none_or(|entry| state.open_to(entry) >= if state.losses == 0 { VOTERS } else { QUORUM })
            }),
            Property::<Self>::always("no split", |_, state| {
                OPERATIONS.iter().any(|&operation| state.open_to(state.certified.then(operation)) >= QUORUM)
            }),
            Property::<Self>::sometimes("the log grows", |_, state| state.certified.height() == 2),
        ]
    }
}

#[test]
fn crashes_never_wedge_the_log_even_with_one_lost_proposal() {
    let checker = check(Crashes { losses: 1 });
    checker.assert_properties();
    println!("{} states", checker.unique_state_count());
}

#[test]
fn a_plane_that_relied_on_the_voters_heads_alone_could_split_them() {
    check(Crashes { losses: 3 }).assert_any_discovery("no split");
}
