/** The Segment panel: choosing classes by search, starting a run, and its progress. */

import { request } from "./api.js";
import { $, ask, make, showError } from "./dom.js";
import { isRunning } from "./session.js";
import { act, state, warn } from "./state.js";

/** @import {Info} from "./api.js" */

/** The names of the classes and groups to segment. @type {Set<string>} */
const chosen = new Set();
/** The scan's revision while a run is under way. @type {number | null} */
let runningFrom = null;

/** Show the open scan's progress, and the error of a run that has just failed. */
export function showProgress() {
  const scan = state.session?.scan;
  const running = Boolean(scan && isRunning(scan));
  const { done = 0, total = 0, error = null } = scan?.progress ?? {};
  const share = total ? done / total : 0;
  $("#segment").hidden = running;
  $("#running").hidden = !running;
  $("#running progress").setAttribute("value", String(share));
  $("#running span").textContent = share ? `${Math.round(100 * share)}%` : "Waiting";
  $("#offline").hidden = !state.session?.offline;
  if (runningFrom !== null && error) showError(error);
  if (runningFrom === scan?.revision && scan.progress?.state === "done") warn("That segmentation changed no voxel.");
  runningFrom = scan && running ? scan.revision : null;
}

/** Start a run. Corrected structures stay as they are, unless the user agrees to replace them. @param {Info} info */
async function segment(info) {
  if (!state.session) return;
  const { scan, generation } = state.session;
  const isChosen = (/** @type {{id: number, name: string}} */ { id, name }) =>
    !chosen.size || chosen.has(name) || [...chosen].some((group) => info.groups[group]?.includes(id));
  const asked = new Set(info.classes.filter(isChosen).map(({ name }) => name));
  const corrected = scan.structures.filter(({ name, corrected }) => corrected && asked.has(name));
  const choice = corrected.length ? await ask("#replace", { subject: corrected.map(({ name }) => name).join(", ") }) : "keep";
  if (!choice) return;
  const body = { classes: chosen.size ? [...chosen] : null, replace_corrected: choice === "replace" };
  act((session) => session.segment(body, generation));
}

/** @param {Info} info */
export function setUpSegment(info) {
  const names = [...Object.keys(info.groups), ...info.classes.map(({ name }) => name)];
  const field = $("#search");

  function showFound() {
    const words = field.value.toLowerCase().split(/[\s_-]+/).filter(Boolean);
    const found = names.filter((name) => !chosen.has(name) && words.every((word) => name.toLowerCase().includes(word)));
    const rows = found.sort((a, b) => a.length - b.length).map((name) => {
      const note = name in info.groups ? ` ${info.groups[name].length} classes` : "";
      return make("button", { onclick: () => toggle(name) }, name, make("span", { className: "quiet" }, note));
    });
    const none = make("p", { className: "quiet" }, "No class has that name.");
    $("#found").replaceChildren(...(rows.length ? rows : [none]).map((row) => make("li", {}, row)));
    $("#found").hidden = !words.length; // The style sheet also hides it once the focus has left.
  }

  /** @param {string} name */
  function toggle(name) {
    if (!chosen.delete(name)) chosen.add(name);
    field.value = "";
    showFound();
    const chips = [...chosen].map((each) => make("button", { title: "Remove", onclick: () => toggle(each) }, each));
    $("#chosen").replaceChildren(...chips);
    $("#segment").textContent = chosen.size ? "Segment these" : "Segment everything";
  }

  field.oninput = showFound;
  field.onfocus = showFound;
  field.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    $(field.value.trim() ? "#found button" : "#segment")?.click();
  };
  $("#found").onmousedown = (event) => event.preventDefault(); // Safari gives a pressed button no focus.
  $("#segment").onclick = () => segment(info);
  $("#cancel").onclick = () => act((session) => request("DELETE", `${session.path}/segmentation`));
}
