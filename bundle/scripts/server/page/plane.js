/** One of the three planes: a slice of the scan with its structures, its slider and its side letters. */

import { make } from "./dom.js";

/** @import {Triple} from "./api.js" */
/** @import {Viewer} from "./viewer.js" */

/** As radiologists look. Each direction is one of right (0), anterior (1) and superior (2); the screen runs against it. */
export const PLANES = [
  { name: "Axial", across: 0, down: 1 },
  { name: "Coronal", across: 0, down: 2 },
  { name: "Sagittal", across: 1, down: 2 },
];
export const SIDE_LETTERS = ["RL", "AP", "SI"];
const MARGIN = 22; // CSS pixels around a fitted slice, for the letters.
const CROSSHAIR_GAP = 14;
const POINT_COLOURS = { inside: "#4be08a", outside: "#ff5d5d" };

export class Plane {
  /** The place in the middle of the canvas, in voxel indices. @type {number[]} */
  centre = [0, 0, 0];
  canvas = make("canvas", { tabIndex: 0 });
  slider = make("input", { type: "range", min: "0" });
  #position = make("span", { className: "quiet" });
  #brush = make("div", { className: "brush", hidden: true });
  #slice = document.createElement("canvas");
  #directions;
  #viewer;

  /** @param {Viewer} viewer @param {typeof PLANES[0]} layout */
  constructor(viewer, { name, across, down }) {
    this.#viewer = viewer;
    this.#directions = [across, down, 3 - across - down];
    this.canvas.ariaLabel = `${name} plane`;
    this.slider.ariaLabel = `${name} slice`;
    this.slider.oninput = () => this.step(this.slider.valueAsNumber - this.#sliceFromStart);
    const letters = [...SIDE_LETTERS[across], ...SIDE_LETTERS[down]].map((letter, index) =>
      make("span", { className: `letter ${["left", "right", "top", "bottom"][index]}` }, letter));
    const picture = make("div", { className: "picture" }, this.canvas, this.#brush, ...letters);
    const strip = make("div", { className: "strip" }, make("b", {}, name), this.slider, this.#position);
    this.element = make("div", { className: "view", id: name.toLowerCase() }, picture, strip);
    new ResizeObserver(() => viewer.redraw()).observe(picture);
  }

  /** The array axes that run across the screen, down it, and through it, with their signs in RAS. */
  get axes() {
    return this.#directions.map((direction) => this.#viewer.volume.ras[direction]);
  }

  /** CSS pixels for a millimetre. */
  get scale() {
    const { shape, spacing } = this.#viewer.volume;
    const fits = this.#size.map((pixels, index) => {
      const { axis } = this.axes[index];
      return Math.max(pixels - 2 * MARGIN, 1) / (shape[axis] * spacing[axis]);
    });
    return Math.min(...fits) * this.#viewer.zoom;
  }

  /** The place under a pixel, in fractional voxel indices. @param {number[]} pixel x and y on the canvas */
  placeAt(pixel) {
    const place = /** @type {Triple} */ ([...this.#viewer.crosshair]);
    this.#pixelsPerVoxel.forEach((step, index) => {
      const { axis } = this.axes[index];
      place[axis] = this.centre[axis] + (pixel[index] - this.#size[index] / 2) / step;
    });
    return place;
  }

  /** The canvas pixel at which a place is drawn. @param {number[]} place */
  pixelOf(place) {
    return this.#pixelsPerVoxel.map((step, index) => {
      const { axis } = this.axes[index];
      return this.#size[index] / 2 + (place[axis] - this.centre[axis]) * step;
    });
  }

