/** The first screen, and which scan is open. The address holds that scan's id, so a reload comes back to it. */

import { json, Refusal, upload } from "./api.js";
import { $, ask, closeDialogs, droppedFiles, make, option, pickedFiles, showError } from "./dom.js";
import { remember, seriesTitle, showScans } from "./scans.js";
import { closeScan, offerAsLabels, openScan, setUpWork } from "./work.js";

/** @import {Info, Scan} from "./api.js" */

/** Counts navigations, so that slow work can tell that the user has gone elsewhere. */
let visit = 0;

/** @param {string | null} text null hides the progress bar @param {number} [share] */
function showOpening(text, share) {
  $("#opening").hidden = text === null;
  $("#opening span").textContent = text;
  if (share === undefined) $("#opening progress").removeAttribute("value");
  else $("#opening progress").setAttribute("value", String(share));
}

/** Leave whatever is open for the first screen. */
function showStart() {
  visit++;
  closeDialogs();
  closeScan();
  showOpening(null);
  showScans().catch(showError);
}

/** @param {unknown} [error] why */
function goToStart(error = null) {
  history.replaceState(null, "", location.pathname);
  showStart();
  showError(error);
}

/** Ask which series is meant, under a heading for each patient. Resolves to its index, or "". @param {Scan} scan */
function askForSeries({ name, choices }) {
  const patients = Map.groupBy(choices.entries(), ([, series]) => series.patient);
  const options = [...patients].flatMap(([patient, found]) => [
    make("h3", {}, patient || "No patient named"),
    ...found.map(([index, series]) => option(String(index), seriesTitle(series), [series.date, series.summary].filter(Boolean).join(" · "))),
  ]);
  return ask("#series", { subject: patients.size > 1 ? `${name} holds ${patients.size} patients.` : name, options });
}

/** Show what the address names. */
async function route() {
  const id = location.hash.slice(1);
  showStart();
  if (!/^\w{1,64}$/.test(id)) return;
  const started = visit;
  const isWanted = () => visit === started;
  showError(null);
  showOpening("Opening the scan…");
  try {
    /** @type {Scan} */
    let scan = await json("GET", `scans/${id}`);
    remember(id, scan.name);
    if (!scan.shape && isWanted()) {
      const index = await askForSeries(scan);
      if (!index) return isWanted() && goToStart();
      scan = await json("PUT", `scans/${id}/series`, { index: Number(index) });
    }
    if (isWanted()) await openScan(scan, isWanted);
    if (isWanted()) showOpening(null);
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) remember(id, ""); // The list offers it, if it can be restored.
    if (isWanted()) goToStart(error);
  }
}

/** @param {() => Promise<Scan>} add */
async function addScan(add) {
  goToStart();
  const started = visit;
  showOpening("Reading the scan…");
  try {
    const { id, name } = await add();
    remember(id, name);
    if (visit === started) location.hash = id;
    else await showScans();
  } catch (error) {
    showOpening(null);
    showError(error);
  }
}

/** Open files as a scan, or as the labels of the scan that is open. @param {Info} info @param {[File, string][]} files */
async function takeFiles(info, files) {
  if (!files.length) throw new Error("That holds no files. Drop a scan, or a folder of DICOM files.");
  if (files.reduce((sum, [file]) => sum + file.size, 0) > info.upload_bytes) {
    throw new Error(`That is more than this server's limit of ${(info.upload_bytes / 1e6).toLocaleString()} MB.`);
  }
  const mayBeLabels = files.length <= 2; // A header may come with its data.
  if (mayBeLabels && !(await offerAsLabels(files))) return;
  await addScan(() => upload(files, (share) => {
    if (share < 1) showOpening("Uploading…", share);
    else showOpening("Reading the scan…");
  }));
}

/** @returns {Promise<Info>} */
async function logIn() {
  for (;;) {
    try {
      return await json("GET", "info");
    } catch (error) {
      if (!(error instanceof Refusal && error.status === 401)) throw error;
      if ($("#token").value) $("#login .quiet").textContent = "That token is wrong. Try again.";
      await ask("#login");
      localStorage.setItem("token", $("#token").value.replace(/[^!-~]/g, ""));
    }
  }
}

/** @param {Info} info */
function setUpFiles(info) {
  for (const kind of ["files", "folder"]) {
    const input = $(`#${kind}`);
    $(`#pick-${kind}`).onclick = () => input.click();
    input.onchange = () => {
      takeFiles(info, pickedFiles(input.files)).catch(showError);
      input.value = "";
    };
  }
  $("#pick-labels").onclick = () => $("#files").click();
  for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    addEventListener(kind, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      document.body.classList.toggle("dragging", kind === "dragover");
      if (kind !== "drop" || $("dialog[open]")) return;
      droppedFiles(event.dataTransfer).then((files) => takeFiles(info, files)).catch(showError);
    }, true);
  }
}

async function main() {
  $("#error button").onclick = () => showError(null);
  $("#show-keys").onclick = () => ask("#keys");
  addEventListener("keydown", ({ key }) => {
    if (key === "?" && !$("dialog[open], input:focus")) ask("#keys");
  });
  const info = await logIn();
  $("#backend").textContent = info.backend;
  for (const days of document.querySelectorAll(".days")) days.textContent = String(info.keep_days);
  $("#phantom").hidden = !info.demo;
  $("#phantom").onclick = () => addScan(() => json("POST", "phantom"));
  if (info.demo) $("#notice").prepend("The demo model knows only the phantom. ");
  setUpWork(info, goToStart);
  setUpFiles(info);
  addEventListener("hashchange", route);
  addEventListener("pagehide", closeScan);
  addEventListener("pageshow", ({ persisted }) => persisted && route());
  await route();
}

main().catch(showError);
