/** Choosing classes by search. */

import { $, make } from "./dom.js";

/** @import {Info} from "./api.js" */

/** The names of the classes and groups to segment. @type {Set<string>} */
export const chosen = new Set();

/** @param {Info} info */
export function setUpSearch(info) {
  const names = [...Object.keys(info.groups), ...info.classes.map(({ name }) => name)];
  const field = $("#search");

  function show() {
    const words = field.value.toLowerCase().split(/[\s_-]+/).filter(Boolean);
    const found = names.filter((name) => !chosen.has(name) && words.every((word) => name.toLowerCase().includes(word)));
    const rows = found.sort((a, b) => a.length - b.length).map((name) => {
      const note = name in info.groups ? ` ${info.groups[name].length} classes` : "";
      return make("button", { onclick: () => toggle(name) }, name, make("span", { className: "quiet" }, note));
    });
    const none = make("p", { className: "quiet" }, "No class has that name.");
    $("#found").replaceChildren(...(rows.length ? rows : [none]).map((row) => make("li", {}, row)));
    $("#found").hidden = !words.length;
    $("#chosen").replaceChildren(...[...chosen].map((name) => make("button", { title: "Remove", onclick: () => toggle(name) }, name)));
    $("#segment").textContent = chosen.size ? "Segment these" : "Segment everything";
  }

  /** @param {string} name */
  function toggle(name) {
    if (!chosen.delete(name)) chosen.add(name);
    field.value = "";
    show();
  }

  for (const name of info.suggested) toggle(name);
  field.oninput = show;
  field.onkeydown = ({ key }) => key !== "Enter" || $(field.value.trim() ? "#found button" : "#segment")?.click();
}
