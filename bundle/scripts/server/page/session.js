/** This tab's copy of one scan's structures. It sends edits in order, and follows the server by polling. */

import { download, json, NoReply, Refusal } from "./api.js";
import { Mask } from "./mask.js";

/** @import {MaskChange, Scan} from "./api.js" */

const POLL_MS = { running: 200, idle: 1000 };
const POLL_TIMEOUT_MS = 10_000;
/** How long a reply may lag behind the change that it reports, before it counts as lost. */
const REPLY_GRACE_MS = 3000;
const STALE = "This scan was changed elsewhere, so that was not done. It is up to date now; try again.";
const NOT_DONE = "That did not reach the server, so it was not done. Try again.";

/** @param {Scan} scan */
export const isRunning = (scan) => ["waiting", "running"].includes(scan.progress?.state ?? "");

/**
 * An open scan's structures, kept in step with the server.
 * Its events: `change` for new structures, `progress` after each poll, and `gone` if the scan has been deleted.
 */
export class Session extends EventTarget {
  /** By structure id. @type {Map<number, Mask>} */
  masks = new Map();
  /** Whether the last poll went unanswered. */
  offline = false;
  /** Goes up when changes arrive that this tab did not make. An edit that was chosen in an earlier generation is refused. */
  generation = 0;
  #closed = false;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  /** The edit under way, if any. @type {AbortController | null} */
  #sending = null;
  #timer = 0;

  /** How many edits, of any scan in this tab, the server has yet to confirm. */
  static unsavedEdits = 0;

  /** @param {Scan} scan */
  constructor(scan) {
    super();
    this.scan = scan;
    this.path = `scans/${scan.id}`;
  }

  /** Fetch all the structures. */
  async load() {
    await this.#apply(await json("GET", `${this.path}/labels?reply=masks`, undefined, AbortSignal.timeout(60_000)));
    this.generation++;
  }

  /** Start to poll, or poll sooner. */
  follow() {
    clearTimeout(this.#timer);
    if (this.#closed) return;
    const delay = isRunning(this.scan) && !this.offline ? POLL_MS.running : POLL_MS.idle;
    this.#timer = setTimeout(() => this.#poll().finally(() => this.follow()), delay);
  }

  /** Stop polling. Edits that are waiting are still sent. */
  close() {
    this.#closed = true;
    clearTimeout(this.#timer);
  }

  /** Run `work` after all that was asked before it. @template T @param {() => Promise<T>} work */
  inTurn(work) {
    const done = this.#queue.then(work);
    this.#queue = done.catch(() => {});
    return done;
  }

  /**
   * Send one edit, and take over its result. Resolves to whether anything changed.
   * @param {string} method @param {string} route @param {object} [body] @param {number} [generation] when the user chose it
   */
  edit(method, route, body, generation = this.generation) {
    Session.unsavedEdits++;
    const done = this.#unlessStale(generation, async (revision) => {
      this.#sending = new AbortController();
      try {
        await this.#apply(await json(method, `${this.path}/${route}?reply=masks&revision=${revision}`, body, this.#sending.signal));
      } catch (error) {
        await this.#recover(error, revision);
      } finally {
        this.#sending = null;
      }
      return this.scan.revision !== revision;
    });
    return done.finally(() => Session.unsavedEdits--);
  }

  /** Start to segment. @param {object} body @param {number} generation when the user chose it */
  segment(body, generation) {
    return this.#unlessStale(generation, async (revision) => {
      try {
        this.#showProgress(await json("POST", `${this.path}/segmentation?revision=${revision}`, body));
      } catch (error) {
        await this.#recover(error, revision);
      }
      this.follow();
    });
  }

  /** Save the labels that this tab shows. Resolves to warnings. @param {string} kind @param {number} generation when the user asked */
  download(kind, generation) {
    return this.#unlessStale(generation, async (revision) => {
      return download(`${this.path}/download?outputs=${kind}&revision=${revision}`).catch(async (error) => {
        await this.#recover(error, revision);
        throw error;
      });
    });
  }

  /**
   * Run `work` in its turn, with the scan's revision then. It is refused if the scan has been changed elsewhere.
   * @template T @param {number} generation when the user chose it @param {(revision: number) => Promise<T>} work
   */
  #unlessStale(generation, work) {
    return this.inTurn(async () => {
      if (generation !== this.generation) throw new Error(STALE);
      return work(this.scan.revision);
    });
  }

  /** Catch up after a failed request, and throw unless only its reply was lost. @param {unknown} error @param {number} revision */
  async #recover(error, revision) {
    const isStale = error instanceof Refusal && error.status === 412;
    const isLost = error instanceof NoReply || (error instanceof Refusal && error.status > 500);
    if (!isStale && !isLost) throw error;
    const { generation } = this;
    await this.load();
    if (isStale) throw new Error(STALE);
    if (this.scan.revision <= revision + 1) this.generation = generation; // At most our own step: later ones still hold.
    const hadNoEffect = this.scan.revision === revision && !isRunning(this.scan);
    if (hadNoEffect) throw error instanceof NoReply ? new Error(NOT_DONE) : error;
  }

  /** Ask for the scan's progress, and load its structures again if they have changed. */
  async #poll() {
    if (document.hidden && !isRunning(this.scan)) return;
    try {
      /** @type {Scan} */
      const polled = await json("GET", this.path, undefined, AbortSignal.timeout(POLL_TIMEOUT_MS));
      if (polled.revision > this.scan.revision) {
        const sending = this.#sending;
        setTimeout(() => sending?.abort(), REPLY_GRACE_MS);
        await this.inTurn(async () => {
          if (polled.revision > this.scan.revision) await this.load(); // Otherwise it was this tab's own edit.
        });
      }
      this.offline = false;
      this.#showProgress(polled.revision === this.scan.revision ? polled : this.scan);
    } catch (error) {
      this.offline = !this.#sending; // A slow click holds up the polls.
      this.#emit(error instanceof Refusal && error.status === 404 ? "gone" : "progress");
    }
  }

  /** @param {Scan} scan */
  #showProgress({ progress }) {
    this.scan.progress = progress;
    this.#emit("progress");
  }

  /** Apply a reply's flipped voxels to the masks. @param {MaskChange} change since revision 0, or since this copy's revision */
  async #apply({ scan, since, masks }) {
    const updated = new Map(since === 0 ? [] : this.masks);
    await Promise.all(Object.entries(masks).map(async ([id, encoded]) => {
      const flipped = await Mask.decode(encoded);
      updated.set(Number(id), updated.get(Number(id))?.xor(flipped) ?? flipped);
    }));
    this.masks = updated;
    this.scan = scan;
    this.#emit("change");
  }

  /** @param {string} kind */
  #emit(kind) {
    if (!this.#closed) this.dispatchEvent(new Event(kind));
  }
}
