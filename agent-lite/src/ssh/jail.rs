//! A session's private view of the file system, and the SSH server that runs in it. Nothing here outlives the session
//! or shows outside it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use base64ct::{Base64, Encoding};
use limpet_wire::ssh::{ACCOUNT, Id, native};
use rustix::fs::Mode;
use rustix::mount::{
    MountFlags, MountPropagationFlags, mount, mount_bind, mount_bind_recursive, mount_change, mount_remount,
};
use rustix::process::{getegid, geteuid, umask};
use rustix::thread::UnshareFlags;

use super::consent::{copy_command, open_command};
use super::store::{Service, runs_dropbear};
use super::{NO_NAMESPACES, Result};
use crate::child::myself;
use crate::home::Home;
use crate::{Context, sys};

/// The account's uid and gid, unless the board has such an account already.
const UID: u32 = 64222;

// Each session gets a new /dev/shm: the one place that every system has, and that nothing misses when it is covered.
const SHM: &str = "/dev/shm";
/// The account's home. It is read-only by the time the server starts.
const HOME: &str = "/dev/shm/limpet";
const LOG: &str = "/dev/shm/.sshd.log";

const SSHD_CONFIG: &str = "\
HostKey /dev/shm/limpet/host_key
HostKeyAlgorithms ssh-ed25519
PubkeyAcceptedKeyTypes ssh-ed25519
AuthenticationMethods publickey
AuthorizedKeysFile .ssh/authorized_keys
AllowUsers HyperNetService
PermitRootLogin no
PasswordAuthentication no
KbdInteractiveAuthentication no
StrictModes yes
DisableForwarding yes
PermitTunnel no
PermitUserRC no
PermitUserEnvironment no
UseDNS no
Compression no
PrintMotd no
MaxAuthTries 2
MaxSessions 1
LoginGraceTime 20
LogLevel ERROR
";

pub struct Jail<'a> {
    server: &'a str,
    /// The path of the checked copy of the command.
    command: String,
    pty: bool,
    dropbear: bool,
    privileged: bool,
}

impl<'a> Jail<'a> {
    /// Enters a mount namespace and fills it. Refuses a command or host key that has changed.
    pub fn build(home: &Home, service: &'a Service) -> Result<Self> {
        let (offer, host_key, privileged) = (service.offer()?, service.host_key()?, is_privileged());
        let source = open_command(offer.command.0)?;
        sys::unshare(UnshareFlags::NEWNS).context(NO_NAMESPACES)?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).context("mount /")?;
        mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)
            .context("mount /proc")?;
        // The agent's keys stay out of reach even when the session has to share the agent's user.
        for directory in [&home.dir, &home.run] {
            if directory.exists() {
                cover(directory, c"mode=0")?;
            }
        }
        umask(Mode::from_raw_mode(0o022));
        if !Path::new(SHM).is_dir() {
            return Err("the board has no /dev/shm: make that directory".into());
        }
        cover(SHM.as_ref(), c"mode=1777")?;
        fs::create_dir(HOME).context(HOME)?;
        cover(HOME.as_ref(), c"mode=755")?;

        // The copy is what runs, so nothing can change the command between this check and its start.
        let name = ["bin/", offer.command.0.rsplit('/').next().unwrap_or_default()].concat();
        for directory in ["bin", ".ssh"] {
            fs::create_dir(at_home(directory)).context(directory)?;
        }
        if copy_command(source, &mut create(&name, 0o755)?)? != offer.command_sha256 {
            return Err("the command has changed since the board consented: withdraw and consent again".into());
        }
        let mut buffer = [0; 256];
        let dropbear = runs_dropbear(".".as_ref());
        if dropbear {
            write("host_key", 0o600, native::dropbear_private_key(&host_key, &mut buffer)?)?;
        } else {
            let key = Base64::encode_string(native::openssh_private_key(&host_key, &mut buffer)?);
            let armoured = ["-----BEGIN OPENSSH PRIVATE KEY-----\n", &key, "\n-----END OPENSSH PRIVATE KEY-----\n"];
            write("host_key", 0o600, armoured.concat().as_bytes())?;
            if privileged {
                provide_privsep_directory()?;
            }
        }
        add_account(privileged)?;
        if !privileged && offer.pty {
            // The server could not give the system's ptys to a user of a namespace.
            mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=666")
                .context("mount /dev/pts")?;
        }
        Ok(Self { server: &service.server, command: at_home(&name), pty: offer.pty, dropbear, privileged })
    }

    /// Starts the server on standard output's socket, for one key. Returns its process id.
    pub fn start_server(&self, user_key: &Id) -> Result<u32> {
        let key = Base64::encode_string(&native::public_key(user_key));
        let options = "no-port-forwarding,no-agent-forwarding,no-X11-forwarding";
        let line = [if self.pty { "" } else { "no-pty," }, options, " ssh-ed25519 ", &key, "\n"];
        write(".ssh/authorized_keys", 0o644, line.concat().as_bytes())?;
        let forced = ["exec ", &self.command].concat();
        let config = [SSHD_CONFIG, "ForceCommand ", &forced, "\nPermitTTY ", if self.pty { "yes\n" } else { "no\n" }];
        write("sshd_config", 0o644, config.concat().as_bytes())?;
        mount_remount(HOME, MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, "")
            .context(HOME)?;

        let mut server = if self.privileged { Command::new(self.server) } else { myself("ssh") };
        if !self.privileged {
            server.args(["unprivileged", self.server]);
        }
        if self.dropbear {
            server.args([
                "-i",
                "-r",
                "/dev/shm/limpet/host_key",
                "-s",
                "-w",
                "-j",
                "-k",
                "-m",
                "-T",
                "2",
                "-c",
                &forced,
            ]);
        } else {
            server.args(["-i", "-f", "/dev/shm/limpet/sshd_config", "-E", LOG]);
        }
        let socket = std::io::stdout().as_fd().try_clone_to_owned().context("dup")?;
        let log = File::options().create(true).append(true).open(LOG).context(LOG)?;
        Ok(server
            .env_clear()
            .env("HOME", HOME)
            .current_dir("/")
            .stdin(socket)
            .stdout(Stdio::inherit())
            .stderr(log)
            .spawn()
            .context(self.server)?
            .id())
    }

    /// The start of the server's log, which holds only errors.
    pub fn last_words(&self) -> String {
        let mut text = [0; 300];
        let flags = (rustix::fs::OFlags::NONBLOCK | rustix::fs::OFlags::NOFOLLOW).bits() as i32;
        let log = File::options().read(true).custom_flags(flags).open(LOG);
        let length = log.and_then(|mut log| log.read(&mut text)).unwrap_or(0);
        String::from_utf8_lossy(&text[..length]).into_owned()
    }
}

