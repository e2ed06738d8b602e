/** The structures in 3D, on a coarser grid. NiiVue draws them, and is loaded when there first are any. */

import { $ } from "./dom.js";
import { SIDE_LETTERS } from "./plane.js";
import { NIFTI } from "./volume.js";

/** @import {Triple} from "./api.js" */
/** @import {Overlay} from "./viewer.js" */
/** @import {Volume} from "./volume.js" */

const MOST_VOXELS = 160; // Along an axis.
const DELAY_MS = 300; // So that quick strokes are not held up by 3D.
const NIFTI_LABELS = 1002;
const NIFTI_UINT8 = 2;
const NIIVUE_RENDER = 4;

/** @type {ReturnType<typeof start> | undefined} */
let started;
let timer = 0;
/** @type {Volume | undefined} */
let loaded;
let drawing = Promise.resolve();

/** Show these structures soon. @param {Volume} volume @param {Overlay[]} overlays from the bottom up */
export function showSolid(volume, overlays) {
  clearTimeout(timer);
  if (!overlays.length || volume !== loaded) showNote("Structures appear here in 3D");
  if (!overlays.length) return;
  timer = setTimeout(() => {
    drawing = drawing.then(() => draw(volume, overlays)).catch(() => showNote("3D needs WebGL 2, which is off in this browser"));
  }, DELAY_MS);
}

/** Cover the view with a note. @param {string} text none uncovers it */
function showNote(text) {
  $("#solid p").textContent = text;
  $("#solid p").hidden = !text;
}

/** Put the letter of the nearest side at each edge. @param {number} azimuth @param {number} elevation in degrees */
function showSides(azimuth, elevation) {
  const turn = (azimuth * Math.PI) / 180;
  const tilt = (elevation * Math.PI) / 180;
  // Where the screen's left and top point, in RAS. At an azimuth of 180, the patient faces the viewer.
  const left = [-Math.cos(turn), Math.sin(turn), 0];
  const top = [Math.sin(tilt) * Math.sin(turn), Math.sin(tilt) * Math.cos(turn), Math.cos(tilt)];
  const letters = [left, top].flatMap((direction) => {
    const sizes = direction.map(Math.abs);
    const nearest = sizes.indexOf(Math.max(...sizes));
    return direction[nearest] > 0 ? [...SIDE_LETTERS[nearest]] : [...SIDE_LETTERS[nearest]].reverse();
  });
  document.querySelectorAll("#solid .letter").forEach((element, index) => (element.textContent = letters[index]));
}

async function start() {
  if (!document.createElement("canvas").getContext("webgl2")) throw new Error("WebGL 2 is off.");
  const { Niivue, NVImage } = await import("./niivue.js");
  const view = new Niivue({
    sliceType: NIIVUE_RENDER, isOrientationTextVisible: false, showLegend: false,
    dragAndDropEnabled: false, loadingText: "", logLevel: "error", viewModeHotKey: "", clipPlaneHotKey: "",
  });
  await view.attachToCanvas($("#solid canvas"), false);
  view.setScale(1.25);
  await view.setVolumeRenderIllumination(0.7);
  view.onAzimuthElevationChange = showSides;
  view.setRenderAzimuthElevation(160, 12);
  return { view, NVImage };
}

/** @param {Volume} volume @param {Overlay[]} overlays */
async function draw(volume, overlays) {
  started ??= start();
  const { view, NVImage } = await started;
  const strides = /** @type {Triple} */ (volume.shape.map((size) => Math.ceil(size / MOST_VOXELS)));
  const shape = volume.shape.map((size, axis) => Math.ceil(size / strides[axis]));
  if (volume !== loaded) {
    const image = await NVImage.loadFromUrl({ url: "labels.nii", buffer: blankFile(volume, shape, strides) });
    view.volumes = [];
    view.addVolume(image);
    loaded = volume;
  }

  const [image] = view.volumes;
  const labels = /** @type {Uint8Array} */ (image.img).fill(0);
  const colours = Array.from({ length: 256 }, () => [0, 0, 0, 0]);
  overlays.forEach(({ mask, colour }, index) => {
    const label = 1 + (index % 255);
    colours[label] = [...colour, 255];
    mask.eachSampled(strides, (i, j, k) => {
      labels[i / strides[0] + shape[0] * (j / strides[1] + (shape[1] * k) / strides[2])] = label;
    });
  });
  const [R, G, B, A] = [0, 1, 2, 3].map((channel) => colours.map((colour) => colour[channel]));
  image.setColormapLabel({ R, G, B, A, I: [...R.keys()] });
  view.refreshLayers(image, 0);
  view.drawScene();
  showNote("");
}

/** A NIfTI-1 label map of zeros on every n-th voxel of a scan. @param {Volume} volume @param {number[]} shape @param {Triple} strides */
function blankFile(volume, shape, strides) {
  const file = new Uint8Array(NIFTI.voxels + shape[0] * shape[1] * shape[2]);
  file.set(new Uint8Array(volume.header));
  const header = new DataView(file.buffer);
  header.setInt16(NIFTI.intent, NIFTI_LABELS, true);
  header.setInt16(NIFTI.datatype, NIFTI_UINT8, true);
  header.setInt16(NIFTI.bitpix, 8, true);
  strides.forEach((stride, axis) => {
    header.setInt16(NIFTI.dim + 2 * (axis + 1), shape[axis], true);
    for (const row of [NIFTI.pixdim + 4, NIFTI.sform, NIFTI.sform + 16, NIFTI.sform + 32]) {
      header.setFloat32(row + 4 * axis, header.getFloat32(row + 4 * axis, true) * stride, true);
    }
  });
  return file.buffer;
}
