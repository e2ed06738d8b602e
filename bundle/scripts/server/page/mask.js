/** A structure's voxels, as sparse blocks of bits. The server's `editing/mask.py` has the same layout. */

/** @import {EncodedMask, Triple} from "./api.js" */

/** A block is a cube of this many voxels a side. Its bits run along the first index fastest, lowest bit first. */
const SIDE = 32;
const BLOCK_BYTES = SIDE ** 3 / 8;
const BLOCKS_PER_AXIS = 1024;
const BIT_STRIDES = [1, SIDE, SIDE * SIDE];
const ONES_IN_BYTE = Uint8Array.from({ length: 256 }, (_, byte) => byte.toString(2).replaceAll("0", "").length);

/** @typedef {{corner: Triple, bits: Uint8Array, count: number}} Block */

/** @param {number} i @param {number} j @param {number} k */
const blockKey = (i, j, k) => (i >> 5) + BLOCKS_PER_AXIS * ((j >> 5) + BLOCKS_PER_AXIS * (k >> 5));
/** @param {number} i @param {number} j @param {number} k */
const bitIndex = (i, j, k) => (i % SIDE) + SIDE * ((j % SIDE) + SIDE * (k % SIDE));

export class Mask {
  /** @type {Map<number, Block>} */
  #blocks = new Map();

  /** @param {EncodedMask} encoded */
  static async decode({ blocks, bits }) {
    const text = atob(bits);
    const deflated = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
    const stream = new Blob([deflated]).stream().pipeThrough(new DecompressionStream("deflate"));
    const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
    const mask = new Mask();
    blocks.forEach(([i, j, k], index) => {
      mask.#put([i * SIDE, j * SIDE, k * SIDE], bytes.subarray(index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES));
    });
    return mask;
  }

  /** The number of voxels. */
  get count() {
    let count = 0;
    for (const block of this.#blocks.values()) count += block.count;
    return count;
  }

  /** @param {Triple} voxel */
  has([i, j, k]) {
    const bit = bitIndex(i, j, k);
    const bits = this.#blocks.get(blockKey(i, j, k))?.bits;
    return Boolean(bits && (bits[bit >> 3] >> (bit & 7)) & 1);
  }

  /** Add a voxel in place. Only a stroke's own mask may change, since other masks share blocks. @param {Triple} voxel */
  add([i, j, k]) {
    const key = blockKey(i, j, k);
    const corner = /** @type {Triple} */ ([i, j, k].map((index) => index - (index % SIDE)));
    const block = this.#blocks.get(key) ?? { corner, bits: new Uint8Array(BLOCK_BYTES), count: 0 };
    const bit = bitIndex(i, j, k);
    block.count += Number(!this.has([i, j, k]));
    block.bits[bit >> 3] |= 1 << (bit & 7);
    this.#blocks.set(key, block);
  }

  /** @param {Mask} other */
  xor(other) {
    return this.#combine(other, (own, given) => own ^ given);
  }

  /** @param {Mask} other */
  union(other) {
    return this.#combine(other, (own, given) => own | given);
  }

  /** @param {Mask} other */
  without(other) {
    return this.#combine(other, (own, given) => own & ~given);
  }

  /**
   * Call `visit` with the indices along `across` and `down` of each voxel in one slice.
   * @param {number} across @param {number} down @param {number} slice its index along the third axis
   * @param {(u: number, v: number) => void} visit
   */
  eachInSlice(across, down, slice, visit) {
    const normal = 3 - across - down;
    for (const { corner, bits } of this.#blocks.values()) {
      const depth = slice - corner[normal];
      if (depth < 0 || depth >= SIDE) continue;
      for (let v = 0; v < SIDE; v++) {
        for (let u = 0; u < SIDE; u++) {
          const bit = depth * BIT_STRIDES[normal] + v * BIT_STRIDES[down] + u * BIT_STRIDES[across];
          if ((bits[bit >> 3] >> (bit & 7)) & 1) visit(corner[across] + u, corner[down] + v);
        }
      }
    }
  }

  /**
   * Call `visit` with each voxel whose indices are multiples of `strides`.
   * @param {Triple} strides @param {(i: number, j: number, k: number) => void} visit
   */
  eachSampled(strides, visit) {
    for (const { corner, bits } of this.#blocks.values()) {
      const first = corner.map((index, axis) => Math.ceil(index / strides[axis]) * strides[axis]);
      for (let k = first[2]; k < corner[2] + SIDE; k += strides[2]) {
        for (let j = first[1]; j < corner[1] + SIDE; j += strides[1]) {
          for (let i = first[0]; i < corner[0] + SIDE; i += strides[0]) {
            const bit = bitIndex(i, j, k);
            if ((bits[bit >> 3] >> (bit & 7)) & 1) visit(i, j, k);
          }
        }
      }
    }
  }

  /** The mask's own voxel that lies nearest to its centre of mass. @returns {Triple | undefined} */
  middle() {
    const stride = Math.ceil(Math.cbrt(this.count / 50_000)) || 1;
    /** @type {Triple[]} */
    const sample = [];
    this.eachSampled([stride, stride, stride], (i, j, k) => sample.push([i, j, k]));
    if (!sample.length) this.eachSampled([1, 1, 1], (i, j, k) => sample.push([i, j, k])); // A sheet between samples.
    const mean = [0, 1, 2].map((axis) => sample.reduce((sum, voxel) => sum + voxel[axis], 0) / sample.length);
    const distance = (/** @type {Triple} */ [i, j, k]) => Math.hypot(i - mean[0], j - mean[1], k - mean[2]);
    return sample.reduce((best, voxel) => (distance(voxel) < distance(best) ? voxel : best), sample[0]);
  }

  /** @param {Mask} other @param {(own: number, given: number) => number} operation on bytes */
  #combine(other, operation) {
    const combined = new Mask();
    combined.#blocks = new Map(this.#blocks);
    for (const [key, { corner, bits }] of other.#blocks) {
      const own = this.#blocks.get(key)?.bits;
      combined.#put(corner, bits.map((byte, at) => operation(own?.[at] ?? 0, byte)));
    }
    return combined;
  }

  /** @param {Triple} corner @param {Uint8Array} bits */
  #put(corner, bits) {
    let count = 0;
    for (let at = 0; at < BLOCK_BYTES; at++) count += ONES_IN_BYTE[bits[at]];
    if (count) this.#blocks.set(blockKey(...corner), { corner, bits, count });
    else this.#blocks.delete(blockKey(...corner));
  }
}
