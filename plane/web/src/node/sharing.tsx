import { Grants, Shares, askGrant, askShare } from "../access";
import { type Node, canWork } from "../nodes";
import { isAdmin } from "../session";
import { Button, Card } from "../ui/parts";

export const NodeSharing = ({ node }: { node: Node }) => (
  <>
    <Card
      title="Links"
      about="A link opens one terminal, with no account, until it expires."
      actions={
        <Button icon="share" disabled={!canWork(node)} run={() => askShare({ node: node.id })}>
          Share a new terminal
        </Button>
      }
    >
      <Shares node={node} />
    </Card>
    {isAdmin() && (
      <Card
        title="Members"
        about="Admins have every node. Members need a grant on the node or on one of its tags."
        actions={<Button run={() => askGrant({ node: node.id })}>Give access</Button>}
      >
        <Grants node={node} />
      </Card>
    )}
  </>
);
