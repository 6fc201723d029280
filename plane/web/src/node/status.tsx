import type { Node } from "../nodes";
import { Status } from "../ui/parts";

export const NodeStatus = ({ node }: { node: Node }) => (
  <>
    <Status of={node.status} />
    {node.maintenance && <Status of="maintenance" />}
    {node.clone && <Status of="clone" />}
  </>
);
