//! From a verified command to its result: the policy, the one ordered queue, and who does what.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::fmt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use limpet_link::{Packet, Stream};
use limpet_wire::MAX_PLAINTEXT;
use limpet_wire::answer::{AllowedDirs, Existence};
use limpet_wire::command::{Command, UNSUPPORTED};
use limpet_wire::envelope::Verified;
use limpet_wire::event::Answer;
use limpet_wire::json::{List, Object, Text, ToJson, Value};
use limpet_wire::link::Profile;
use limpet_wire::stream::Frame;
use limpet_wire::time::Timestamp;
use smol::channel::{self, Receiver, Sender};

use crate::agent::{Agent, Link, spawn};
use crate::config::{self, Config};
use crate::policy::Policy;
use crate::settings::{self, Maintenance};
use crate::{
    Result, board, exec, files, json, link, log, panes, programs, service, strings, tcp, texts, transfer, update,
};

const MAX_QUEUED_BYTES: usize = 4 << 20;
const MAX_CACHED: usize = 256;
const MAX_CACHED_BYTES: usize = 512 * 1024;
/// Inside the plane's deadline for the command.
const URL_TRIAL: Duration = Duration::from_secs(20);

/// A result's `data` as JSON, if it has any, or its `error`.
pub type Outcome = Result<Option<String>>;

/// Commands run in the order of their arrival, whichever link brought them.
pub struct Queue {
    jobs: (Sender<Job>, Receiver<Job>),
    queued_bytes: Cell<usize>,
    /// Each `jti` and its result. Only plain protocol 14 can ask again.
    results: RefCell<VecDeque<(String, String)>>,
}

struct Job {
    link: Rc<Link>,
    jti: String,
    command: String,
    /// It may take many seconds, and nothing depends on its end.
    is_slow: bool,
}

impl Job {
    fn size(&self) -> usize {
        size_of::<Self>() + self.jti.len() + self.command.len()
    }
}

/// Takes a command from the link. An answer that is ready now is returned, to be sent ahead of any stream frame.
pub fn receive(agent: &'static Agent, link: &Rc<Link>, verified: &Verified<'_>) -> Option<String> {
    let answer_now = |outcome| Some(agent.queue.answer(agent, verified.jti, outcome));
    let Some(command) = &verified.command else { return answer_now(Err(UNSUPPORTED.into())) };
    log::debug(format_args!("command {}", command.name()));
    if !matches!(command, Command::Update { .. } | Command::Rekey { .. }) {
        update::accepted();
    }
    if let Some((id, priority)) = command.stream() {
        let stream = link.mux.accept(id, priority).map_err(|reset| reset.0);
        let allowed = Policy::check(&agent.home, command).and(stream);
        return answer_now(allowed.and_then(|stream| open(agent, command, stream)).map(|()| None));
    }
    let is_slow = matches!(command, Command::Update { .. } | Command::SetServerUrls { .. } | Command::Detect { .. });
    let job =
        Job { link: link.clone(), jti: verified.jti.to_string(), command: verified.text.as_str().into(), is_slow };
    let queued = agent.queue.queued_bytes.get() + job.size();
    if queued > MAX_QUEUED_BYTES {
        return answer_now(Err("the board has too many commands waiting; try again later".into()));
    }
    agent.queue.queued_bytes.set(queued);
    let _unbounded = agent.queue.jobs.0.try_send(job);
    None
}

/// Starts the task that serves a stream. Its later failures reset the stream.
fn open(agent: &'static Agent, command: &Command<'_>, stream: Stream) -> Result {
    match *command {
        Command::OpenPane { id, .. } => spawn(panes::serve(agent, panes::checked_id(id)?, stream)),
        Command::OpenExec { argv, timeout_ms, detach, undo, .. } => {
            exec::start(agent, &strings(argv), timeout_ms.map(|limit| limit.0), detach == Some(true), undo, stream)?;
        }
        Command::OpenTcp { host, port, .. } => {
            spawn(tcp::serve(Policy::load(&agent.home)?, host.to_string(), port, stream))
        }
        Command::OpenSsh { request, .. } => spawn(crate::ssh::serve(&agent.home, request.to_string(), stream)),
        Command::OpenGet { path, recursive, .. } => spawn(transfer::get(stream, path.to_string(), recursive)),
        Command::OpenPut { path, transfer, .. } => spawn(transfer::put(stream, path.to_string(), transfer)),
        _ => return Err(UNSUPPORTED.into()),
    }
    Ok(())
}

impl Queue {
    pub fn new() -> Self {
        Self { jobs: channel::unbounded(), queued_bytes: Cell::new(0), results: RefCell::default() }
    }

    pub async fn serve(&'static self, agent: &'static Agent) {
        while let Ok(job) = self.jobs.1.recv().await {
            let is_slow = job.is_slow;
            let work = Box::pin(self.work(agent, job));
            if is_slow { spawn(work) } else { work.await }
        }
    }

    async fn work(&self, agent: &'static Agent, job: Job) {
        let outcome = match limpet_wire::json::parse(&job.command) {
            Some(command) => execute(agent, &job.link, command).await,
            None => Err(UNSUPPORTED.into()),
        };
        let answer = Packet::new(self.answer(agent, job.jti.as_str().into(), outcome).as_bytes());
        job.link.mux.send(answer).await;
        self.queued_bytes.set(self.queued_bytes.get() - job.size());
    }

