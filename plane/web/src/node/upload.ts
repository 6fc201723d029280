import { messageOf, putFile } from "../api";
import { bytes } from "../format";
import { withQuery } from "../router";
import { complain, dismiss, notify, pin, redrawToasts } from "../ui/toast";

export const filePath = (nodeId: string, path: string) => withQuery(`nodes/${nodeId}/file`, { path });

/** One file after another, since a board's link is the limit. Cancelling drops the rest too. */
export async function upload(nodeId: string, directory: string, files: File[]) {
  const cancelled = new AbortController();
  for (const file of files) {
    const path = `${directory.replace(/\/+$/, "")}/${file.name}`;
    const toast = pin({
      text: `Uploading ${file.name} (${bytes(file.size)})`,
      progress: 0,
      cancel: () => cancelled.abort(),
    });
    const progress = (sent: number) => {
      toast.progress = sent / (file.size || 1);
      redrawToasts();
    };
    try {
      await putFile(filePath(nodeId, path), file, progress, cancelled.signal);
      notify(`Uploaded ${path}`);
    } catch (error) {
      if (cancelled.signal.aborted) return;
      complain(`${file.name} was not uploaded. ${messageOf(error)}`);
    } finally {
      dismiss(toast);
    }
  }
}
