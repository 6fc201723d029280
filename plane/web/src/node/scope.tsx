// The part of the fleet that a job or a rollout aims at.
import { count } from "../format";
import { canEdit, tagsOf, useNodes } from "../nodes";
import { Choice, type Values } from "../ui/form";

const TAG = "tag:";

export const describe = (nodes: { name: string }[]) =>
  nodes.length === 1 ? nodes[0]!.name : count(nodes.length, "node");

/** Starts with nothing chosen, so that the whole fleet is never hit by default. */
export function ScopeField() {
  const nodes = useNodes().filter(canEdit);
  const tagged = (tag: string) => nodes.filter((node) => node.tags.includes(tag)).length;
  return (
    <Choice
      label="Nodes"
      name="scope"
      hint="To pick single nodes, select them on the Nodes page."
      options={[
        ["", "Choose…"],
        ...tagsOf(nodes).map((tag) => [TAG + tag, `Tagged ${tag} (${tagged(tag)})`] as const),
        ["all", `All (${nodes.length})`],
      ]}
    />
  );
}

export function scopeOf(values: Values, nodes?: { id: string }[]): { nodes?: string[]; tag?: string; all?: true } {
  if (nodes) return { nodes: nodes.map(({ id }) => id) };
  const scope = values.text("scope");
  if (!scope) throw new Error("Choose the nodes.");
  return scope === "all" ? { all: true } : { tag: scope.slice(TAG.length) };
}
