/** The page's copy of a scan's labels, indexed as the scan's own array is. */

/** @import {Change, Triple} from "./api.js" */

export class Labels {
  /** @param {Triple} shape @param {Uint8Array | Uint16Array} values all 0, with the first index running fastest */
  constructor(shape, values) {
    this.shape = shape;
    this.values = values;
    /** Voxels by id. */
    this.counts = new Float64Array(512);
  }

  /** @param {Triple} voxel */
  offset([i, j, k]) {
    return i + this.shape[0] * (j + this.shape[1] * k);
  }

  /** Returns whether it changed any. @param {Change} change since revision 0, or since the one that these labels are of */
  apply({ since, lengths, values: bits }) {
    const { values, counts } = this;
    if (since === 0) for (const array of [values, counts]) array.fill(0);
    for (let run = 0, start = 0; run < bits.length; start += lengths[run++]) {
      for (let at = start, stop = bits[run] && start + lengths[run]; at < stop; at++) {
        counts[values[at]]--;
        counts[(values[at] ^= bits[run])]++;
      }
    }
    return bits.some(Boolean);
  }

  /** A voxel of a structure near its middle. @param {number} id @returns {Triple | undefined} */
  middle(id) {
    const { values, shape } = this;
    /** @type {Triple[]} */
    const sample = [];
    for (let at = 0, seen = 0, step = Math.ceil(this.counts[id] / 4000); at < values.length; at++) {
      if (values[at] !== id || seen++ % step) continue;
      sample.push([at % shape[0], Math.floor(at / shape[0]) % shape[1], Math.floor(at / shape[0] / shape[1])]);
    }
    const mean = [0, 1, 2].map((axis) => sample.reduce((sum, voxel) => sum + voxel[axis], 0) / sample.length);
    const distance = (/** @type {Triple} */ voxel) => Math.hypot(...voxel.map((index, axis) => index - mean[axis]));
    return sample.sort((a, b) => distance(a) - distance(b))[0];
  }
}
