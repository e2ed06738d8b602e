/** The first screen, and which scan is open. The address holds that scan's id, so a reload comes back to it. */

import { json, Refusal, request, upload } from "./api.js";
import { $, ask, droppedFiles, make, pickedFiles, showError } from "./dom.js";
import { setUpSearch } from "./search.js";
import { closeScan, openScan, setUpWork } from "./work.js";

/** @import {Info, Scan} from "./api.js" */

/** The server lists no scans, so that nobody finds another's. @returns {Record<string, string>} names by id */
const recent = () => JSON.parse(localStorage.getItem("scans") ?? "{}");

/** @param {string} id @param {string} [name] none forgets it */
function remember(id, name) {
  localStorage.setItem("scans", JSON.stringify({ ...recent(), [id]: name }));
  if (name === undefined) localStorage.removeItem(`scans/${id}`);
}

/** @param {string | null} text @param {number} [share] */
function showOpening(text, share) {
  $("#opening").hidden = text === null;
  $("#opening span").textContent = text;
  if (share === undefined) $("#opening progress").removeAttribute("value");
  else $("#opening progress").setAttribute("value", String(share));
}

function showStart() {
  closeScan();
  const scans = Object.entries(recent()).reverse();
  $("#recent ul").replaceChildren(...scans.map(([id, name]) => make("li", {}, make("a", { href: `#${id}` }, name))));
  $("#recent").hidden = !scans.length;
}

/** @param {string} [gone] the id of a scan that no longer exists */
function goToStart(gone) {
  if (gone) remember(gone);
  history.replaceState(null, "", location.pathname);
  showStart();
}

async function route() {
  const id = location.hash.slice(1);
  showStart();
  if (!/^\w+$/.test(id)) return;
  showError(null);
  showOpening("Opening the scan…");
  try {
    /** @type {Scan} */
    const scan = await json("GET", `scans/${id}`);
    remember(id, scan.name);
    if (!scan.shape) {
      const index = await ask("#series", scan.choices.map(({ number, description, summary }, index) =>
        [String(index), `${number ?? "Unnumbered"}: ${description || "no description"}`, summary]));
      if (!index) return await request("DELETE", `scans/${id}`).then(() => goToStart(id));
      await request("PUT", `scans/${id}/series`, { index: Number(index) });
    }
    await openScan(scan, () => location.hash === `#${id}`);
  } catch (error) {
    goToStart(error instanceof Refusal && error.status === 404 ? id : undefined);
    showError(error);
  } finally {
    showOpening(null);
  }
}

/** @param {() => Promise<Scan>} add */
async function addScan(add) {
  goToStart();
  showError(null);
  showOpening("Reading the scan…");
  try {
    location.hash = (await add()).id;
  } catch (error) {
    showOpening(null);
    showError(error);
  }
}

/** @param {Info} info @param {[File, string][] | Promise<[File, string][]>} coming */
const addFiles = (info, coming) => addScan(async () => {
  const files = await coming;
  if (!files.length) throw new Error("That holds no files. Drop a scan, or a folder of DICOM files.");
  if (files.reduce((sum, [file]) => sum + file.size, 0) > info.upload_bytes) {
    throw new Error(`That is more than this server's limit of ${(info.upload_bytes / 1e6).toLocaleString()} MB.`);
  }
  return upload(files, (share) => (share < 1 ? showOpening("Uploading…", share) : showOpening("Reading the scan…")));
});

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

async function main() {
  $("#error button").onclick = () => showError(null);
  $("#show-keys").onclick = () => ask("#keys");
  addEventListener("keydown", ({ key }) => key === "?" && !$("dialog[open], #search:focus, #target:focus") && ask("#keys"));
  const info = await logIn();
  $("#backend").textContent = info.backend;
  $("#keeping").textContent = `The server deletes a scan after ${info.keep_days} days without use, unless you have corrected it.`;
  $("#phantom").hidden = !info.demo;
  if (info.demo) $("#notice").prepend("The demo model knows only the phantom. ");
  setUpSearch(info);
  setUpWork(info, goToStart);

  $("#phantom").onclick = () => addScan(() => json("POST", "phantom"));
  for (const kind of ["files", "folder"]) {
    const input = $(`#${kind}`);
    $(`#pick-${kind}`).onclick = () => input.click();
    input.onchange = () => {
      addFiles(info, pickedFiles(input.files));
      input.value = "";
    };
  }
  for (const kind of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
    addEventListener(kind, (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation();
      document.body.classList.toggle("dragging", kind === "dragover");
      if (kind === "drop") addFiles(info, droppedFiles(event.dataTransfer));
    }, true);
  }
  addEventListener("hashchange", route);
  addEventListener("pagehide", closeScan);
  addEventListener("pageshow", ({ persisted }) => persisted && route());
  await route();
}

main().catch(showError);
