/** A scan's voxels, and how its array lies in the patient. */

/** @import {Triple} from "./api.js" */

/** Byte offsets of a NIfTI-1 header's fields. */
export const NIFTI = { dim: 40, intent: 68, datatype: 70, bitpix: 72, pixdim: 76, sform: 280, voxels: 352 };
/** @type {Record<number, new (buffer: ArrayBuffer, offset: number) => ArrayLike<number>>} */
const ARRAYS_BY_DATATYPE = {
  2: Uint8Array, 4: Int16Array, 8: Int32Array, 16: Float32Array, 64: Float64Array,
  256: Int8Array, 512: Uint16Array, 768: Uint32Array,
};
const PERMUTATIONS = [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]];

export class Volume {
  /** @param {ArrayBuffer} file uncompressed NIfTI-1 @param {Triple} shape @param {number[][]} affine to RAS mm */
  constructor(file, shape, affine) {
    this.header = file.slice(0, NIFTI.voxels);
    this.values = new ARRAYS_BY_DATATYPE[new DataView(file).getInt16(NIFTI.datatype, true)](file, NIFTI.voxels);
    this.shape = shape;
    this.strides = [1, shape[0], shape[0] * shape[1]];

    /** For each array axis, one voxel's step in RAS millimetres. */
    const steps = [0, 1, 2].map((axis) => affine.slice(0, 3).map((row) => row[axis]));
    this.spacing = steps.map((step) => Math.hypot(...step));
    const [a, b, c] = steps;
    const cross = [b[1] * c[2] - b[2] * c[1], b[2] * c[0] - b[0] * c[2], b[0] * c[1] - b[1] * c[0]];
    this.voxelMl = Math.abs(a[0] * cross[0] + a[1] * cross[1] + a[2] * cross[2]) / 1000;

    const alignment = (/** @type {number[]} */ axes) =>
      axes.reduce((sum, axis, side) => sum + Math.abs(steps[axis][side]) / this.spacing[axis], 0);
    const nearest = PERMUTATIONS.reduce((best, axes) => (alignment(axes) > alignment(best) ? axes : best));
    /** For right, anterior and superior: the nearest array axis, and 1 if its index rises that way, or else -1. */
    this.ras = nearest.map((axis, side) => ({ axis, sign: steps[axis][side] < 0 ? -1 : 1 }));
  }

  /** @param {Triple} voxel */
  valueAt([i, j, k]) {
    return this.values[i + j * this.strides[1] + k * this.strides[2]];
  }

  /** @param {number[]} voxel */
  contains(voxel) {
    return voxel.every((index, axis) => index >= 0 && index < this.shape[axis]);
  }

  /** The voxel nearest to a place, which may lie outside. @param {number[]} place @returns {Triple} */
  nearestVoxel(place) {
    const [i, j, k] = place.map((index, axis) => Math.min(Math.max(Math.round(index), 0), this.shape[axis] - 1));
    return [i, j, k];
  }

  /** The 2nd and 98th percentiles of a sample of the values. @returns {[number, number]} */
  robustRange() {
    const size = Math.min(this.values.length, 50_021); // A prime, so that the sample follows no row.
    const sample = new Float64Array(size).map((_, at) => this.values[Math.floor((at * this.values.length) / size)]);
    sample.sort();
    return [sample[Math.floor(0.02 * size)], sample[Math.floor(0.98 * size)]];
  }
}
