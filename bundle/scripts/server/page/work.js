/** The screen of one open scan. The server holds its labels and their history; this browser holds how it is viewed. */

import { changeFrom, download, json, request } from "./api.js";
import { $, ask, make, pair, showError } from "./dom.js";
import { chosen } from "./search.js";
import { Viewer } from "./viewer.js";

/** @import {Change, Info, Scan, Structure, Triple} from "./api.js" */

/** @type {Record<string, number[] | null>} */
const WINDOWS = { "Soft tissue": [-160, 240], Wide: [-300, 700], Lung: [-1350, 150], Bone: [-500, 1300], Automatic: null };
/** @type {Record<string, [string, string]>} */
const OUTPUTS = {
  "nii.gz": ["Label map", "NIfTI, compressed"],
  nii: ["Label map", "NIfTI"],
  nrrd: ["Label map", "NRRD"],
  mha: ["Label map", "MetaImage"],
  masks: ["A mask for each structure", "NIfTI files"],
  slicer: ["3D Slicer segmentation", "with names and colours"],
  itksnap: ["ITK-SNAP label descriptions", "for the label map"],
  statistics: ["Volumes and densities", "CSV and JSON"],
  preview: ["Preview", "PNG"],
  dicom_seg: ["DICOM Segmentation", "holds the patient's identity"],
  rtstruct: ["RT Structure Set", "holds the patient's identity"],
};

const viewer = new Viewer();
/** @type {Promise<void> | undefined} */
let attached;
/** @type {Scan | null} */
let scan = null;
/** @type {Set<number>} */
let hidden = new Set();
let queue = Promise.resolve();

/** Do one thing at a time to the open scan, in the order asked. @param {(open: Scan) => Promise<unknown>} action */
function act(action) {
  const id = scan?.id;
  queue = queue.then(async () => {
    if (!scan || scan.id !== id) return;
    document.body.classList.add("waiting");
    showError(null);
    await action(scan).catch(showError);
    document.body.classList.remove("waiting");
  });
}

/** @param {Scan} opening @param {() => boolean} wanted whether the user is still waiting for it */
export async function openScan(opening, wanted) {
  const path = `scans/${opening.id}`;
  const [file, change] = await Promise.all([(await request("GET", `${path}/image`)).arrayBuffer(), changeFrom("GET", `${path}/labels`)]);
  await queue;
  if (!wanted()) return;
  showWork(true);
  await (attached ??= viewer.attach($("#planes canvas"), $("#solid canvas"), $("#marks")));
  await viewer.open(file, change.scan.shape, change.dtype === "uint8" ? 1 : 2);
  viewer.labels.apply(change);
  const view = JSON.parse(localStorage.getItem(path) ?? "{}");
  hidden = new Set(view.hidden);
  for (const name of ["window", "opacity"]) $(`#${name}`).value = view[name] ?? $(`#${name}`).value;
  $("#target").value = view.target ?? "";
  setTool("move");
  viewer.crosshair = view.crosshair ?? change.scan.shape.map((/** @type {number} */ size) => size >> 1);
  scan = change.scan;
  adjust();
  draw();
  if (isRunning(change.scan)) follow(change.scan).catch(showError);
}

export function closeScan() {
  if (scan) {
    const [window, opacity, target] = ["#window", "#opacity", "#target"].map((field) => $(field).value);
    const view = { window, opacity, target, hidden: [...hidden], crosshair: viewer.crosshair };
    localStorage.setItem(`scans/${scan.id}`, JSON.stringify(view));
  }
  scan = null;
  showWork(false);
}

/** @param {boolean} open */
function showWork(open) {
  $("#start").hidden = open;
  $("#work").hidden = $("#scan-actions").hidden = !open;
  $("#scan-name").textContent = $("#scan-size").textContent = "";
  document.title = "VISTA3D";
}

/** @param {Scan} of */
const isRunning = (of) => ["waiting", "running"].includes(of.progress?.state ?? "");
const present = () => scan?.structures.filter(({ id }) => viewer.labels.counts[id] > 0) ?? [];
const tool = () => $("[name=tool]:checked").value;
const adjust = () => viewer.adjust(WINDOWS[$("#window").value], $("#opacity").valueAsNumber);

/** @param {string} name */
function setTool(name) {
  $(`[name=tool][value=${name}]`).checked = true;
  document.body.classList.toggle("clicking", name !== "move");
}

