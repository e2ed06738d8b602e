/** Elements. Text only ever goes in as text. */

/** @template {Element} [T=HTMLInputElement] @param {string} selector @returns {T} */
export const $ = (selector) => /** @type {T} */ (document.querySelector(selector));

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag @param {Record<string, unknown>} properties @param {...(Node | string)} children
 * @returns {HTMLElementTagNameMap[K]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** A name, and a quieter note beside it. @param {string} name @param {string} note */
export const pair = (name, note) => [make("span", {}, name), make("span", { className: "quiet" }, note)];

/**
 * Show a dialog, and give the value of the button that closed it, or "".
 * @param {string} selector @param {[string, string, string][]} [options] value, name and note @returns {Promise<string>}
 */
export function ask(selector, options) {
  const dialog = /** @type {HTMLDialogElement} */ ($(selector));
  const buttons = options?.map(([value, name, note]) => make("button", { value }, ...pair(name, note)));
  if (buttons) $(`${selector} .options`).replaceChildren(...buttons);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue)));
}

/** @param {unknown} error null hides the last one */
export function showError(error) {
  $("#error span").textContent = error instanceof Error ? error.message : String(error);
  $("#error").hidden = error === null;
}

/** Every file that was dropped, folders included, with its path. @param {DataTransfer} dropped */
export async function droppedFiles(dropped) {
  /** @param {FileSystemEntry} entry @returns {Promise<[File, string][]>} */
  async function walk(entry) {
    if (entry.isFile) {
      const file = /** @type {FileSystemFileEntry} */ (entry);
      return [[await new Promise(file.file.bind(file)), entry.fullPath.slice(1)]];
    }
    const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
    const found = [];
    // The entries come a hundred at a time.
    for (let some; (some = await new Promise(reader.readEntries.bind(reader))).length; ) found.push(...some);
    return (await Promise.all(found.map(walk))).flat();
  }
  const entries = [...dropped.items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  return entries.length ? (await Promise.all(entries.map(walk))).flat() : pickedFiles(dropped.files);
}

/** @param {FileList | null} files @returns {[File, string][]} */
export const pickedFiles = (files) => [...(files ?? [])].map((file) => [file, file.webkitRelativePath || file.name]);
