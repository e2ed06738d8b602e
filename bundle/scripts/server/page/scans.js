/** This browser's list of scans. The server lists none, so that nobody finds another's. */

import { json, request } from "./api.js";
import { $, make, showError } from "./dom.js";

/** @import {ListedScan, Series} from "./api.js" */

const MOST_AT_ONCE = 500;

/** @returns {Record<string, string>} names by id */
const remembered = () => JSON.parse(localStorage.getItem("scans") ?? "{}");

/** @param {string} id @param {string} name */
export function remember(id, name) {
  localStorage.setItem("scans", JSON.stringify({ ...remembered(), [id]: name }));
}

/** @param {Series} series */
export const seriesTitle = ({ number, description }) => `${number ?? "Unnumbered"}: ${description || "no description"}`;

/** What tells a scan from others of its name. @param {{series: Series | null, shape: number[] | null}} scan */
export function details({ series, shape }) {
  if (!shape) return "series not chosen yet";
  const parts = series ? [series.patient, series.date, seriesTitle(series)] : [];
  return [...parts, shape.join(" × ")].filter(Boolean).join(" · ");
}

/** Show the scans that the server still has, the last used first. */
export async function showScans() {
  const ids = Object.keys(remembered());
  /** @type {ListedScan[]} */
  const scans = [];
  for (let first = 0; first < ids.length; first += MOST_AT_ONCE) {
    scans.push(...(await json("POST", "scans/lookup", { ids: ids.slice(first, first + MOST_AT_ONCE) })));
  }
  scans.sort((a, b) => b.last_used - a.last_used);
  for (const [section, deleted] of /** @type {const} */ ([["#recent", false], ["#deleted", true]])) {
    const rows = scans.filter((scan) => scan.deleted === deleted).map(row);
    $(`${section} ul`).replaceChildren(...rows);
    $(section).hidden = !rows.length;
  }
}

/** @param {ListedScan} scan */
function row(scan) {
  const title = make("span", {}, make("b", {}, scan.name));
  if (scan.corrected) title.append(make("span", { className: "tag" }, "corrected"));
  const text = make("div", {}, title, make("span", { className: "quiet" }, details(scan)));
  if (scan.deleted) {
    const restore = make("button", { ariaLabel: `Restore ${scan.name}` }, "Restore");
    restore.onclick = () => request("POST", `scans/${scan.id}/restore`).then(showScans).catch(showError);
    return make("li", {}, make("div", { className: "scan" }, text, restore));
  }
  const used = new Date(1000 * scan.last_used).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  return make("li", {}, make("a", { className: "scan", href: `#${scan.id}` }, text, make("time", { className: "quiet" }, used)));
}
