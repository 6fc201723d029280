import { get, post, proof } from "./api";
import { Store } from "./store";

export interface User {
  name: string;
  role: "admin" | "member";
  totp: boolean;
  hasPassword: boolean;
  disabled: boolean;
  lastSignIn: string | null;
}

export const me = new Store<User | null>(null);
proof.subscribe(() => me.set(null));

export const isAdmin = () => me.value?.role === "admin";
export const refreshMe = async () => me.set(await get<User>("me"));

export async function startSession(path: string, body: object) {
  const session = await post<{ proof: string; user: User }>(path, body);
  proof.set(session.proof);
  me.set(session.user);
}

export async function signOut() {
  await post("auth/sign-out");
  proof.set(null);
}
