import { useEffect, useRef, useState } from "preact/hooks";
import { complain } from "../ui/toast";
import type { Screen } from "./screen";

/** Opens a terminal screen in the element that gets `holder` as its ref. */
export function useScreen() {
  const holder = useRef<HTMLDivElement>(null);
  const [screen, setScreen] = useState<Screen>();
  useEffect(() => {
    let opened: Screen | undefined;
    import("./screen").then(
      ({ openScreen }) => holder.current && setScreen((opened = openScreen(holder.current))),
      () => complain("The terminal's code did not load. Reload the page."),
    );
    return () => opened?.terminal.dispose();
  }, []);
  return { holder, screen };
}