/** @param {Scan} open @param {Change} change */
async function take(open, change) {
  // Another tab may have changed the labels too.
  if (change.since !== 0 && change.since !== open.revision) change = await changeFrom("GET", `scans/${open.id}/labels`);
  if (scan?.id !== open.id) return;
  const changed = viewer.labels.apply(change);
  scan = change.scan;
  if (scan.points) hidden.delete(scan.points.structure);
  if (scan.points && !changed) scan.warnings.push("That changed no voxel.");
  draw();
}

/** @param {string} verb @param {object} [body] */
const edit = (verb, body) => act(async (open) => take(open, await changeFrom("POST", `scans/${open.id}/${verb}`, body)));

/** Show a segmentation's progress, and then its labels. @param {Scan} polled */
async function follow(polled) {
  const { id } = polled;
  try {
    for (; scan?.id === id && isRunning(polled); polled = await json("GET", `scans/${id}`)) {
      const { done = 0, total = 0 } = polled.progress ?? {};
      showProgress(total ? done / total : 0);
      await new Promise((resolve) => setTimeout(resolve, 150));
    }
  } finally {
    showProgress(null);
  }
  if (polled.progress?.error) throw new Error(polled.progress.error);
  if (scan?.id === id) act(async (open) => take(open, await changeFrom("GET", `scans/${id}/labels`)));
}

/** @param {number | null} share */
function showProgress(share) {
  $("#segment").hidden = share !== null;
  $("#running").hidden = share === null;
  $("#running progress").setAttribute("value", String(share));
  $("#running span").textContent = share ? `${Math.round(100 * share)}%` : "Waiting";
}

function draw() {
  if (!scan) return;
  const [a, b, c] = [0, 1, 2].map((axis) => scan?.affine.map((row) => row[axis]) ?? []);
  const volume = [0, 1, 2].reduce((sum, n) => sum + a[n] * (b[(n + 1) % 3] * c[(n + 2) % 3] - b[(n + 2) % 3] * c[(n + 1) % 3]), 0);
  const spacing = [a, b, c].map((step) => Number(Math.hypot(...step).toFixed(2)));
  const shown = present().filter(({ id }) => !hidden.has(id));
  document.title = `${scan.name} · VISTA3D`;
  $("#scan-name").textContent = scan.name;
  $("#scan-size").textContent = `${scan.shape?.join(" × ")} voxels of ${spacing.join(" × ")} mm`;
  $("#warnings").replaceChildren(...scan.warnings.map((warning) => make("li", {}, warning)));
  $("#structures").replaceChildren(...present().map((structure) => row(structure, Math.abs(volume) / 1000)));
  $("#count").textContent = present().length ? String(present().length) : "";
  $("#toggle-all").textContent = shown.length ? "Hide all" : "Show all";
  $("#toggle-all").hidden = !($("#no-structures").hidden = present().length > 0);
  $("#solid p").hidden = shown.length > 0;
  $("#undo").disabled = !scan.can_undo;
  $("#redo").disabled = !scan.can_redo;
  markTarget();
  viewer.points = scan.points;
  viewer.paint(shown);
}

function markTarget() {
  const target = $("#target").value.trim().toLowerCase();
  present().forEach(({ name }, index) => $("#structures").children[index].classList.toggle("selected", name.toLowerCase() === target));
}

/** @param {Structure} structure @param {number} voxelMl */
function row({ id, name, colour }, voxelMl) {
  const ml = viewer.labels.counts[id] * voxelMl;
  const box = make("input", { type: "checkbox", checked: !hidden.has(id), ariaLabel: `Show ${name}`, title: "Hide or show" });
  box.style.accentColor = `rgb(${colour})`;
  box.onchange = () => {
    if (!hidden.delete(id)) hidden.add(id);
    draw();
    $(`#structures li:nth-child(${present().findIndex((other) => other.id === id) + 1}) input`).focus();
  };
  const jump = make("button", { title: `Go to ${name}, and correct it` }, ...pair(name, `${ml.toFixed(ml < 1 ? 2 : 1)} mL`));
  jump.onclick = () => {
    $("#target").value = name;
    markTarget();
    viewer.crosshair = viewer.labels.middle(id) ?? viewer.crosshair;
  };
  return make("li", {}, box, jump);
}

