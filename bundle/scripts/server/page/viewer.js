/** NiiVue: three linked planes of the scan with its labels, and the labels alone in 3D. */

import { make } from "./dom.js";
import { Labels } from "./labels.js";
import { Niivue, NVImage } from "./niivue.js";

/** @import {Points, Structure, Triple} from "./api.js" */

const HEADER_BYTES = 352;
const SOLID_VOXELS = 160; // along an axis, at most
const PAN = 3; // of NiiVue's drag modes
const COMMON = { dragAndDropEnabled: false, loadingText: "", logLevel: /** @type {const} */ ("error"), showLegend: false, viewModeHotKey: "", clipPlaneHotKey: "" };

/** @param {ArrayBuffer} buffer */
const load = (buffer) => NVImage.loadFromUrl({ url: "image.nii", buffer, colormap: "gray" });

/**
 * An image of zeros on the grid of a NIfTI-1 header, or on every n-th voxel of it.
 * @param {ArrayBuffer} scan @param {Triple} shape @param {Triple} strides @param {number} bytes per voxel
 */
function blank(scan, shape, strides, bytes) {
  const file = new Uint8Array(HEADER_BYTES + bytes * shape[0] * shape[1] * shape[2]);
  file.set(new Uint8Array(scan, 0, HEADER_BYTES));
  const header = new DataView(file.buffer);
  // The intent, which is labels, and the type.
  for (const [at, value] of [[68, 1002], [70, bytes === 1 ? 2 : 512], [72, 8 * bytes]]) header.setInt16(at, value, true);
  strides.forEach((stride, axis) => {
    header.setInt16(42 + 2 * axis, shape[axis], true);
    // pixdim, and the sform's three rows.
    for (const at of [80, 280, 296, 312]) header.setFloat32(at + 4 * axis, header.getFloat32(at + 4 * axis, true) * stride, true);
  });
  return load(file.buffer);
}

