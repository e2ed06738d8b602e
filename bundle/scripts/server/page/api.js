/** The server's routes. Their JSON is described at /docs. */

/**
 * @typedef {[number, number, number]} Triple
 * @typedef {{id: number, name: string, colour: Triple, level: number, corrected: boolean}} Structure
 * @typedef {{backend: string, demo: boolean, clicks: boolean, classes: {id: number, name: string}[],
 *   groups: Record<string, number[]>, upload_bytes: number, keep_days: number}} Info
 * @typedef {{structure: number, inside: Triple[], outside: Triple[]}} Points
 * @typedef {{number: number | null, description: string, summary: string, patient: string, date: string}} Series
 * @typedef {{state: string, done: number, total: number, error: string | null}} Progress
 * @typedef {{id: string, name: string, shape: Triple | null, affine: number[][], warnings: string[], choices: Series[],
 *   series: Series | null, structures: Structure[], points: Points | null, revision: number, can_undo: boolean,
 *   can_redo: boolean, progress: Progress | null}} Scan
 * @typedef {{id: string, name: string, shape: Triple | null, series: Series | null, corrected: boolean,
 *   last_used: number, deleted: boolean}} ListedScan
 * @typedef {{blocks: Triple[], bits: string}} EncodedMask
 * @typedef {{scan: Scan, since: number, masks: Record<string, EncodedMask>}} MaskChange
 * @typedef {{kind: string, title: string}} Output
 */

/** The server answered with an error. */
export class Refusal extends Error {
  /** @param {number} status @param {string} body */
  constructor(status, body) {
    const isOurs = body.startsWith('{"detail"');
    super(isOurs ? JSON.parse(body).detail : `The server answered with error ${status}. Try again.`);
    this.status = status;
  }
}

/** No reply came, so the server may or may not have done what was asked. */
export class NoReply extends Error {
  constructor() {
    super("The server does not answer. Check that it is running; your labels are kept there.");
  }
}

const authorization = () => `Bearer ${localStorage.getItem("token") ?? "none"}`;

/** @returns {never} */
function noReply() {
  throw new NoReply();
}

/** @param {string} method @param {string} path @param {object} [body] JSON, or a form @param {AbortSignal} [signal] */
export async function request(method, path, body, signal) {
  const isForm = body instanceof FormData;
  const headers = new Headers({ Authorization: authorization() });
  if (!isForm) headers.set("Content-Type", "application/json");
  const options = { method, headers, signal, body: isForm ? body : JSON.stringify(body) };
  const response = await fetch(`api/${path}`, options).catch(noReply);
  if (!response.ok) throw new Refusal(response.status, await response.text());
  return response;
}

/** @param {string} method @param {string} path @param {object} [body] @param {AbortSignal} [signal] */
export async function json(method, path, body, signal) {
  const response = await request(method, path, body, signal);
  return response.json().catch(noReply);
}

/** @param {[File, string][]} files each with its path */
export function formOf(files) {
  const form = new FormData();
  for (const [file, path] of files) form.append("file", file, path);
  return form;
}

/**
 * Upload a scan. This uses XMLHttpRequest, because `fetch` cannot report an upload's progress.
 * @param {[File, string][]} files each with its path @param {(share: number) => void} progress @returns {Promise<Scan>}
 */
export function upload(files, progress) {
  return new Promise((resolve, reject) => {
    const call = new XMLHttpRequest();
    call.open("POST", "api/scans");
    call.setRequestHeader("Authorization", authorization());
    call.upload.onprogress = (event) => progress(event.loaded / event.total);
    call.onerror = () => reject(new NoReply());
    call.onload = () => {
      if (call.status === 201) resolve(JSON.parse(call.responseText));
      else reject(new Refusal(call.status, call.responseText));
    };
    call.send(formOf(files));
  });
}

/** Save a route's reply as a file. @param {string} path @returns {Promise<string[]>} warnings about the file */
export async function download(path) {
  const response = await request("GET", path);
  const link = document.createElement("a");
  link.download = decodeURIComponent(response.headers.get("Content-Disposition")?.split("''").pop() ?? "labels");
  link.href = URL.createObjectURL(await response.blob());
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return JSON.parse(response.headers.get("X-Warnings") ?? "[]");
}