/** @param {Triple | null} voxel */
function showReadout(voxel) {
  const id = voxel && viewer.labels.values[viewer.labels.offset(voxel)];
  const name = scan?.structures.find((structure) => structure.id === id)?.name ?? "no label";
  $("#readout").textContent = voxel && `${name} · ${Math.round(viewer.valueAt(voxel))} HU · voxel ${voxel.join(", ")}`;
}

/** @param {MouseEvent} event */
function clickOnPlane(event) {
  const [point, structure] = [viewer.voxelAt(event), $("#target").value.trim()];
  if (tool() === "move" || !point) return;
  if (structure) return edit("clicks", { structure, point, inside: tool() === "inside" });
  showError("First choose a structure in the list, or type a name for a new one.");
  $("#target").focus();
}

/** @param {KeyboardEvent} event */
function shortcut(event) {
  const typing = event.target instanceof HTMLElement && event.target.matches("#search, #target");
  if (typing && event.key === "Escape") /** @type {HTMLElement} */ (event.target).blur();
  if (typing || !scan || event.altKey || $("dialog[open]")) return;
  const press = (/** @type {string} */ button) => () => $(button).hidden || $(button).click();
  /** @type {Record<string, () => unknown>} */
  const keys = event.ctrlKey || event.metaKey ? { z: press(event.shiftKey ? "#redo" : "#undo"), y: press("#redo") } : {
    "/": () => $("#search").focus(),
    n: () => Object.assign($("#target"), { value: "" }).focus(),
    s: press("#segment"),
    h: press("#toggle-all"),
    d: press("#show-downloads"),
    ...Object.fromEntries(["move", "inside", "outside"].map((name) => [name[0], () => setTool(name)])),
    ...Object.fromEntries(Object.entries({ "+": 1.25, "=": 1.25, "-": 0.8, 0: 0 }).map(([key, by]) => [key, () => viewer.zoom(by)])),
    ...Object.fromEntries(Object.keys(WINDOWS).map((name, index) => [index + 1, () => (($("#window").value = name), adjust())])),
  };
  if (!(event.key.toLowerCase() in keys)) return;
  event.preventDefault();
  event.stopPropagation(); // NiiVue has keys of its own.
  keys[event.key.toLowerCase()]();
}

/** @param {Info} info @param {(id: string) => void} deleted */
export function setUpWork(info, deleted) {
  $("#correct").hidden = !info.clicks;
  $("#targets").replaceChildren(...info.classes.map(({ name }) => make("option", { value: name })));
  $("#window").replaceChildren(...Object.keys(WINDOWS).map((name) => make("option", {}, name)));
  $("#window").value = info.demo ? "Wide" : "Soft tissue";
  $("#window").onchange = $("#opacity").oninput = adjust;
  $(".tools").onchange = () => setTool(tool());
  $("#target").oninput = markTarget;
  $("#target").onkeydown = ({ key }) => key !== "Enter" || (setTool("inside"), $("#target").blur());
  $("#planes canvas").onclick = clickOnPlane;
  $("#planes canvas").onpointermove = (event) => scan && showReadout(viewer.voxelAt(event));
  $("#planes canvas").onpointerleave = () => showReadout(null);
  $("#undo").onclick = () => edit("undo");
  $("#redo").onclick = () => edit("redo");
  $("#cancel").onclick = () => act((open) => request("DELETE", `scans/${open.id}/segmentation`));
  $("#segment").onclick = () => act(async (open) => {
    const classes = chosen.size ? [...chosen] : null;
    follow(await json("POST", `scans/${open.id}/segmentation`, { classes })).catch(showError);
  });
  $("#toggle-all").onclick = () => {
    hidden = new Set(present().some(({ id }) => !hidden.has(id)) ? present().map(({ id }) => id) : []);
    draw();
  };
  $("#show-downloads").onclick = async () => {
    const kinds = info.outputs.filter((kind) => scan?.dicom || !["dicom_seg", "rtstruct"].includes(kind));
    const kind = await ask("#downloads", kinds.map((name) => [name, ...(OUTPUTS[name] ?? [name, ""])]));
    if (!kind) return;
    act(async (open) => {
      const warnings = await download(`scans/${open.id}/download?outputs=${kind}`);
      $("#warnings").append(...warnings.map((warning) => make("li", {}, warning)));
    });
  };
  $("#delete").onclick = async () => {
    if (!(await ask("#confirm"))) return;
    act(async (open) => {
      await request("DELETE", `scans/${open.id}`);
      closeScan();
      deleted(open.id);
    });
  };
  addEventListener("keydown", shortcut, true);
}