export class Viewer {
  /** @type {Points | null} */
  points = null;
  labels = new Labels([0, 0, 0], new Uint8Array());
  /** @type {Triple} */
  #strides = [1, 1, 1];
  #solid = new Niivue({ ...COMMON, sliceType: 4, isOrientationTextVisible: false });
  #planes = new Niivue({
    ...COMMON,
    crosshairColor: [0.36, 0.78, 0.66, 0.7],
    crosshairWidth: 0.35,
    crosshairWidthUnit: "percent",
    crosshairGap: 12,
    fontColor: [0.75, 0.8, 0.87, 1],
    fontSizeScaling: 0,
    atlasOutline: 1,
    dragMode: PAN,
    isNearestInterpolation: true,
    isRadiologicalConvention: true,
    sagittalNoseLeft: true,
  });

  /** @param {HTMLCanvasElement} planes @param {HTMLCanvasElement} solid @param {HTMLElement} marks */
  async attach(planes, solid, marks) {
    if (!document.createElement("canvas").getContext("webgl2")) {
      throw new Error("This browser cannot show scans, because WebGL 2 is off. Turn on its hardware acceleration.");
    }
    await this.#planes.attachToCanvas(planes, false);
    await this.#solid.attachToCanvas(solid, false);
    this.#solid.setScale(1.25);
    await this.#solid.setVolumeRenderIllumination(0.7);
    this.#solid.setRenderAzimuthElevation(160, 12);
    const corners = [[0, 0], [0.5, 0], [0, 0.5]];
    this.#planes.setCustomLayout(corners.map(([x, y], sliceType) => ({ sliceType, position: [x + 0.01, y + 0.01, 0.48, 0.48] })));
    const draw = this.#planes.drawScene.bind(this.#planes);
    this.#planes.drawScene = () => {
      draw();
      marks.replaceChildren(...this.#marks());
    };
  }

  /** @param {ArrayBuffer} file a NIfTI-1 scan @param {Triple} shape @param {number} bytes per label */
  async open(file, shape, bytes) {
    const most = this.#planes.uiData.max3D ?? 2048;
    if (Math.max(...shape) > most) throw new Error(`This browser shows at most ${most} voxels along an axis. Crop the scan.`);
    this.points = null;
    for (const view of [this.#planes, this.#solid]) view.volumes = [];
    this.#strides = /** @type {Triple} */ (shape.map((size) => Math.ceil(size / SOLID_VOXELS)));
    const coarse = /** @type {Triple} */ (shape.map((size, axis) => Math.ceil(size / this.#strides[axis])));
    const overlay = await blank(file, shape, [1, 1, 1], bytes);
    this.#solid.addVolume(await blank(file, coarse, this.#strides, bytes));
    this.#planes.addVolume(await load(file));
    this.#planes.addVolume(overlay);
    this.labels = new Labels(shape, /** @type {Uint8Array} */ (overlay.img));
    this.zoom(0);
  }

  /** Draw the labels as they now are. @param {Structure[]} shown */
  paint(shown) {
    const colours = Array.from({ length: this.labels.values instanceof Uint8Array ? 256 : 512 }, () => [0, 0, 0, 0]);
    for (const { id, colour } of shown) colours[id] = [...colour, 255];
    const [R, G, B, A] = [0, 1, 2, 3].map((channel) => colours.map((colour) => colour[channel]));
    const coarse = /** @type {Uint8Array} */ (this.#solid.volumes[0].img);
    const [{ shape, values }, strides] = [this.labels, this.#strides];
    for (let k = 0, to = 0; k < shape[2]; k += strides[2]) {
      for (let j = 0; j < shape[1]; j += strides[1]) {
        for (let i = 0, row = this.labels.offset([0, j, k]); i < shape[0]; i += strides[0]) coarse[to++] = values[row + i];
      }
    }
    for (const [view, layer] of /** @type {const} */ ([[this.#planes, 1], [this.#solid, 0]])) {
      view.volumes[layer].setColormapLabel({ R, G, B, A, I: [...R.keys()] });
      view.refreshLayers(view.volumes[layer], layer);
      view.drawScene();
    }
  }

  /** @param {number[] | null} range of values from black to white; null fits the scan @param {number} opacity */
  adjust(range, opacity) {
    const [scan, overlay] = this.#planes.volumes;
    [scan.cal_min, scan.cal_max] = range ?? [scan.robust_min, scan.robust_max];
    overlay.opacity = opacity;
    this.#planes.opts.atlasOutline = opacity && 1;
    this.#planes.updateGLVolume();
  }

  /** About the crosshair. @param {number} factor 0 fits the scan */
  zoom(factor) {
    const view = this.#planes;
    const scale = Math.min(Math.max(view.scene.pan2Dxyzmm[3] * factor, 1), 16);
    const [x, y, z] = view.frac2mm(view.scene.crosshairPos);
    view.setPan2Dxyzmm([x * (1 - scale), y * (1 - scale), z * (1 - scale), scale]);
  }

  /** The voxel under the pointer. @param {MouseEvent} event */
  voxelAt({ offsetX, offsetY }) {
    const scale = this.#planes.uiData.dpr ?? 1;
    const place = this.#planes.canvasPos2frac([offsetX * scale, offsetY * scale]);
    return place[0] < 0 ? null : this.#voxel(place);
  }

  /** @param {Triple} voxel */
  valueAt(voxel) {
    return this.#planes.volumes[0].img?.[this.labels.offset(voxel)] ?? 0;
  }

  get crosshair() {
    return this.#voxel(this.#planes.scene.crosshairPos);
  }

  set crosshair(voxel) {
    this.#planes.scene.crosshairPos = this.#place(voxel);
    this.#planes.drawScene();
  }

  /** NiiVue shows the array turned to the nearest of RAS: for each of those, the scan's axis, and whether it is flipped. */
  get #axes() {
    return (this.#planes.volumes[0]?.permRAS ?? []).map((code) => ({ axis: Math.abs(code) - 1, flipped: code < 0 }));
  }

  /** @param {ArrayLike<number>} place from 0 to 1 along RAS @returns {Triple} */
  #voxel(place) {
    /** @type {Triple} */
    const voxel = [0, 0, 0];
    this.#axes.forEach(({ axis, flipped }, shown) => {
      const size = this.labels.shape[axis];
      const index = Math.min(Math.max(Math.floor(place[shown] * size), 0), size - 1);
      voxel[axis] = flipped ? size - 1 - index : index;
    });
    return voxel;
  }

  /** @param {Triple} voxel */
  #place(voxel) {
    const along = this.#axes.map(({ axis, flipped }) => Math.abs(Number(flipped) - (voxel[axis] + 0.5) / this.labels.shape[axis]));
    return new Float32Array(along);
  }

  /** A dot for each point, in each plane that cuts its voxel. */
  *#marks() {
    const scale = this.#planes.uiData.dpr ?? 1;
    for (const side of /** @type {const} */ (["inside", "outside"])) {
      for (const point of this.points?.[side] ?? []) {
        for (const plane of [0, 1, 2]) {
          const { axis } = this.#axes[2 - plane];
          if (Math.round(point[axis]) !== this.crosshair[axis]) continue;
          const found = this.#planes.frac2canvasPosWithTile(this.#place(point), plane);
          if (found?.tileIndex !== plane) continue;
          const mark = make("i", { className: side });
          Object.assign(mark.style, { left: `${found.pos[0] / scale}px`, top: `${found.pos[1] / scale}px` });
          yield mark;
        }
      }
    }
  }
}
