import { useEffect, useState } from "preact/hooks";
import { ApiError, messageOf, post } from "../api";
import { TerminalView } from "../terminal/view";
import { Icon } from "../ui/icon";
import { Loading, Time, useTitle } from "../ui/parts";
import { Doorway } from "./sign-in";

interface Visit {
  proof: string;
  pane: string;
  node: string;
  expiresAt: string;
}

/** A shared link: one terminal and no account. */
export function Guest({ token }: { token: string }) {
  const [{ visit, error }, setState] = useState<{ visit?: Visit; error?: string }>({});
  useTitle(visit?.node ?? "Shared terminal");
  const enter = () => post<Visit>("auth/share", { token });
  const refuse = (failure: unknown) => setState({ error: messageOf(failure) });
  const recheck = () =>
    void enter().catch((failure) => failure instanceof ApiError && failure.status === 404 && refuse(failure));
  useEffect(() => void enter().then((visit) => setState({ visit }), refuse), []);

  if (error) {
    return (
      <Doorway title="This link does not work">
        <p>{error}</p>
      </Doorway>
    );
  }
  if (!visit) return <Loading />;
  return (
    <main class="guest">
      <header>
        <span class="brand">
          <Icon name="limpet" /> Limpet
        </span>
        <h1>{visit.node}</h1>
        <small>
          Expires <Time at={visit.expiresAt} />
        </small>
      </header>
      <TerminalView pane={visit.pane} proof={visit.proof} shown onLost={recheck} />
    </main>
  );
}
