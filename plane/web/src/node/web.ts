// A board's own web interface, which the plane serves from an origin of its own.
import { post } from "../api";
import type { Node } from "../nodes";

interface Target {
  port: number;
  tls: boolean;
}

const key = (node: Node) => `limpet web ${node.id}`;

export const webTarget = (node: Node) =>
  JSON.parse(localStorage.getItem(key(node)) ?? '{"port":80,"tls":false}') as Target;

export async function openWeb(node: Node, target = webTarget(node)) {
  const { url } = await post<{ url: string }>(`nodes/${node.id}/web`, target);
  localStorage.setItem(key(node), JSON.stringify(target));
  open(url, "_blank", "noopener");
}
