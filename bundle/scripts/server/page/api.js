/** The server's routes. Their JSON is described at /docs. */

/**
 * @typedef {[number, number, number]} Triple
 * @typedef {{id: number, name: string, colour: Triple}} Structure
 * @typedef {{backend: string, demo: boolean, clicks: boolean, classes: Structure[], suggested: string[],
 *   groups: Record<string, number[]>, outputs: string[], upload_bytes: number, keep_days: number}} Info
 * @typedef {{structure: number, inside: Triple[], outside: Triple[]}} Points
 * @typedef {{id: string, name: string, shape: Triple | null, affine: number[][], dicom: boolean, warnings: string[],
 *   choices: {number: number | null, description: string, summary: string}[], structures: Structure[],
 *   points: Points | null, revision: number, can_undo: boolean, can_redo: boolean,
 *   progress: {state: string, done: number, total: number, error: string | null} | null}} Scan
 * @typedef {{scan: Scan & {shape: Triple}, since: number, dtype: string, lengths: Uint16Array,
 *   values: Uint8Array | Uint16Array}} Change
 */

const UNREACHABLE = "The server does not answer. Check that it is running; your labels are kept there.";

export class Refusal extends Error {
  /** @param {number} status @param {string} body */
  constructor(status, body) {
    super(body.startsWith('{"detail"') ? JSON.parse(body).detail : `The server answered with error ${status}. Try again.`);
    this.status = status;
  }
}

const authorization = () => `Bearer ${localStorage.getItem("token") ?? "none"}`;

/** @param {string} method @param {string} path @param {object} [body] */
export async function request(method, path, body) {
  const headers = { Authorization: authorization(), "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { method, headers, body: JSON.stringify(body) }).catch(() => {
    throw new Error(UNREACHABLE);
  });
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

/** @param {string} method @param {string} path @param {object} [body] */
export const json = async (method, path, body) => (await request(method, path, body)).json();

/** A line of JSON, and then runs. @param {string} method @param {string} path @param {object} [body] @returns {Promise<Change>} */
export async function changeFrom(method, path, body) {
  const bytes = await (await request(method, path, body)).arrayBuffer();
  const start = new Uint8Array(bytes).indexOf(10) + 1;
  const change = JSON.parse(new TextDecoder().decode(bytes.slice(0, start)));
  const Values = change.dtype === "uint8" ? Uint8Array : Uint16Array;
  const count = new DataView(bytes).getUint32(start, true);
  const rest = start + 4 + count;
  const middle = rest + (2 * (bytes.byteLength - rest)) / (2 + Values.BYTES_PER_ELEMENT);
  const [long, given] = [new Uint16Array(bytes.slice(rest, middle)), new Values(bytes.slice(middle))];
  const [lengths, values] = [new Uint16Array(new Uint8Array(bytes, start + 4, count)), new Values(count)];
  for (let run = 0, next = 0; run < count; run++) {
    values[run] = lengths[run] ? values[run - 2] : given[next];
    lengths[run] ||= long[next++];
  }
  return { ...change, lengths, values };
}

/**
 * `fetch` cannot report an upload's progress.
 * @param {[File, string][]} files each with its path @param {(share: number) => void} progress @returns {Promise<Scan>}
 */
export function upload(files, progress) {
  const form = new FormData();
  for (const [file, path] of files) form.append("file", file, path);
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", "api/scans");
    call.setRequestHeader("Authorization", authorization());
    call.upload.onprogress = (event) => progress(event.loaded / event.total);
    call.onerror = () => reject(new Error(UNREACHABLE));
    call.onload = () =>
      call.status === 201 ? resolve(JSON.parse(call.responseText)) : reject(new Refusal(call.status, call.responseText));
    call.send(form);
  });
}

/** @param {string} path @returns {Promise<string[]>} warnings about the file */
export async function download(path) {
  const response = await request("GET", path);
  const link = document.createElement("a");
  link.download = decodeURIComponent(response.headers.get("Content-Disposition")?.split("''").pop() ?? "labels");
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return JSON.parse(response.headers.get("X-Warnings") ?? "[]");
}
