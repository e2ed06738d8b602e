/** What the parts of the work screen share: the open scan, and how it is shown. */

import { $, forThePage, make, showError } from "./dom.js";
import { Mask } from "./mask.js";
import { Viewer } from "./viewer.js";

/** @import {Triple} from "./api.js" */
/** @import {Session} from "./session.js" */
/** @import {Stroke} from "./stroke.js" */

/** For the first stroke of a new structure, until the server has given it a colour. @type {Triple} */
const NEW_COLOUR = [255, 255, 255];

export const viewer = new Viewer();
export const state = {
  /** @type {Session | null} */
  session: null,
  /** Structure ids. @type {Set<number>} */
  hidden: new Set(),
  /** Strokes that are drawn, but that the server has not confirmed. @type {Set<Stroke>} */
  strokes: new Set(),
};

/** @param {number} id */
export const maskOf = (id) => state.session?.masks.get(id) ?? new Mask();

/** The structures that have voxels. */
export const present = () => state.session?.scan.structures.filter(({ id }) => maskOf(id).count > 0) ?? [];

/** The name in the field of the structure to work on. */
export const targetName = () => $("#target").value.trim().replace(/\s+/g, " ");

/** The scan's structure of a name, if it has one. @param {string} name */
export const named = (name) => state.session?.scan.structures.find((each) => each.name.toLowerCase() === name.toLowerCase());

/** The structures that are not hidden, from the bottom layer up. */
export const shown = () => present().filter(({ id }) => !state.hidden.has(id)).sort((a, b) => a.level - b.level);

/** Draw the shown structures in the planes, with the strokes that are under way. */
export function drawOverlays() {
  const overlays = new Map(shown().map(({ id, colour }) => [/** @type {number | string} */ (id), { colour, mask: maskOf(id) }]));
  for (const stroke of state.strokes) {
    const known = state.session?.scan.structures.find(({ id }) => id === stroke.structure);
    const { colour, mask } = overlays.get(stroke.structure) ?? { colour: known?.colour ?? NEW_COLOUR, mask: new Mask() };
    overlays.set(stroke.structure, { colour, mask: stroke.appliedTo(mask) });
  }
  viewer.overlays = [...overlays.values()];
  viewer.redraw();
}

/** Add a line under the list of structures, until the next change. @param {string} text */
export function warn(text) {
  $("#warnings").append(make("li", {}, forThePage(text)));
}

let waiting = 0;

/** Do something to the open scan, with a busy pointer meanwhile, and show its error. @param {(session: Session) => Promise<unknown>} action */
export async function act(action) {
  if (!state.session) return;
  showError(null);
  document.body.classList.toggle("waiting", ++waiting > 0);
  await action(state.session).catch(showError);
  document.body.classList.toggle("waiting", --waiting > 0);
}
