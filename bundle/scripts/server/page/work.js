/** The screen of one open scan. The server holds its labels and their history; this browser holds how it is viewed. */

import { formOf, json, request } from "./api.js";
import { setUpContrast, setWindow } from "./contrast.js";
import { $, ask, make, option } from "./dom.js";
import { setUpKeys } from "./keys.js";
import { details } from "./scans.js";
import { setUpSegment, showProgress } from "./segment.js";
import { Session } from "./session.js";
import { act, state, viewer, warn } from "./state.js";
import { setUpStructures, showStructures } from "./structures.js";
import { setTool, setUpTools } from "./tools.js";
import { Volume } from "./volume.js";

/** @import {Info, Output, Scan, Triple} from "./api.js" */

let firstWindow = "Soft tissue";
/** Called when the open scan no longer exists. @type {(why?: string) => void} */
let leave = () => {};

/** @param {Scan} scan @param {() => boolean} isWanted whether the user is still waiting for it */
export async function openScan(scan, isWanted) {
  const session = new Session(scan);
  const image = request("GET", `${session.path}/image`).then((response) => response.arrayBuffer());
  const [file] = await Promise.all([image, session.load()]);
  if (!isWanted()) return;

  const view = JSON.parse(localStorage.getItem(session.path) ?? "{}");
  const volume = new Volume(file, /** @type {Triple} */ (session.scan.shape), session.scan.affine);
  state.session = session;
  state.hidden = new Set(view.hidden);
  viewer.open(volume, view.crosshair);
  setWindow(view.window ?? firstWindow, view.custom);
  $("#opacity").value = view.opacity ?? $("#opacity").value;
  viewer.opacity = $("#opacity").valueAsNumber;
  $("#target").value = view.target ?? "";
  setTool("move");

  const spacing = volume.spacing.map((mm) => Number(mm.toFixed(2))).join(" × ");
  showWork(scan.name, `${details(session.scan)} voxels of ${spacing} mm`);
  session.addEventListener("change", showScan);
  session.addEventListener("progress", showProgress);
  session.addEventListener("gone", () => leave(`${scan.name} has been deleted elsewhere.`));
  showScan();
  session.follow();
}

/** Store how the open scan is viewed, and show the first screen. */
export function closeScan() {
  if (state.session) {
    const [window, opacity, target] = ["#window", "#opacity", "#target"].map((field) => $(field).value);
    const view = { window, custom: viewer.window, opacity, target, hidden: [...state.hidden], crosshair: viewer.crosshair };
    localStorage.setItem(state.session.path, JSON.stringify(view));
    state.session.close();
  }
  state.session = null;
  state.strokes.clear();
  viewer.close();
  showProgress();
  showWork("", "");
}

/** Ask whether files are the open scan's labels, and if so load them. Returns whether they are a new scan instead. @param {[File, string][]} files */
export async function offerAsLabels(files) {
  if (!state.session) return true;
  const { generation, scan } = state.session;
  $("#label-names").value = ""; // The last file's names would be a guess.
  $("#dropped .scan-name").textContent = scan.name;
  const choice = await ask("#dropped", { subject: files.map(([file]) => file.name).join(", ") });
  if (choice === "labels") {
    const form = formOf(files);
    if ($("#label-names").value) form.append("names", $("#label-names").value);
    act((session) => session.edit("PUT", "labels", form, generation));
  }
  return choice === "scan";
}

/** @param {string} name none shows the first screen @param {string} note */
function showWork(name, note) {
  $("#start").hidden = Boolean(state.session);
  $("#work").hidden = !state.session;
  $("#scan-actions").hidden = !state.session;
  $("#scan-name").textContent = name;
  $("#scan-size").textContent = note;
  document.title = name ? `${name} · VISTA3D` : "VISTA3D";
}

function showScan() {
  if (!state.session) return;
  const { scan } = state.session;
  for (const id of state.hidden) {
    if (!scan.structures.some((structure) => structure.id === id)) state.hidden.delete(id); // Its id may be reused.
  }
  $("#warnings").replaceChildren();
  scan.warnings.forEach(warn);
  $("#undo").disabled = !scan.can_undo;
  $("#redo").disabled = !scan.can_redo;
  viewer.points = scan.points;
  showStructures();
  showProgress();
}

async function downloadOutput(/** @type {Session} */ session) {
  const { generation } = session;
  /** @type {Output[]} */
  const outputs = await json("GET", `${session.path}/outputs`);
  if (session !== state.session) return;
  const kind = await ask("#downloads", { options: outputs.map(({ kind, title }) => option(kind, title, kind)) });
  if (kind) (await session.download(kind, generation)).forEach(warn);
}

async function deleteScan(/** @type {Session} */ session) {
  const { scan, path } = session;
  if (!(await ask("#confirm", { subject: `${scan.name} (${details(scan)})` }))) return;
  await session.inTurn(() => request("DELETE", path));
  if (session === state.session) leave();
}

/** @param {Info} info @param {(why?: string) => void} onGone */
export function setUpWork(info, onGone) {
  leave = onGone;
  if (info.demo) firstWindow = "Bone"; // It shows the phantom's lesion.
  $("#solid").before(...viewer.planes.map((plane) => plane.element));
  $("#targets").replaceChildren(...info.classes.map(({ name }) => make("option", { value: name })));
  $("#undo").onclick = () => act((session) => session.edit("POST", "undo"));
  $("#redo").onclick = () => act((session) => session.edit("POST", "redo"));
  $("#show-downloads").onclick = () => act(downloadOutput);
  $("#delete").onclick = () => act(deleteScan);
  addEventListener("beforeunload", (event) => {
    if (Session.unsavedEdits) event.preventDefault(); // The browser then asks whether to leave.
  });
  setUpSegment(info);
  setUpStructures();
  setUpContrast();
  setUpTools(info);
  setUpKeys();
}
