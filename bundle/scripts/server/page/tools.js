/** What the pointer and the wheel do in a plane: move, window, click, brush and erase. */

import { dragWindow } from "./contrast.js";
import { $, showError } from "./dom.js";
import { act, drawOverlays, maskOf, named, present, state, targetName, viewer, warn } from "./state.js";
import { Stroke } from "./stroke.js";
import { showStructures } from "./structures.js";

/** @import {Info, Triple} from "./api.js" */
/** @import {Plane} from "./plane.js" */
/** @typedef {{move?: (pixel: number[]) => void, end?: () => void, cancel?: () => void}} Gesture */

const DRAG_PIXELS = 4; // A press that moves further is no click.
const DOUBLE_CLICK_MS = 500;
const WHEEL_NOTCH = 40; // A touchpad sends many smaller steps, which add up.

let tool = "move";
/** @type {{plane: Plane, pixel: number[]} | null} */
let hover = null;
let lastClick = { time: -Infinity, pixel: [0, 0], tool };

const isBrush = () => tool === "brush" || tool === "eraser";
/** @param {MouseEvent} event */
const pixelOf = (event) => [event.offsetX, event.offsetY];
/** @param {number[]} a @param {number[]} b */
const isNear = (a, b) => Math.hypot(a[0] - b[0], a[1] - b[1]) <= DRAG_PIXELS;

/** @param {string} name */
export function setTool(name) {
  if ($(`#tools [value=${name}]`).hidden) return;
  tool = name;
  for (const button of $("#tools").querySelectorAll("button")) button.ariaPressed = String(button.value === name);
  $("#views").dataset.tool = name;
  $("#brush").hidden = !isBrush();
  showBrush();
}

/** @param {number} steps */
export function resizeBrush(steps) {
  $("#brush-size").stepUp(steps);
  showBrush();
}

/** Use the tool at the crosshair, for the keyboard. */
export function applyTool() {
  if (isBrush()) startStroke(viewer.active, viewer.crosshair).end?.();
  else if (tool === "inside" || tool === "outside") placePoint(viewer.crosshair);
}

/** Read out the crosshair's voxel, until the pointer next moves. */
export function forgetPointer() {
  hover = null;
}

function showBrush() {
  const diameter = $("#brush-size").valueAsNumber;
  $("#brush-mm").textContent = `${diameter} mm`;
  for (const plane of viewer.planes) plane.showBrush(isBrush() && hover?.plane === plane ? hover.pixel : null, diameter);
}

/** Show the structures and the value under the pointer, or else at the crosshair. */
function showReadout() {
  const pointed = hover?.plane.placeAt(hover.pixel).map(Math.round);
  const voxel = pointed && viewer.volume.contains(pointed) ? /** @type {Triple} */ (pointed) : viewer.crosshair;
  const here = present().filter(({ id }) => maskOf(id).has(voxel)).sort((a, b) => b.level - a.level);
  const names = here.map(({ name }) => name).join(" in ") || "no label";
  $("#readout").textContent = `${names} · ${Math.round(viewer.volume.valueAt(voxel))} HU · voxel ${voxel.join(", ")}`;
}

/** The id of the structure to work on, which is then shown, or its name if it is new. */
function takeTarget() {
  const name = targetName();
  if (!name) {
    showError("First choose a structure in the list, or type a name for a new one.");
    $("#target").focus();
    return null;
  }
  const id = named(name)?.id;
  if (id !== undefined && state.hidden.delete(id)) showStructures();
  return id ?? name;
}

/** Send the model one point on the structure to work on. @param {Triple} point */
function placePoint(point) {
  if (takeTarget() === null) return;
  const body = { structure: targetName(), point, inside: tool === "inside" };
  act(async (session) => {
    const changed = await session.edit("POST", "clicks", body);
    if (!changed) return warn("That changed no voxel. Try another point, or the brush.");
    // The server may know the name by another spelling.
    const clicked = session.scan.structures.find(({ id }) => id === session.scan.points?.structure);
    if (clicked && targetName() === body.structure && clicked.name !== body.structure) {
      $("#target").value = clicked.name;
      state.hidden.delete(clicked.id);
      showStructures();
    }
  });
}

