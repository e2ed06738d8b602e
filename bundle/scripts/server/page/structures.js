/** The list of structures, and the dialog that renames, recolours, cleans or deletes one. */

import { $, ask, make, pair } from "./dom.js";
import { showSolid } from "./solid.js";
import { act, drawOverlays, maskOf, named, present, shown, state, targetName, viewer, warn } from "./state.js";

/** @import {Structure} from "./api.js" */

/** The number of voxels of each structure in the list, by name. @type {Map<string, number>} */
let listed = new Map();

/** Bring the list, the planes and the 3D view up to date. */
export function showStructures() {
  const structures = present();
  const focused = document.activeElement?.closest("#structures [id]")?.id;
  $("#structures").replaceChildren(...structures.map(row));
  if (focused) document.getElementById(focused)?.focus();
  $("#count").textContent = structures.length ? String(structures.length) : "";
  $("#no-structures").hidden = structures.length > 0;
  $("#toggle-all").hidden = !structures.length;
  $("#toggle-all").textContent = shown().length ? "Hide all" : "Show all";
  followRename();
  markTarget();
  drawOverlays();
  showSolid(viewer.volume, shown().map(({ id, colour }) => ({ colour, mask: maskOf(id) })));
}

/** Keep working on a structure that has been renamed: here, in another tab, or by undo. Its id may have changed too. */
function followRename() {
  const before = listed;
  listed = new Map(present().map(({ id, name }) => [name, maskOf(id).count]));
  const oldName = [...before.keys()].find((name) => name.toLowerCase() === targetName().toLowerCase());
  if (oldName === undefined || listed.has(oldName)) return;
  const newNames = [...listed.keys()].filter((name) => !before.has(name));
  if (newNames.length === 1 && listed.get(newNames[0]) === before.get(oldName)) $("#target").value = newNames[0];
}

/** Highlight the row of the structure to work on. */
function markTarget() {
  const target = named(targetName());
  present().forEach((structure, index) => $("#structures").children[index].classList.toggle("selected", structure === target));
}

/** A structure's row in the list. @param {Structure} structure */
function row(structure) {
  const { id, name, colour, corrected } = structure;
  const box = make("input", { id: `show-${id}`, type: "checkbox", checked: !state.hidden.has(id) });
  Object.assign(box, { ariaLabel: `Show ${name}`, title: "Hide or show" });
  box.style.accentColor = `rgb(${colour})`;
  box.onchange = () => {
    if (box.checked) state.hidden.delete(id);
    else state.hidden.add(id);
    showStructures();
  };
  const ml = maskOf(id).count * viewer.volume.voxelMl;
  const jump = make("button", { id: `jump-${id}`, className: "jump", title: `Go to ${name}, and work on it` });
  jump.append(...pair(name, `${ml.toFixed(ml < 1 ? 2 : 1)} mL`));
  jump.classList.toggle("corrected", corrected);
  jump.onclick = () => {
    $("#target").value = name;
    state.hidden.delete(id);
    viewer.jumpTo(maskOf(id).middle() ?? viewer.crosshair);
    showStructures();
  };
  const more = make("button", { id: `more-${id}`, className: "more", ariaLabel: `Edit ${name}`, title: "Rename, recolour, delete…" }, "⋯");
  more.onclick = () => editStructure(structure);
  return make("li", {}, box, jump, more);
}

/** Ask what to do with a structure, and do it. @param {Structure} structure */
async function editStructure({ id, name, colour }) {
  const generation = state.session?.generation;
  const hex = `#${colour.map((channel) => channel.toString(16).padStart(2, "0")).join("")}`;
  $("#structure-name").value = name;
  $("#structure-colour").value = hex;
  const choice = await ask("#structure", { subject: name });
  const route = `structures/${id}`;
  if (choice === "only") {
    state.hidden = new Set(present().map((other) => other.id).filter((other) => other !== id));
    showStructures();
  } else if (choice === "delete") {
    act((session) => session.edit("DELETE", route, undefined, generation));
  } else if (choice === "largest") {
    act(async (session) => {
      const changed = await session.edit("POST", `${route}/largest-piece`, undefined, generation);
      if (!changed) warn(`${name} is in one piece.`);
    });
  } else if (choice === "save") {
    const newName = $("#structure-name").value;
    const newHex = $("#structure-colour").value;
    const newColour = newHex === hex ? null : [1, 3, 5].map((at) => parseInt(newHex.slice(at, at + 2), 16));
    act((session) => session.edit("PATCH", route, { name: newName, colour: newColour }, generation));
  }
}

export function setUpStructures() {
  $("#target").oninput = markTarget;
  $("#toggle-all").onclick = () => {
    state.hidden = new Set(shown().length ? present().map(({ id }) => id) : []);
    showStructures();
  };
}
