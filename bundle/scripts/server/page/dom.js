/** Elements, dialogs and dropped files. Text only ever goes in as text. */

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

/** A dialog's button, which closes it with `value`. @param {string} value @param {string} name @param {string} note */
export const option = (value, name, note) => make("button", { value }, ...pair(name, note));

/**
 * Show a dialog, and give the value of the button that closed it, or "".
 * @param {string} selector @param {{subject?: string, options?: Node[]}} [content] what it is about, and its choices
 * @returns {Promise<string>}
 */
export function ask(selector, { subject, options } = {}) {
  const dialog = /** @type {HTMLDialogElement} */ ($(selector));
  if (subject !== undefined) $(`${selector} .subject`).textContent = subject;
  if (options) $(`${selector} .options`).replaceChildren(...options);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue), { once: true }));
}

/** Cancel every question about a scan. */
export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) {
    if (dialog.id !== "login") dialog.close("");
  }
}

/** A sentence that names a flag, a command or a setting, none of which the page's user can give. */
const FOR_THE_COMMAND_LINE = /(^|[\s`(])--[a-z]|`vista3d |\bthe setting\b|\bset (`|\w+_\w)|\.yaml\b/i;

/** The server's message, without its remedies for the command line. @param {string} message */
export function forThePage(message) {
  const [cause, ...rest] = message.split(/(?<=[.?]) (?=[A-Z`-])/);
  const kept = rest.filter((sentence) => !FOR_THE_COMMAND_LINE.test(sentence));
  if (kept.length < rest.length) kept.push("Whoever runs the server may be able to help.");
  return [cause, ...kept].join(" ");
}

/** @param {unknown} error null hides the last one */
export function showError(error) {
  $("#error span").textContent = forThePage(error instanceof Error ? error.message : String(error));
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
    for (;;) {
      const batch = await new Promise(reader.readEntries.bind(reader)); // A hundred at a time.
      if (!batch.length) break;
      found.push(...batch);
    }
    return (await Promise.all(found.map(walk))).flat();
  }
  const entries = [...dropped.items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  return entries.length ? (await Promise.all(entries.map(walk))).flat() : pickedFiles(dropped.files);
}

/** @param {FileList | null} files @returns {[File, string][]} */
export const pickedFiles = (files) => [...(files ?? [])].map((file) => [file, file.webkitRelativePath || file.name]);
