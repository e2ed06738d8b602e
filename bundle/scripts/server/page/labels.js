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

  /** @param {Change} change */
  async apply({ start, size, dtype, labels }) {
    const packed = new Blob([Uint8Array.from(atob(labels), (letter) => letter.charCodeAt(0))]);
    const bytes = await new Response(packed.stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
    const box = dtype === "uint8" ? new Uint8Array(bytes) : new Uint16Array(bytes);
    const { values, counts } = this;
    for (let k = 0, from = 0; k < size[2]; k++) {
      for (let j = 0; j < size[1]; j++) {
        const first = this.offset([start[0], start[1] + j, start[2] + k]);
        for (let to = first; to < first + size[0]; to++, from++) {
          if (values[to] === box[from]) continue;
          counts[values[to]]--;
          counts[(values[to] = box[from])]++;
        }
      }
    }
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
