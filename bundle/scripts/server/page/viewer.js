/** Three linked planes of a scan, and what they share: the crosshair, the zoom, the window and the overlays. */

import { Plane, PLANES } from "./plane.js";

/** @import {Points, Triple} from "./api.js" */
/** @import {Mask} from "./mask.js" */
/** @import {Volume} from "./volume.js" */
/** @typedef {{mask: Mask, colour: Triple}} Overlay */

const MOST_ZOOM = 32;

export class Viewer {
  /** @type {Triple} */
  crosshair = [0, 0, 0];
  zoom = 1;
  window = { level: 40, width: 400 };
  opacity = 0.35;
  /** From the bottom up. @type {Overlay[]} */
  overlays = [];
  /** @type {Points | null} */
  points = null;
  planes = PLANES.map((layout) => new Plane(this, layout));
  /** The plane that the keyboard acts on: the last that had the pointer or the focus. */
  active = this.planes[0];
  /** Called after each frame. */
  onDrawn = () => {};
  /** @type {Volume | null} */
  #volume = null;
  #frame = 0;

  get volume() {
    if (!this.#volume) throw new Error("No scan is open.");
    return this.#volume;
  }

  /** @param {Volume} volume @param {Triple} [crosshair] by default the middle */
  open(volume, crosshair) {
    this.#volume = volume;
    this.crosshair = volume.nearestVoxel(crosshair ?? volume.shape.map((size) => size >> 1));
    this.fit();
  }

  close() {
    this.#volume = null;
    this.overlays = [];
  }

  /** Draw at the next frame, once however often it is asked. */
  redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      if (!this.#volume) return;
      for (const plane of this.planes) plane.draw();
      this.onDrawn();
    });
  }

  /** @param {number[]} place @param {Plane} [held] a plane that must not pan, as the pointer is down on it */
  moveCrosshair(place, held) {
    this.crosshair = this.volume.nearestVoxel(place);
    for (const plane of this.planes) {
      if (plane !== held) plane.reveal();
    }
    this.redraw();
  }

  /** Move the crosshair, and bring it to the middle of zoomed planes. @param {Triple} voxel */
  jumpTo(voxel) {
    if (this.zoom > 1) this.planes.forEach((plane) => (plane.centre = [...voxel]));
    this.moveCrosshair(voxel);
  }

  /** Show the whole of each slice. */
  fit() {
    this.zoom = 1;
    for (const plane of this.planes) plane.centre = this.volume.shape.map((size) => (size - 1) / 2);
    this.redraw();
  }

  /** @param {number} factor @param {number[]} [about] the place that stays still; by default the crosshair */
  zoomBy(factor, about = this.crosshair) {
    const zoom = Math.min(this.zoom * factor, MOST_ZOOM);
    if (zoom <= 1) return this.fit();
    for (const plane of this.planes) {
      plane.centre = plane.centre.map((index, axis) => about[axis] + ((index - about[axis]) * this.zoom) / zoom);
    }
    this.zoom = zoom;
    this.redraw();
  }
}
