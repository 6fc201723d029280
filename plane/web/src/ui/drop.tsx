import type { ComponentChildren } from "preact";
import { useRef, useState } from "preact/hooks";
import { Button } from "./parts";
import { complain } from "./toast";

type Take = (files: File[]) => unknown;

/** Without `take`, it takes nothing. */
export function DropZone({ take, children }: { take?: Take; children: ComponentChildren }) {
  const [over, setOver] = useState(false);
  return (
    <div
      class={over ? "drop over" : "drop"}
      onDragOver={(event) => {
        if (!take || !event.dataTransfer?.types.includes("Files")) return;
        event.preventDefault();
        setOver(true);
      }}
      onDragLeave={() => setOver(false)}
      onDrop={(event) => {
        setOver(false);
        if (!take || !event.dataTransfer?.files.length) return;
        event.preventDefault();
        if ([...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
          complain("The console uploads files. Copy a folder with limpet cp -r.");
        } else {
          take([...event.dataTransfer.files]);
        }
      }}
    >
      {children}
    </div>
  );
}

export function UploadButton({ take }: { take: Take }) {
  const input = useRef<HTMLInputElement>(null);
  return (
    <>
      <Button icon="updates" run={() => input.current?.click()}>
        Upload
      </Button>
      <input
        ref={input}
        type="file"
        multiple
        hidden
        onChange={({ currentTarget }) => {
          if (currentTarget.files?.length) take([...currentTarget.files]);
          currentTarget.value = "";
        }}
      />
    </>
  );
}
