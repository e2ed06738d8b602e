/** The work screen's keyboard shortcuts. The dialog `#keys` lists them. */

import { PRESETS, setWindow } from "./contrast.js";
import { $ } from "./dom.js";
import { state, viewer } from "./state.js";
import { applyTool, forgetPointer, resizeBrush, setTool } from "./tools.js";

const TEXT_FIELDS = "input:not([type=checkbox], [type=range])";
const TOOL_KEYS = { m: "move", w: "window", i: "inside", o: "outside", b: "brush", e: "eraser" };
/** Right and down on the screen. @type {Record<string, [number, number]>} */
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };

/** An action that presses a button, unless it is hidden. @param {string} selector */
const press = (selector) => () => {
  if (!$(selector).hidden) $(selector).click();
};

/** @type {Record<string, () => unknown>} */
const KEYS = {
  "/": () => $("#search").focus(),
  n: () => {
    $("#target").value = "";
    $("#target").focus();
  },
  s: press("#segment"),
  h: press("#toggle-all"),
  d: press("#show-downloads"),
  "+": () => viewer.zoomBy(1.25),
  "=": () => viewer.zoomBy(1.25),
  "-": () => viewer.zoomBy(0.8),
  0: () => viewer.fit(),
  "[": () => resizeBrush(-1),
  "]": () => resizeBrush(1),
  pageup: () => viewer.active.step(10),
  pagedown: () => viewer.active.step(-10),
};
PRESETS.forEach((name, index) => (KEYS[index + 1] = () => setWindow(name)));
for (const [key, tool] of Object.entries(TOOL_KEYS)) {
  KEYS[key] = () => {
    setTool(tool);
    viewer.active.canvas.focus();
  };
}

/** What a key does, if anything. @param {KeyboardEvent} event @param {Element} target */
function actionFor(event, target) {
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) {
    if (key === "y" || (key === "z" && event.shiftKey)) return press("#redo");
    return key === "z" ? press("#undo") : undefined;
  }
  if (key === "enter" || key === " ") return target.matches("canvas, body") && !event.repeat ? applyTool : undefined;
  if (!(key in ARROWS)) return KEYS[key];
  if (target.matches("select, [type=range]")) return undefined;
  const [right, down] = ARROWS[key];
  return () => {
    forgetPointer();
    viewer.active.canvas.focus();
    if (event.shiftKey) viewer.active.moveCrosshair([right, down, 0]);
    else viewer.active.step(right - down);
  };
}

export function setUpKeys() {
  addEventListener("keydown", (event) => {
    const { target } = event;
    if (!state.session || event.altKey || $("dialog[open]") || !(target instanceof HTMLElement)) return;
    if (target.matches(TEXT_FIELDS)) {
      if (event.key === "Escape") target.blur();
      return;
    }
    const action = actionFor(event, target);
    if (!action) return;
    event.preventDefault();
    event.stopPropagation(); // NiiVue has keys of its own.
    action();
  }, true);
}