/// Whether this process can give the account a user of its own. Root of a namespace with one user cannot.
pub fn is_privileged() -> bool {
    geteuid().is_root() && !fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| map.ends_with(" 1\n"))
}

/// Enters a new user namespace whose only user and group are `id`.
pub fn become_user(id: u32) -> Result {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    sys::unshare(UnshareFlags::NEWUSER).context("leased SSH needs root, or user namespaces for its PID namespace")?;
    for (file, text) in
        [("setgroups", "deny".into()), ("uid_map", format!("{id} {user} 1")), ("gid_map", format!("{id} {group} 1"))]
    {
        fs::write(["/proc/self/", file].concat(), text).context(file)?;
    }
    Ok(())
}

/// Runs the server as the account in a nested user namespace. From there it can neither undo the supervisor's mounts
/// nor look into the supervisor.
pub fn run_unprivileged(mut arguments: lexopt::RawArgs) -> Result {
    let server = arguments.next().unwrap_or_default();
    become_user(UID)?;
    Ok(Err(Command::new(server).args(arguments).exec()).context("the SSH server")?)
}

/// Covers the user database with one that has the account. A board's own entry supplies its uid and gid.
fn add_account(privileged: bool) -> Result {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let (passwd, unlisted) = (read("/etc/passwd"), format!("{UID}:{UID}"));
    let listed = passwd.lines().find_map(|line| {
        let (_password, rest) = line.strip_prefix(ACCOUNT)?.strip_prefix(':')?.split_once(':')?;
        rest.get(..rest.bytes().enumerate().filter(|(_, byte)| *byte == b':').nth(1)?.0)
    });
    let ids = listed.filter(|_| privileged).unwrap_or(&unlisted);
    // The second line is for OpenSSH's privilege separation, where the package has not added its user.
    let passwd = format!("{ACCOUNT}:*:{ids}::{HOME}:/bin/sh\n{passwd}\nsshd:*:64223:64223::/:/bin/false\n");
    let group = format!("{}\n{ACCOUNT}:x:{UID}:\n", if privileged { read("/etc/group") } else { String::new() });
    for (name, text) in [("passwd", &*passwd), ("group", &group), ("shadow", "")] {
        let target = ["/etc/", name].concat();
        if Path::new(&target).exists() {
            write(name, 0o644, text.as_bytes())?;
            mount_bind(at_home(name), &target).context(&target)?;
        }
    }
    Ok(())
}

/// Debian's sshd needs /run/sshd, which exists only while the system's own sshd runs.
fn provide_privsep_directory() -> Result {
    if Path::new("/run/sshd").exists() || !Path::new("/run").is_dir() {
        return Ok(());
    }
    let original = at_home("run");
    fs::create_dir(&original).and_then(|()| Ok(mount_bind_recursive("/run", &original)?)).context("mount /run")?;
    cover("/run".as_ref(), c"mode=755")?;
    for entry in fs::read_dir(original).context("/run")?.flatten() {
        symlink(entry.path(), Path::new("/run").join(entry.file_name())).context("/run")?;
    }
    Ok(fs::create_dir("/run/sshd").context("/run/sshd")?)
}

fn cover(directory: &Path, options: &core::ffi::CStr) -> Result {
    let mounted = mount("tmpfs", directory, "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, options);
    Ok(mounted.context(directory.display())?)
}

fn at_home(name: &str) -> String {
    [HOME, "/", name].concat()
}

fn create(name: &str, mode: u32) -> Result<File> {
    Ok(File::options().write(true).create_new(true).mode(mode).open(at_home(name)).context(name)?)
}

fn write(name: &str, mode: u32, bytes: &[u8]) -> Result {
    Ok(create(name, mode)?.write_all(bytes).context(name)?)
}
