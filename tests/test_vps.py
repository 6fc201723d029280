"""One small VPS: ACME against pebble, certificate files, nginx with a subpath, and `limpet setup`."""

import json
import re
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest
from harness import LIMPET, ROOT, Owner, Plane, eventually, free_port, run, trusting
from people import PASSWORD, Person, exchange, new_pane, token_of
from test_webproxy import Site, visit


def make_certificate(folder):
    """A private authority, and its certificate for loopback. Returns the paths of the root, the chain and the key."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = "subjectAltName=DNS:localhost,IP:127.0.0.1,DNS:*.boards.localhost"
    leaf = f"-CA root.pem -CAkey root.key -addext basicConstraints=CA:FALSE -addext {names}"
    for more in [
        "-subj /CN=root -out root.pem -keyout root.key",
        f"-subj /CN=leaf -out leaf.pem -keyout leaf.key {leaf}",
    ]:
        subprocess.run(f"{request} {more}".split(), cwd=folder, check=True, capture_output=True)
    return folder / "root.pem", folder / "leaf.pem", folder / "leaf.key"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def trusted_certificate(port, name, **root):
    """The certificate that a browser with this root gets, or None if it would warn."""
    with suppress(ssl.SSLCertVerificationError), socket.create_connection(("127.0.0.1", port)) as tcp:
        return ssl.create_default_context(**root).wrap_socket(tcp, server_hostname=name).getpeercert()


class Pebble(Owner):
    """An ACME authority that resolves every name to loopback, and really makes its challenge on `tls_port`."""

    def __init__(self, folder, tls_port, lifetime):
        super().__init__(folder, {"PEBBLE_VA_NOSLEEP": "1", "PEBBLE_WFE_NONCEREJECT": "0"})
        self.https_root, chain, key = make_certificate(self.folder)
        self.port, self.management, self.dns = free_port(), free_port(), free_port()
        self.directory = f"https://127.0.0.1:{self.port}/dir"
        settings = {
            "listenAddress": f"127.0.0.1:{self.port}",
            "managementListenAddress": f"127.0.0.1:{self.management}",
            "certificate": str(chain),
            "privateKey": str(key),
            "tlsPort": tls_port,
            "certificateValidityPeriod": lifetime,
        }
        (self.folder / "config.json").write_text(json.dumps({"pebble": settings}))

    def start(self):
        """Returns the root of the certificates that it will issue."""
        unused = ["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="]
        addresses = [f"-dns01=127.0.0.1:{self.dns}", f"-management=127.0.0.1:{free_port()}"]
        self.popen(["pebble-challtestsrv", *unused, *addresses])
        eventually(lambda: is_listening(self.dns))
        self.process = self.popen(
            ["pebble", "-config", self.folder / "config.json", "-dnsserver", f"127.0.0.1:{self.dns}"]
        )
        eventually(lambda: is_listening(self.management))
        return exchange(f"https://127.0.0.1:{self.management}/roots/0").content.decode()


def acme_plane(folder, port, pebble):
    options = ["--public-url", f"https://localhost:{port}", "--acme-directory", pebble.directory]
    environment = {"SSL_CERT_FILE": str(pebble.https_root)}
    return Plane(folder, *options, "--acme-email", "ops@example.org", tls="acme", port=port, env=environment)


def test_acme_serves_browsers_and_its_failure_spares_boards(tmp_path):
    port = free_port()
    with Pebble(tmp_path / "pebble", port, 86400) as pebble, acme_plane(tmp_path / "plane", port, pebble) as plane:
        eventually(lambda: "ACME: no new certificate" in plane.log())
        plane.add("early")
        assert plane.request("GET", "/api/auth")[0] == 200

        root = pebble.start()
        issued = eventually(lambda: trusted_certificate(port, "localhost", cadata=root))
        plane.add("late")
        stored = eventually(lambda: list(plane.data_dir.glob("acme/certificate-v1-" + "?" * 16)))
        assert stored[0].stat().st_mode & 0o777 == 0o600

        pebble.kill()
        plane.kill()
        plane.start()
        assert trusted_certificate(port, "localhost", cadata=root) == issued
        plane.wait_for("early")
        with Site("board") as site:
            origin = plane.local("POST", "/api/nodes/early/web", {"port": site.server_port})[1]["origin"]
        assert trusted_certificate(int(origin.rsplit(":", 1)[1]), "localhost", cadata=root) == issued


def test_acme_renews_while_the_plane_runs(tmp_path):
    port = free_port()
    with Pebble(tmp_path / "pebble", port, 9) as pebble:
        root, serials = pebble.start(), set()

        def renewed():
            if certificate := trusted_certificate(port, "localhost", cadata=root):
                serials.add(certificate["serialNumber"])
            return len(serials) > 1

        with acme_plane(tmp_path / "plane", port, pebble):
            eventually(renewed)


def test_certificate_files_serve_browsers_while_boards_keep_their_pin(tmp_path):
    root, chain, key = make_certificate(tmp_path)
    with Plane(tmp_path / "plane", "--tls-cert", chain, "--tls-key", key, tls="files") as plane:
        assert trusted_certificate(plane.port, "localhost", cafile=root)
        plane.add("board")
        old_root = root.read_text()
        chain.write_text("half a certificate")
        assert trusted_certificate(plane.port, "localhost", cadata=old_root)
        make_certificate(tmp_path)
        assert trusted_certificate(plane.port, "localhost", cafile=root) and root.read_text() != old_root
        mismatched = ["--listen", "127.0.0.1:0", "--tls", "files", "--tls-cert", root, "--tls-key", key]
        assert "--tls-key" in plane.cli("serve", *mismatched, status=1).stderr


def nginx_config(folder, port, plane_port, chain, key, strip):
    """With the manual's own lines."""
    lines = re.search(r"```nginx\nlocation /limpet/ \{\n(.*?)\}", (ROOT / "docs/vps.md").read_text(), re.DOTALL)[1]
    lines = lines.replace("8080", str(plane_port))
    console = lines.replace(f"{plane_port};", f"{plane_port}/;") if strip else lines
    scratch = "".join(f"{kind}_temp_path {folder};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    return f"""daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}
        http {{
            {scratch} access_log {folder}/access.log;
            ssl_protocols TLSv1.3; ssl_certificate {chain}; ssl_certificate_key {key};
            server {{ listen 127.0.0.1:{port} ssl; location /x/ {{ {console} }} location / {{ return 418; }} }}
            server {{ listen 127.0.0.1:{port} ssl; server_name *.boards.localhost; location / {{ {lines} }} }}
        }}"""


@pytest.mark.parametrize("strip", [False, True], ids=["subpath passed on", "subpath stripped"])
def test_everything_works_behind_nginx_under_a_subpath(tmp_path, strip):
    (root, chain, key), port = make_certificate(tmp_path), free_port()
    url, trust = f"https://127.0.0.1:{port}/x", {"SSL_CERT_FILE": str(root)}
    options = ["--public-url", url + "/", "--web-domain", "boards.localhost"]
    with Plane(tmp_path / "plane", *options, tls="off") as plane, Owner(tmp_path / "nginx", {}) as nginx:
        (nginx.folder / "conf").write_text(nginx_config(nginx.folder, port, plane.port, chain, key, strip))
        nginx.popen(["/usr/sbin/nginx", "-e", "stderr", "-c", nginx.folder / "conf"])
        eventually(lambda: is_listening(port))
        plane.add("board", env=trust)

        ann = Person(url, source="127.0.0.7")
        for asset in re.findall(r'(?:src|href)="([^"]+)"', ann.call("GET", "/").content.decode()) or ["none"]:
            assert ann.call("GET", "/" + asset.removeprefix("./")).status == 200
        link = plane.cli("user", "link").stdout
        assert link.startswith(f"{url}/#/link/")
        welcome = ann.enter("welcome", token=token_of(link), name="ann", password=PASSWORD)
        assert "Secure" in welcome.headers["set-cookie"] and welcome.headers["strict-transport-security"]
        assert (
            ann.call(
                "POST", "/api/keys", {}, origin=f"https://127.0.0.1:{port}", **{"x-forwarded-for": "10.0.0.1"}
            ).status
            == 201
        )
        assert {entry["address"] for entry in plane.json("audit", "--user", "ann")} == {"127.0.0.7"}
        ann.watch(new_pane(plane)).echo("proxied")

        laptop = {"LIMPET_CONFIG_DIR": str(tmp_path / "config")} | trust
        run([LIMPET, "login", url], laptop, input=f"ann\r\n{PASSWORD}\r\n")
        assert len(run([LIMPET, "exec", "board", "--", "head", "-c", "5000000", "/dev/zero"], laptop).stdout) == 5000000

        with Site("board") as site:
            page = visit(ann, "board", site)
            site.answers["/x/api/me"] = [("X-Accel-Redirect", "/elsewhere")]
            assert page.call("GET", "/x/api/me").content == b"<h1>board</h1>"
            assert [path for path, _ in site.seen] == ["/x/api/me"]
            tcp = trusting().wrap_socket(socket.create_connection(("127.0.0.1", port)))
            with Person(page.url.replace("https", "http"), page.headers).socket("/ws", sock=tcp, origin=page.url) as ws:
                ws.send("hello")
                assert ws.recv() == "HELLO"
        assert token_of(link) not in (nginx.folder / "access.log").read_text()


def test_behind_a_proxy_a_boards_page_asks_for_a_wildcard(tmp_path):
    port = free_port()
    options = ["--public-url", "https://localhost:1/x", "--public-url", f"http://127.0.0.1:{port}"]
    with Plane(tmp_path / "plane", *options, tls="off", port=port) as plane:
        agent = plane.agent()
        agent.cli("enroll", plane.join().replace("https://localhost:1/x,", ""), "--name", "board")
        agent.start()
        plane.wait_for("board")
        status, refusal = plane.local("POST", "/api/nodes/board/web")
        assert status == 409 and "--web-domain" in refusal["message"]


# Real systemd would need this machine's cgroups. This stand-in runs the unit's own command with its own environment.
SYSTEMCTL = r"""#!/bin/sh
echo "$*" >>/run/systemctl.log
[ "$1" = restart ] || exit 0
if [ -e /run/pid ]; then kill "$(cat /run/pid)"; flock /run/lock true; fi
unit=/etc/systemd/system/$2
eval "export $(sed -n 's/^Environment=//p' "$unit")"
. "$(sed -n 's/^EnvironmentFile=-//p' "$unit")"
eval "(flock 9; exec $(sed -n 's/^ExecStart=//p' "$unit")) 9>/run/lock >>/run/journal 2>&1 &"
echo $! >/run/pid
"""
FRESH_VPS = r"""
ip link set lo up
for folder in /run /var/lib /etc/default /etc/systemd/system; do mount -t tmpfs none $folder; done
mkdir -p /run/systemd/system /run/upper /run/work
mount -t overlay none -o lowerdir=/usr/bin,upperdir=/run/upper,workdir=/run/work /usr/bin
"""


def test_setup_takes_a_fresh_machine_to_a_sign_in_link(tmp_path):
    (tmp_path / "systemctl").write_text(SYSTEMCTL)
    (tmp_path / "systemctl").chmod(0o755)
    steps = f"""
        for wrong in '--domain 127.0.0.1' '--domain localhost -- --no-such-option' '--public-url http://localhost'; do
            if {LIMPET} setup $wrong; then exit 1; fi
        done
        test -z "$(find /run/upper /etc/default /etc/systemd/system -type f)"
        link=$({LIMPET} setup --domain ' LocalHost' --email ops@example.org -- --acme-directory https://127.0.0.1:1/)
        echo "$link"
        curl -ksSf -o /dev/null https://localhost/api/auth/welcome \\
            --json '{{"token": "'"${{link##*/}}"'", "name": "ann", "password": "{PASSWORD}"}}'
        tail -n 1 /etc/default/limpet
        cmp /etc/systemd/system/limpet.service {ROOT}/systemd/limpet.service
        /usr/bin/limpet setup
        /usr/bin/limpet user list --json | grep '"name"'
        sort -u /run/systemctl.log
    """
    namespaces = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    done = run([*namespaces, "sh", "-ec", FRESH_VPS + steps], {"PATH": f"{tmp_path}:/usr/sbin:/usr/bin:/sbin:/bin"})
    link, options, user, *calls = done.stdout.splitlines()
    assert link.startswith("https://localhost/#/link/") and '"ann"' in user
    assert options == (
        'LIMPET_OPTIONS="--tls acme --public-url https://localhost --acme-email ops@example.org'
        ' --acme-directory https://127.0.0.1:1/ --listen 0.0.0.0:443"'
    )
    assert calls == ["daemon-reload", "enable --quiet limpet.service", "restart limpet.service"]
    assert "needs a domain name" in done.stderr and "lost your password" in done.stderr