    /// The `result` event, remembered in case of a replay.
    fn answer(&self, agent: &Agent, reference: Text<'_>, outcome: Outcome) -> String {
        let data = outcome.as_ref().ok().and_then(|data| Value::parse(data.as_ref()?));
        let outcome = outcome.as_ref().map(|_| data.as_ref().map(|data| data as &dyn ToJson)).map_err(String::as_str);
        let mut answer = json(&Answer { reference, outcome });
        if answer.len() > MAX_PLAINTEXT {
            answer = json(&Answer { reference, outcome: Err("the result does not fit in a frame") });
        }
        if agent.config().profile == Profile::Plain {
            let mut results = self.results.borrow_mut();
            results.push_back((reference.to_string(), answer.clone()));
            while results.len() > MAX_CACHED
                || results.iter().map(|(_, text)| text.len()).sum::<usize>() > MAX_CACHED_BYTES
            {
                results.pop_front();
            }
        }
        answer
    }

    pub fn cached(&self, jti: Text<'_>) -> Option<String> {
        self.results.borrow().iter().find(|(known, _)| jti == known.as_str()).map(|(_, answer)| answer.clone())
    }
}

async fn execute(agent: &'static Agent, link: &Rc<Link>, command: Command<'_>) -> Outcome {
    let home = &agent.home;
    Policy::check(home, &command)?;
    let data = match command {
        Command::Ping {} => {
            if agent.config().profile == Profile::Limpet1 {
                link.mux.send(Packet::frame(&Frame::Health(board::health(home)))).await;
            }
            json(&"pong")
        }
        Command::Inventory {} => {
            link.send(&Inventory).await;
            return Ok(None);
        }
        Command::StatDir { path } => files::stat_dir(&path.to_string())?,
        Command::PathExists { path } => json(&Existence { exists: Path::new(&path.to_string()).exists() }),
        Command::FsLs { path } => {
            files::list_dirs(&if path.is_empty() { programs::user_home() } else { path.to_string() })?
        }
        Command::ListFiles { path } => transfer::list(&path.to_string())?,
        Command::WriteFile { path, base64, chunk, eof } => {
            agent.uploads.write(&path.to_string(), &base64.to_string(), chunk, eof, &panes::writable_roots(home))?
        }
        Command::RemovePaths { paths } => files::remove(&strings(paths), &panes::writable_roots(home))?,
        Command::SetAllowedDirs { dirs } => {
            json(&AllowedDirs { dirs: List::Of(&texts(&settings::set_allowed_dirs(home, &strings(dirs))?)) })
        }
        Command::SetMaintenance { on, changed_at } => {
            Maintenance { on, changed_at: changed_at.to_string() }.save(home)?;
            agent.share_maintenance();
            return Ok(None);
        }
        Command::AgentLogRead { from, most } => log::read(&log::path(home), from, most.0),
        Command::SetLogLevel { .. } if log::debug_is_forced() => {
            return Err(format!("{} is set in the agent's environment; unset it first", log::DEBUG_VARIABLE));
        }
        Command::SetLogLevel { debug } => {
            agent.configure(&mut |config| {
                config.debug = Some(debug);
                Ok(())
            })?;
            json(&debug)
        }
        Command::SetServerUrl { url } => {
            let mut stored = String::new();
            agent.configure(&mut |config| config.try_url(&url.to_string()).map(|url| stored = url))?;
            json(&stored.as_str())
        }
        Command::SetServerUrls { urls } => set_server_urls(agent, link, &strings(urls)).await?,
        Command::RotateKey { node_key } => {
            let new = config::checked_key(&node_key.to_string())?;
            agent.configure(&mut |config| {
                (config.node_key, config.previous_key) = (new.clone(), Some(link.node_key.clone()));
                Ok(())
            })?;
            agent.relink("key rotated");
            return Ok(None);
        }
        Command::Update { .. } => return update::command(agent, link, command).await,
        Command::Service { verb, force } => {
            return service::command(agent, &verb.to_string(), force == Some(true)).await;
        }
        Command::Detect { specs, env_names } => programs::detect(specs, env_names).await?,
        _ => return panes::execute(agent, link, command).await,
    };
    Ok(Some(data))
}

/// A list is stored only if one of its URLs reaches the plane now. The others may be spares that are not yet up.
async fn set_server_urls(agent: &Agent, link: &Link, urls: &[String]) -> Result<String> {
    let mut trial = Config::clone(&agent.config());
    trial.set_urls(urls)?;
    let trial = Rc::new(trial);
    if !trial.route.urls.contains(&link.url) {
        let (report, reports) = channel::unbounded();
        for index in 0..urls.len() {
            let (trial, report) = (trial.clone(), report.clone());
            spawn(async move {
                let outcome = limpet_link::timeout(URL_TRIAL, link::probe(&trial, index)).await;
                let _ =
                    report.try_send(outcome.unwrap_or_else(|| Err(format!("{} is silent", trial.route.urls[index]))));
            });
        }
        drop(report);
        let mut outcome = Err(String::new());
        while outcome.is_err()
            && let Ok(next) = reports.recv().await
        {
            outcome = next;
        }
        outcome.map_err(|cause| format!("none of these URLs connects, so the board keeps its old ones: {cause}"))?;
    }
    if trial.route.urls != agent.config().route.urls {
        agent.configure(&mut |config| config.set_urls(urls))?;
        agent.relink("URLs changed");
    }
    Ok(json(&List::Of(&texts(&trial.route.urls))))
}

/// The `inventory` event. Programs are found through `detect`, so its list is empty.
pub struct Inventory;

impl ToJson for Inventory {
    fn write(&self, out: &mut dyn fmt::Write) -> fmt::Result {
        let (none, at) = (List::<Text<'_>>::Of(&[]), Timestamp(limpet_link::now().wall_ms));
        Object(&[("type", &"inventory"), ("harnesses", &none), ("ts", &at)]).write(out)
    }
}