/** Begin to paint or erase. The stroke shows at once, and is sent when it ends. @param {Plane} plane @param {Triple} place @returns {Gesture} */
function startStroke(plane, place) {
  const structure = takeTarget();
  if (structure === null) return {};
  const limits = /** @type {[number, number]} */ ([$("#hu-low").valueAsNumber, $("#hu-high").valueAsNumber]);
  const limited = $("#hu-only").checked;
  if (limited && !(limits[0] <= limits[1])) {
    showError("Give the range of HU as two numbers, the lower first.");
    return {};
  }
  const erase = tool === "eraser";
  const normal = plane.axes[2].axis;
  const axis = $("#brush-3d").checked ? null : normal;
  const brush = { radius_mm: $("#brush-size").valueAsNumber / 2, axis, erase, hu: limited ? limits : null };
  const name = targetName();
  const own = named(name);
  const sameLayer = erase ? [] : present().filter((other) => other !== own && other.level === own?.level);
  const stroke = new Stroke(viewer.volume, structure, brush, sameLayer.map(({ id }) => maskOf(id)));
  const generation = state.session?.generation;

  /** @param {Triple} to */
  function extend(to) {
    stroke.extend(to);
    drawOverlays();
  }
  function forget() {
    state.strokes.delete(stroke);
    drawOverlays();
  }
  state.strokes.add(stroke);
  extend(place);
  return {
    move: (pixel) => {
      const to = plane.placeAt(pixel);
      to[normal] = place[normal]; // The wheel may have turned meanwhile.
      extend(to);
    },
    cancel: forget,
    end: () => act(async (session) => {
      const body = { structure: name, points: stroke.points, ...brush };
      const changed = await session.edit("POST", "strokes", body, generation).finally(forget);
      if (changed) return;
      const range = limited ? `, and voxels outside ${limits[0]} to ${limits[1]} HU` : "";
      warn(`That changed no voxel. The ${erase ? "eraser" : "brush"} passes over other structures${range}.`);
    }),
  };
}

/** A point for the model, unless the press turns into a drag or repeats a click. @param {Plane} plane @param {number[]} start @returns {Gesture} */
function startClick(plane, start) {
  let dragged = false;
  return {
    move: (pixel) => (dragged ||= !isNear(pixel, start)),
    end: () => {
      const now = performance.now();
      const repeats = now - lastClick.time < DOUBLE_CLICK_MS && isNear(start, lastClick.pixel) && tool === lastClick.tool;
      const voxel = /** @type {Triple} */ (plane.placeAt(start).map(Math.round));
      if (dragged || repeats || !viewer.volume.contains(voxel)) return;
      lastClick = { time: now, pixel: start, tool };
      viewer.moveCrosshair(voxel, plane);
      placePoint(voxel);
    },
  };
}

/** Begin whatever the pressed button and the tool call for. @param {Plane} plane @param {PointerEvent} event @returns {Gesture} */
function startGesture(plane, event) {
  const start = pixelOf(event);
  if (event.button !== 0) {
    let last = start;
    return {
      move: (pixel) => {
        plane.pan(pixel[0] - last[0], pixel[1] - last[1]);
        last = pixel;
      },
    };
  }
  if (tool === "window" || event.shiftKey) {
    const from = viewer.window;
    return { move: (pixel) => dragWindow(from, pixel[0] - start[0], pixel[1] - start[1]) };
  }
  if (isBrush()) return startStroke(plane, plane.placeAt(start));
  if (tool !== "move") return startClick(plane, start);
  viewer.moveCrosshair(plane.placeAt(start), plane);
  return { move: (pixel) => viewer.moveCrosshair(plane.placeAt(pixel), plane) };
}

/** @param {Plane} plane */
function listenTo(plane) {
  const { canvas } = plane;
  /** @type {Gesture | null} */
  let gesture = null;
  let turned = 0;
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onfocus = () => (viewer.active = plane);
  canvas.onpointerdown = (event) => {
    if (gesture || !state.session) return;
    canvas.setPointerCapture(event.pointerId);
    gesture = startGesture(plane, event);
  };
  canvas.onpointermove = (event) => {
    if (!state.session) return;
    viewer.active = plane;
    hover = { plane, pixel: pixelOf(event) };
    gesture?.move?.(hover.pixel);
    showBrush();
    showReadout();
  };
  canvas.onpointerup = () => {
    gesture?.end?.();
    gesture = null;
  };
  canvas.onlostpointercapture = () => {
    gesture?.cancel?.();
    gesture = null;
  };
  canvas.onpointerleave = () => {
    hover = null;
    showBrush();
    viewer.redraw();
  };
  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    const pixels = event.deltaY * (event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : WHEEL_NOTCH);
    if (event.ctrlKey || event.metaKey) return viewer.zoomBy(Math.exp(-pixels / 400), plane.placeAt(pixelOf(event)));
    turned += pixels;
    if (Math.abs(turned) < WHEEL_NOTCH) return;
    plane.step(-Math.sign(turned));
    turned = 0;
  }, { passive: false });
}

/** @param {Info} info */
export function setUpTools(info) {
  for (const name of ["inside", "outside"]) $(`#tools [value=${name}]`).hidden = !info.clicks;
  for (const button of $("#tools").querySelectorAll("button")) button.onclick = () => setTool(button.value);
  $("#brush-size").oninput = showBrush;
  $("#target").onkeydown = (event) => {
    if (event.key !== "Enter") return;
    if (!isBrush()) setTool(info.clicks ? "inside" : "brush");
    viewer.active.canvas.focus();
  };
  viewer.planes.forEach(listenTo);
  viewer.onDrawn = () => {
    showBrush();
    showReadout();
  };
}
