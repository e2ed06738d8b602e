/** A stroke of the brush or the eraser, drawn at once while the server works out the same voxels. */

import { Mask } from "./mask.js";

/** @import {Triple} from "./api.js" */
/** @import {Volume} from "./volume.js" */
/** @typedef {{radius_mm: number, axis: number | null, erase: boolean, hu: [number, number] | null}} Brush */

export class Stroke {
  /** In fractional voxel indices. @type {Triple[]} */
  points = [];
  mask = new Mask();
  #volume;
  #blocked;

  /**
   * @param {Volume} volume @param {number | string} structure its id, or a new name
   * @param {Brush} brush @param {Mask[]} blocked the structures that it must leave alone
   */
  constructor(volume, structure, brush, blocked) {
    this.#volume = volume;
    this.#blocked = blocked;
    this.structure = structure;
    this.brush = brush;
  }

  /** Go on in a straight line. The rule is that of the server's `editing/brush.py`. @param {Triple} place */
  extend(place) {
    const end = /** @type {Triple} */ (place.map((index) => Math.round(index * 100) / 100));
    const start = this.points.at(-1) ?? end;
    this.points.push(end);
    const { shape, spacing } = this.#volume;
    const { radius_mm: radius, axis: flatAxis } = this.brush;
    /** A brush always reaches the centre of the voxel that it is in. */
    const reach = spacing.map((mm) => Math.max(radius / mm, Math.sqrt(flatAxis === null ? 0.76 : 0.51)));
    const [is, js, ks] = [0, 1, 2].map((axis) => {
      const margin = axis === flatAxis ? 0 : reach[axis];
      const first = Math.max(Math.ceil(Math.min(start[axis], end[axis]) - margin), 0);
      const last = Math.min(Math.floor(Math.max(start[axis], end[axis]) + margin), shape[axis] - 1);
      return { first, last };
    });
    // In units of the reach, the brush is a ball of radius 1.
    const [dx, dy, dz] = end.map((index, axis) => (index - start[axis]) / reach[axis]);
    const length = dx * dx + dy * dy + dz * dz || 1;
    for (let k = ks.first; k <= ks.last; k++) {
      for (let j = js.first; j <= js.last; j++) {
        for (let i = is.first; i <= is.last; i++) {
          const x = (i - start[0]) / reach[0];
          const y = (j - start[1]) / reach[1];
          const z = (k - start[2]) / reach[2];
          const along = Math.min(Math.max((x * dx + y * dy + z * dz) / length, 0), 1);
          if ((x - along * dx) ** 2 + (y - along * dy) ** 2 + (z - along * dz) ** 2 <= 1) this.#touch([i, j, k]);
        }
      }
    }
  }

  /** A structure's mask with this stroke. @param {Mask} mask */
  appliedTo(mask) {
    return this.brush.erase ? mask.without(this.mask) : mask.union(this.mask);
  }

  /** @param {Triple} voxel */
  #touch(voxel) {
    if (this.mask.has(voxel)) return;
    const [lowest, highest] = this.brush.hu ?? [-Infinity, Infinity];
    const value = this.#volume.valueAt(voxel);
    if (value >= lowest && value <= highest && !this.#blocked.some((mask) => mask.has(voxel))) this.mask.add(voxel);
  }
}
