//! PID 1 of a session's namespace. It runs the SSH server for as long as it holds permits that it has verified itself.
//! When it exits, for any reason, the kernel kills every other process in the namespace.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use limpet_link::random;
use limpet_wire::ssh::cbor::Field;
use limpet_wire::ssh::envelope::Envelope;
use limpet_wire::ssh::message::{Notice, Reply, Request};
use limpet_wire::ssh::{
    Answer, Chain, Challenge, Command, Consent, Error, Id, Intent, Lease, MAX_REQUEST, Permit, Profile, References,
    Refusal, Requester, Session, Snapshot, Trust, Verified, kind,
};
use rustix::process::{Pid, Signal, WaitOptions, getpid, set_parent_process_death_signal, wait};
use signal_hook::consts::{SIGALRM, SIGCHLD, SIGTERM};

use super::channel::Channel;
use super::jail::Jail;
use super::store::{self, Service};
use super::timer::{EXPIRED, Timer};
use super::{Result, boot_time};
use crate::Context;
use crate::home::Home;

/// How long the supervisor may take to get its first permit. Nothing else runs until then.
pub const STARTUP_MS: u64 = 20_000;
/// How often it looks at the consent and the server.
const TICK_MS: u64 = 250;
const MUTATION_ATTEMPTS: usize = 5;

/// The first byte of each message to the warden.
pub mod report {
    /// Followed by the new deadline and the floor.
    pub const RENEWED: u8 = 0;
    /// The same, when the deadline is the end of the session's own time.
    pub const LAST_RENEWAL: u8 = 1;
    /// Followed by the last thing that the server logged.
    pub const FINISHED: u8 = 2;
    /// Followed by the reason.
    pub const FAILED: u8 = 3;
}

/// Standard input is the channel to the plane, standard output carries SSH, and standard error reaches the warden.
pub fn run(home: &Home, session: &str) -> Result {
    if getpid() != Pid::INIT {
        return Err("only the agent starts a supervisor".into());
    }
    let mut warden = Channel::new(&std::io::stderr())?;
    let (tag, text) = match supervise(home, session.parse()?, &mut warden) {
        Ok(log) => (report::FINISHED, log),
        Err(error) => (report::FAILED, error.0.into()),
    };
    let _ = warden.send(&[&[tag], text.as_bytes()].concat());
    signal_hook::low_level::exit(0)
}

fn supervise(home: &Home, session: Id, warden: &mut Channel) -> Result<String> {
    set_parent_process_death_signal(Some(Signal::KILL)).context("prctl")?;
    // PID 1 ignores a signal that it has no handler for.
    for (signal, status) in [(SIGTERM, 128 + SIGTERM), (SIGALRM, EXPIRED)] {
        signal_hook::flag::register_conditional_shutdown(signal, status, Arc::new(AtomicBool::new(true)))
            .context("signal")?;
    }
    // Only to cut a wait short.
    signal_hook::flag::register(SIGCHLD, Arc::default()).context("signal")?;
    let service = Service::load()?;
    let mut plane = Channel::new(&std::io::stdin())?;
    plane.request(&Request::Chain)?;
    let jail = Jail::build(home, &service)?;
    let timer = Timer::start(boot_time() + STARTUP_MS)?;
    let mut supervisor = Supervisor::new(&service, session, plane, timer, warden)?;

    let user_key = supervisor.first_permit()?;
    supervisor.requester.claim(session)?;
    store::save_requester(&supervisor.requester)?;
    service.check_consent()?;
    let server = jail.start_server(&user_key)?;
    supervisor.plane.request(&Request::Notice(Notice::Started))?;
    loop {
        // Orphans become PID 1's children too.
        while let Ok(Some((child, _))) = wait(WaitOptions::NOHANG) {
            if child.as_raw_pid() as u32 == server {
                return Ok(jail.last_words());
            }
        }
        service.check_consent()?;
        supervisor.renew()?;
    }
}

struct Supervisor<'a> {
    service: &'a Service,
    session: Id,
    plane: Channel,
    warden: &'a mut Channel,
    trust: Trust,
    requester: Requester,
    /// The signed `SshAuthorise`. It never changes; each challenge for it is new.
    intent: Vec<u8>,
    lease: Lease,
    timer: Timer,
}

impl<'a> Supervisor<'a> {
    fn new(
        service: &'a Service,
        session: Id,
        mut plane: Channel,
        timer: Timer,
        warden: &'a mut Channel,
    ) -> Result<Self> {
        let mut requester = store::load_requester()?;
        let reply = await_reply(&mut plane)?;
        let Reply::Chain(chain) = parse(&reply)? else { return Err(Error::Mismatch.into()) };
        let trust = Chain(chain).follow(&requester.floor.trust)?;
        requester.floor.enter(&trust);
        let command = Command::Authorise { service: Id::of(&service.key), session };
        let snapshot = Snapshot { point: requester.floor.point(&trust), references: References::NONE };
        let intent = Intent::seal(&trust, &service.key, command, (None, snapshot), &mut [0; MAX_REQUEST])?.to_vec();
        Ok(Self { service, session, plane, warden, trust, requester, intent, lease: Lease::new(boot_time()), timer })
    }

