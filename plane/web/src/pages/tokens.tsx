import { accessChanged } from "../access";
import { post, remove, useApi } from "../api";
import { me } from "../session";
import { ask, confirm, show } from "../ui/dialog";
import { Choice, Field, type Values, lifetimes } from "../ui/form";
import { Await, Button, Card, Copyable, Time } from "../ui/parts";
import { Table } from "../ui/table";

interface Token {
  id: string;
  name: string;
  user: string;
  expiresAt: string | null;
  lastUsed: string | null;
}

export function Tokens({ everyone }: { everyone?: boolean }) {
  const tokens = useApi<Token[]>("tokens", { on: accessChanged });
  const submit = async (values: Values) => {
    const { token } = await post<{ token: string }>("tokens", { name: values.text("name"), ttl: values.number("ttl") });
    tokens.reload();
    show(
      "Your new token",
      <>
        <p>
          Send it as <code>Authorization: Bearer</code>. It is shown only now.
        </p>
        <Copyable label="Token" text={token} />
      </>,
    );
  };
  const add = () =>
    ask(
      "New API token",
      { action: "Create", submit },
      <>
        <Field label="Name" name="name" placeholder="prometheus" hint="The token can do whatever you can." required />
        <Choice label="Expires after" name="ttl" options={lifetimes("30 days", "1 day", "1 year", "never")} />
      </>,
    );
  const revoke = ({ id, name }: Token) =>
    confirm(`Revoke ${name}?`, "Whatever uses this token stops working at once.", "Revoke", () =>
      remove(`tokens/${id}`).then(tokens.reload),
    );
  return (
    <Card
      title="API tokens"
      about={
        <>
          For scripts, and for <code>limpet login</code>. The API is described in{" "}
          <a href="api/openapi.json">openapi.json</a>.
        </>
      }
      actions={<Button run={add}>New token</Button>}
    >
      <Await for={tokens}>
        {(all) => (
          <Table
            rows={all.filter((token) => everyone || token.user === me.value?.name)}
            id={(token) => token.id}
            columns={{
              Name: (token) => token.name,
              ...(everyone && { User: (token: Token) => token.user }),
              "Last used": (token) => <Time at={token.lastUsed} otherwise="never" />,
              Expires: (token) => <Time at={token.expiresAt} otherwise="never" />,
            }}
            actions={(token) => (
              <Button class="danger" run={() => revoke(token)}>
                Revoke
              </Button>
            )}
            empty="There are no tokens."
          />
        )}
      </Await>
    </Card>
  );
}
