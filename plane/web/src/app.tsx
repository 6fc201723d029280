import type { FunctionComponent } from "preact";
import { useEffect, useErrorBoundary, useState } from "preact/hooks";
import { messageOf, proof } from "./api";
import { NodePage } from "./node/page";
import { fleet, followFleet } from "./nodes";
import { Account } from "./pages/account";
import { AddNode } from "./pages/add-node";
import { Audit } from "./pages/audit";
import { Guest } from "./pages/guest";
import { Jobs } from "./pages/jobs";
import { Keys } from "./pages/keys";
import { NodeList } from "./pages/node-list";
import { Programs } from "./pages/programs";
import { Recordings } from "./pages/recordings";
import { Settings } from "./pages/settings";
import { Doorway, SignIn, Welcome } from "./pages/sign-in";
import { Ssh } from "./pages/ssh";
import { Terminals } from "./pages/terminals";
import { Updates } from "./pages/updates";
import { Users } from "./pages/users";
import { href, route } from "./router";
import { type User, isAdmin, me, refreshMe, signOut } from "./session";
import { switchTheme } from "./theme";
import { Dialogs, closeDialog } from "./ui/dialog";
import { Icon, type IconName } from "./ui/icon";
import { Button, Empty, Loading, Notice } from "./ui/parts";
import { Toasts } from "./ui/toast";

interface Section {
  Page: FunctionComponent;
  menu?: [IconName, string];
  admin?: boolean;
}

const Nodes = () => {
  const [, id] = route.use().path;
  return id ? <NodePage key={id} id={id} /> : <NodeList />;
};

const SECTIONS = new Map<string, Section>([
  ["nodes", { Page: Nodes, menu: ["nodes", "Nodes"] }],
  ["terminals", { Page: Terminals, menu: ["terminal", "Terminals"] }],
  ["jobs", { Page: Jobs, menu: ["jobs", "Jobs"] }],
  ["ssh", { Page: Ssh, menu: ["lock", "SSH"] }],
  ["updates", { Page: Updates, menu: ["updates", "Updates"], admin: true }],
  ["keys", { Page: Keys, menu: ["key", "Setup keys"], admin: true }],
  ["programs", { Page: Programs, menu: ["programs", "Programs"], admin: true }],
  ["users", { Page: Users, menu: ["users", "Users"], admin: true }],
  ["audit", { Page: Audit, menu: ["audit", "Audit"], admin: true }],
  ["recordings", { Page: Recordings, menu: ["record", "Recordings"], admin: true }],
  ["settings", { Page: Settings, menu: ["settings", "Settings"], admin: true }],
  ["add", { Page: AddNode, admin: true }],
  ["account", { Page: Account }],
]);

export function App() {
  const [name, token = ""] = route.use().path;
  return (
    <>
      {name === "share" ? (
        <Guest key={token} token={token} />
      ) : name === "link" ? (
        <Welcome key={token} token={token} />
      ) : (
        <Session />
      )}
      <Dialogs />
      <Toasts />
    </>
  );
}

function Session() {
  const current = proof.use();
  const user = me.use();
  const [error, setError] = useState<string>();
  useEffect(() => {
    if (current && !me.value) refreshMe().catch((failure) => setError(messageOf(failure)));
    return closeDialog;
  }, [current]);

  if (!current) return <SignIn />;
  if (user) return <Shell key={current} user={user} />;
  if (!error) return <Loading />;
  return (
    <Doorway title="The console cannot start">
      <p>{error}</p>
      <Button run={() => location.reload()}>Try again</Button>
    </Doorway>
  );
}

function Shell({ user }: { user: User }) {
  const name = route.use().path[0] || "nodes";
  const [menuOpen, setMenuOpen] = useState(false);
  useEffect(followFleet, []);
  const link = (path: string, icon: IconName, label: string) => (
    <a key={path} href={href(path)} aria-current={path === name ? "page" : undefined}>
      <Icon name={icon} />
      <span>{label}</span>
    </a>
  );
  return (
    <div class="shell">
      <button class="skip" onClick={() => document.querySelector("main")?.focus()}>
        Skip to content
      </button>
      <aside class={menuOpen ? "open" : undefined}>
        <div class="top">
          <a class="brand" href={href("nodes")}>
            <Icon name="limpet" /> Limpet
          </a>
          <button class="quiet" aria-label="Menu" aria-expanded={menuOpen} onClick={() => setMenuOpen(!menuOpen)}>
            <Icon name={menuOpen ? "close" : "menu"} />
          </button>
        </div>
        <nav aria-label="Main" onClick={() => setMenuOpen(false)}>
          {[...SECTIONS].map(([path, { menu, admin }]) => menu && (!admin || isAdmin()) && link(path, ...menu))}
          <hr />
          {link("account", "user", user.name)}
          <Button icon="theme" run={switchTheme}>
            Light or dark
          </Button>
          <Button icon="leave" run={signOut}>
            Sign out
          </Button>
        </nav>
      </aside>
      <main tabIndex={-1}>
        <Connection />
        <Content key={name} section={SECTIONS.get(name)} />
      </main>
    </div>
  );
}

function Connection() {
  const { error } = fleet.use();
  return error ? <Notice>{error} Reconnecting…</Notice> : null;
}

function Content({ section }: { section?: Section }) {
  const [fault] = useErrorBoundary((error) => console.error(error)) as [unknown, unknown];
  if (fault) {
    return (
      <Empty title="This page failed">
        <p>{messageOf(fault)}</p>
        <Button run={() => location.reload()}>Reload</Button>
      </Empty>
    );
  }
  if (section && (!section.admin || isAdmin())) return <section.Page />;
  return (
    <Empty title={section ? "This page is for admins" : "There is no such page"}>
      <a href={href("nodes")}>Go to your nodes</a>
    </Empty>
  );
}