  /** Move the picture by so many pixels. @param {number} right @param {number} down */
  pan(right, down) {
    this.centre = this.placeAt([this.#size[0] / 2 - right, this.#size[1] / 2 - down]);
    this.#viewer.redraw();
  }

  /** Pan to the crosshair if it is out of sight. */
  reveal() {
    const pixel = this.pixelOf(this.#viewer.crosshair);
    if (pixel.some((at, index) => at < 0 || at > this.#size[index])) this.centre = [...this.#viewer.crosshair];
  }

  /** Go so many slices towards the right, the front or the head. @param {number} slices */
  step(slices) {
    this.moveCrosshair([0, 0, -slices]);
  }

  /** @param {Triple} voxels to the right of the screen, down it, and into it */
  moveCrosshair(voxels) {
    const place = [...this.#viewer.crosshair];
    this.axes.forEach(({ axis, sign }, index) => (place[axis] -= sign * voxels[index]));
    this.#viewer.moveCrosshair(place);
  }

  /** Show the brush's outline, or hide it. @param {number[] | null} pixel @param {number} diameter in mm */
  showBrush(pixel, diameter) {
    this.#brush.hidden = !pixel;
    if (!pixel) return;
    const size = `${diameter * this.scale}px`;
    Object.assign(this.#brush.style, { left: `${pixel[0]}px`, top: `${pixel[1]}px`, width: size, height: size });
  }

  draw() {
    const { volume, crosshair, opacity } = this.#viewer;
    const [width, height] = this.#size;
    this.canvas.width = Math.round(width * devicePixelRatio); // This clears it too.
    this.canvas.height = Math.round(height * devicePixelRatio);
    const context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
    context.scale(devicePixelRatio, devicePixelRatio);

    const topmost = this.#topmost();
    const [left, top] = this.pixelOf([-0.5, -0.5, -0.5]);
    const [stepX, stepY] = this.#pixelsPerVoxel;
    const toPixels = new DOMMatrix([stepX, 0, 0, stepY, left, top]);
    context.save();
    context.transform(stepX, 0, 0, stepY, left, top);
    context.imageSmoothingEnabled = Math.min(Math.abs(stepX), Math.abs(stepY)) * devicePixelRatio < 1;
    context.drawImage(this.#paintSlice(topmost), 0, 0);
    context.restore();
    if (opacity) this.#drawOutlines(context, topmost, toPixels);
    this.#drawMarks(context);

    const { axis } = this.axes[2];
    this.slider.max = String(volume.shape[axis] - 1);
    this.slider.value = String(this.#sliceFromStart);
    this.#position.textContent = `${crosshair[axis] + 1} of ${volume.shape[axis]}`;
  }

  get #size() {
    return [this.canvas.clientWidth, this.canvas.clientHeight];
  }

  /** Across and down. Negative where the index falls that way. */
  get #pixelsPerVoxel() {
    const { scale } = this;
    return this.axes.slice(0, 2).map(({ axis, sign }) => -sign * this.#viewer.volume.spacing[axis] * scale);
  }

  /** The slice's number from the left, the back or the feet. */
  get #sliceFromStart() {
    const { axis, sign } = this.axes[2];
    const index = this.#viewer.crosshair[axis];
    return sign > 0 ? index : this.#viewer.volume.shape[axis] - 1 - index;
  }

  /** For each voxel of the slice, its topmost structure's place in the viewer's `overlays`, or -1. */
  #topmost() {
    const { volume, crosshair, overlays } = this.#viewer;
    const [across, down, normal] = this.axes.map(({ axis }) => axis);
    const width = volume.shape[across];
    const topmost = new Int32Array(width * volume.shape[down]).fill(-1);
    overlays.forEach(({ mask }, index) => {
      mask.eachInSlice(across, down, crosshair[normal], (u, v) => (topmost[u + v * width] = index));
    });
    return topmost;
  }

  /** A canvas with one pixel for each voxel of the slice. @param {Int32Array} topmost */
  #paintSlice(topmost) {
    const { volume, crosshair, overlays, opacity, window } = this.#viewer;
    const { values, strides, shape } = volume;
    const [across, down, normal] = this.axes.map(({ axis }) => axis);
    const image = new ImageData(shape[across], shape[down]);
    const { data, width, height } = image;
    const black = window.level - window.width / 2;
    const gain = 255 / window.width;
    for (let v = 0, at = 0; v < height; v++) {
      const row = crosshair[normal] * strides[normal] + v * strides[down];
      for (let u = 0; u < width; u++, at++) {
        const grey = Math.min(Math.max((values[row + u * strides[across]] - black) * gain, 0), 255);
        const colour = topmost[at] < 0 ? null : overlays[topmost[at]].colour;
        for (let channel = 0; channel < 3; channel++) {
          data[4 * at + channel] = colour ? grey + opacity * (colour[channel] - grey) : grey;
        }
        data[4 * at + 3] = 255;
      }
    }
    Object.assign(this.#slice, { width, height }).getContext("2d")?.putImageData(image, 0, 0);
    return this.#slice;
  }

  /** @param {CanvasRenderingContext2D} context @param {Int32Array} topmost @param {DOMMatrix} toPixels */
  #drawOutlines(context, topmost, toPixels) {
    const { overlays } = this.#viewer;
    const { width, height } = this.#slice;
    const outlines = overlays.map(() => new Path2D());
    const structureAt = (/** @type {number} */ u, /** @type {number} */ v) =>
      (u < 0 || v < 0 || u === width || v === height ? -1 : topmost[u + v * width]);
    for (let v = 0; v <= height; v++) {
      for (let u = 0; u <= width; u++) {
        const here = structureAt(u, v);
        const before = structureAt(u - 1, v);
        const above = structureAt(u, v - 1);
        if (here !== before) outlines[Math.max(here, before)].rect(u, v, 0, 1);
        if (here !== above) outlines[Math.max(here, above)].rect(u, v, 1, 0);
      }
    }
    outlines.forEach((outline, index) => {
      const placed = new Path2D();
      placed.addPath(outline, toPixels);
      context.strokeStyle = `rgb(${overlays[index].colour})`;
      context.stroke(placed);
    });
  }

  /** The crosshair, and a dot for each clicked point in this slice. @param {CanvasRenderingContext2D} context */
  #drawMarks(context) {
    const { crosshair, points } = this.#viewer;
    const [x, y] = this.pixelOf(crosshair).map(Math.round);
    const [width, height] = this.#size;
    context.fillStyle = "#5cc8a8a0";
    context.fillRect(x - CROSSHAIR_GAP, y, -width * this.#viewer.zoom, 1);
    context.fillRect(x + CROSSHAIR_GAP, y, width * this.#viewer.zoom, 1);
    context.fillRect(x, y - CROSSHAIR_GAP, 1, -height * this.#viewer.zoom);
    context.fillRect(x, y + CROSSHAIR_GAP, 1, height * this.#viewer.zoom);

    const { axis } = this.axes[2];
    context.strokeStyle = "#fff";
    context.lineWidth = 1.5;
    for (const side of /** @type {const} */ (["inside", "outside"])) {
      for (const point of points?.[side] ?? []) {
        if (Math.round(point[axis]) !== crosshair[axis]) continue;
        const [left, top] = this.pixelOf(point);
        context.fillStyle = POINT_COLOURS[side];
        context.beginPath();
        context.arc(left, top, 4.5, 0, 2 * Math.PI);
        context.fill();
        context.stroke();
      }
    }
  }
}
