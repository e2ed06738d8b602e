/** The window, which maps the scan's values to greys. Its menu and fields always show the one in use. */

import { $, make } from "./dom.js";
import { viewer } from "./state.js";

/** @typedef {{level: number, width: number}} Window */

/** @type {Record<string, Window>} */
const FIXED = {
  "Soft tissue": { level: 40, width: 400 },
  Wide: { level: 200, width: 1000 },
  Lung: { level: -600, width: 1500 },
  Bone: { level: 400, width: 1800 },
};
export const PRESETS = [...Object.keys(FIXED), "Automatic"];
const CUSTOM = "Custom";
const PIXELS_PER_WIDTH = 400; // A drag of this length moves the level by one window width.

/** @param {number} value */
const rounded = (value) => Number(value.toPrecision(Math.abs(value) < 100 ? 2 : Math.ceil(Math.log10(Math.abs(value) + 1))));

/** @param {string} name a preset, or "Custom" @param {Window} [custom] */
export function setWindow(name, custom = viewer.window) {
  let { level, width } = FIXED[name] ?? custom;
  if (name === "Automatic") {
    const [low, high] = viewer.volume.robustRange();
    level = (low + high) / 2;
    width = high - low;
  }
  viewer.window = { level: rounded(level), width: width > 0 ? rounded(width) : 1 };
  $("#window").value = name;
  $("#level").valueAsNumber = viewer.window.level;
  $("#width").valueAsNumber = viewer.window.width;
  viewer.redraw();
}

/** Dragging right widens the window, and down raises its level. @param {Window} from @param {number} right @param {number} down */
export function dragWindow({ level, width }, right, down) {
  setWindow(CUSTOM, { level: level + (down * width) / PIXELS_PER_WIDTH, width: width * Math.exp(right / PIXELS_PER_WIDTH) });
}

export function setUpContrast() {
  $("#window").append(...PRESETS.map((name) => make("option", {}, name)), make("option", { hidden: true }, CUSTOM));
  $("#window").onchange = () => setWindow($("#window").value);
  for (const field of /** @type {const} */ (["level", "width"])) {
    $(`#${field}`).onchange = () => {
      const value = $(`#${field}`).valueAsNumber;
      setWindow(CUSTOM, { ...viewer.window, [field]: Number.isFinite(value) ? value : viewer.window[field] });
    };
  }
  $("#opacity").oninput = () => {
    viewer.opacity = $("#opacity").valueAsNumber;
    viewer.redraw();
  };
}