    /// Accepts the session first if the consent says so. Returns the member's SSH key.
    fn first_permit(&mut self) -> Result<Id> {
        let mut may_accept = self.service.offer()?.auto_accept;
        loop {
            self.lease = Lease::new(boot_time());
            self.challenge()?;
            let reply = await_reply(&mut self.plane)?;
            let verified = self.verify_renewal(&reply)?;
            if verified.permit != Err(Refusal::NotAccepted) || !std::mem::take(&mut may_accept) {
                return self.extend(&verified);
            }
            let accept = Command::GrantAccept { session: self.session };
            match (self.mutate(accept)?, self.requester.session) {
                // The last session is over, and its member never said so.
                (Err(Refusal::Busy), Some(session)) => {
                    let _ = self.mutate(Command::GrantRevoke { session })?;
                    self.mutate(accept)??;
                }
                (accepted, _) => accepted?,
            }
        }
    }

    /// Waits at most a tick. A certified refusal ends the session at once. Any other bad reply is as good as none:
    /// the lease keeps its deadline, and the supervisor asks again.
    fn renew(&mut self) -> Result {
        let until_challenge = self.lease.next_challenge().map_or(TICK_MS, |due| due.saturating_sub(boot_time()));
        if until_challenge == 0 {
            return self.challenge();
        }
        let Some(reply) = self.plane.receive(until_challenge.min(TICK_MS))? else { return Ok(()) };
        match self.verify_renewal(&reply) {
            Ok(verified) => self.extend(&verified).map(drop),
            Err(_) => {
                self.lease.retry(boot_time());
                Ok(())
            }
        }
    }

    fn challenge(&mut self) -> Result {
        let (intent, mut buffer) = (Envelope::decode(&self.intent)?.payload, [0; 512]);
        let (challenge, digest) = Challenge::seal(&self.trust, &self.service.key, intent, Id(random()), &mut buffer)?;
        self.lease.challenge(digest, boot_time());
        self.plane.request(&Request::Read { intent: &self.intent, challenge })
    }

    fn verify_renewal<'r>(&mut self, reply: &'r [u8]) -> Result<Verified<'r>> {
        let Reply::Answer(answer) = parse(reply)? else { return Err(Error::Mismatch.into()) };
        verify(answer, &self.trust, &self.intent, self.lease.outstanding(), &mut self.requester)
    }

    fn extend(&mut self, verified: &Verified) -> Result<Id> {
        let user_key = self.check_consent(verified.permit.as_ref().map_err(|refusal| *refusal)?)?;
        let deadline = self.lease.extend(verified, boot_time())?;
        self.timer.move_to(deadline);
        let tag = if self.lease.is_ending() { report::LAST_RENEWAL } else { report::RENEWED };
        let mut buffer = [0; MAX_REQUEST / 4];
        self.warden.send(&[&[tag], &deadline.to_be_bytes()[..], self.requester.floor.encode(&mut buffer)?].concat())?;
        Ok(user_key)
    }

    /// Holds a permit to what this board consented to, and returns the member's SSH key.
    fn check_consent(&self, permit: &Permit) -> Result<Id> {
        let session: Session = permit.body(kind::SESSION, &self.session)?;
        let service: limpet_wire::ssh::Service = permit.body(kind::SERVICE, &session.service)?;
        let profile = Profile::within(service.profile)?;
        let consent: Consent = permit.body(kind::CONSENT, &profile.deployment)?;
        if !self.service.offer()?.covers(&profile, &consent) {
            return Err("the registered service is not the one that the board consented to".into());
        }
        self.service.check_consent().map(|()| session.user_key)
    }

    fn mutate(&mut self, command: Command) -> Result<core::result::Result<(), Refusal>> {
        let mut buffer = [0; MAX_REQUEST];
        for _ in 0..MUTATION_ATTEMPTS {
            let requester = Id::of(&self.service.key);
            self.plane.request(&Request::Plan { requester, command: command.encode(&mut buffer)? })?;
            let reply = await_reply(&mut self.plane)?;
            let Reply::Plan { snapshot, .. } = parse(&reply)? else { break };
            let intent = Intent::seal(
                &self.trust,
                &self.service.key,
                command,
                (None, Snapshot::decode(snapshot)?),
                &mut buffer,
            )?;
            self.plane.request(&Request::Submit { intent })?;
            if let Reply::Answer(answer) = parse(&await_reply(&mut self.plane)?)? {
                return Ok(verify(answer, &self.trust, intent, None, &mut self.requester)?.permit.map(drop));
            }
        }
        Err(Error::Stale.into())
    }
}

/// The timer bounds the wait.
fn await_reply(plane: &mut Channel) -> Result<Vec<u8>> {
    loop {
        if let Some(reply) = plane.receive(TICK_MS)? {
            return Ok(reply);
        }
    }
}

fn parse(reply: &[u8]) -> Result<Reply<'_>> {
    match postcard::from_bytes(reply).map_err(|_| Error::Malformed)? {
        Reply::Failed(reason) => Err(String::from(reason).into()),
        reply => Ok(reply),
    }
}

fn verify<'r>(
    answer: Answer<'r>,
    trust: &Trust,
    signed: &[u8],
    challenge: Option<Id>,
    requester: &mut Requester,
) -> Result<Verified<'r>> {
    let intent = Envelope::decode(signed)?.payload;
    Ok(answer.verify(trust, intent, challenge, &mut requester.floor, &mut vec![0; answer.outcome.len()])?)
}
