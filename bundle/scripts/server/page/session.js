/** This tab's copy of one scan's structures. It sends edits in order, and follows the server by polling. */

import { download, json, NoReply, Refusal } from "./api.js";
import { Mask } from "./mask.js";

/** @import {MaskChange, Scan} from "./api.js" */

const POLL_MS = { running: 200, idle: 1000 };
const POLL_TIMEOUT_MS = 10_000;
/** How long a reply may lag behind the change that it reports, before it counts as lost. */
const REPLY_GRACE_MS = 3000;
const STALE = "This scan was changed elsewhere, so that was not done. It is up to date now; try again.";

/** @param {Scan} scan */
export const isRunning = (scan) => ["waiting", "running"].includes(scan.progress?.state ?? "");

/**
 * Its events: `change` for new structures, `progress` after each poll, and `gone` if the scan has been deleted.
 */
export class Session extends EventTarget {
  /** By structure id. @type {Map<number, Mask>} */
  masks = new Map();
  /** Whether the last poll went unanswered. */
  offline = false;
  /** How often changes have arrived that this tab did not make. An edit meant for an earlier state is refused. */
  epoch = 0;
  #closed = false;
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  /** The edit under way, if any. @type {AbortController | null} */
  #sending = null;
  #timer = 0;

  /** @param {Scan} scan */
  constructor(scan) {
    super();
    this.scan = scan;
    this.path = `scans/${scan.id}`;
  }

  /** Fetch all the structures. */
  async load() {
    await this.#take(await json("GET", `${this.path}/labels?reply=masks`, undefined, AbortSignal.timeout(60_000)));
    this.epoch++;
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
   * @param {string} method @param {string} route @param {object} [body] @param {number} [epoch] when the user chose it
   */
  edit(method, route, body, epoch = this.epoch) {
    return this.inTurn(async () => {
      if (epoch !== this.epoch) throw new Error(STALE);
      const { revision } = this.scan;
      this.#sending = new AbortController();
      try {
        await this.#take(await json(method, `${this.path}/${route}?reply=masks&revision=${revision}`, body, this.#sending.signal));
      } catch (error) {
        await this.#recover(error, revision);
      } finally {
        this.#sending = null;
      }
      return this.scan.revision !== revision;
    });
  }

  /** Start to segment. @param {object} body @param {number} epoch when the user chose it */
  segment(body, epoch) {
    return this.inTurn(async () => {
      if (epoch !== this.epoch) throw new Error(STALE);
      const { revision } = this.scan;
      try {
        this.#showProgress(await json("POST", `${this.path}/segmentation?revision=${revision}`, body));
      } catch (error) {
        await this.#recover(error, revision);
      }
      this.follow();
    });
  }

  /** Save the labels that this tab shows. Resolves to warnings. @param {string} kind @param {number} epoch when the user asked */
  download(kind, epoch) {
    return this.inTurn(async () => {
      if (epoch !== this.epoch) throw new Error(STALE);
      const { revision } = this.scan;
      return download(`${this.path}/download?outputs=${kind}&revision=${revision}`).catch(async (error) => {
        await this.#recover(error, revision);
        throw error;
      });
    });
  }

  /** Catch up after a failed request, and throw unless only its reply was lost. @param {unknown} error @param {number} revision */
  async #recover(error, revision) {
    const isStale = error instanceof Refusal && error.status === 412;
    const isLost = error instanceof NoReply || (error instanceof Refusal && error.status > 500);
    if (!isStale && !isLost) throw error;
    const { epoch } = this;
    await this.load();
    if (isStale) throw new Error(STALE);
    if (this.scan.revision <= revision + 1) this.epoch = epoch; // At most our own step: later ones still hold.
    if (this.scan.revision === revision && !isRunning(this.scan)) throw error;
  }

  async #poll() {
    if (document.hidden && !isRunning(this.scan)) return;
    try {
      /** @type {Scan} */
      const polled = await json("GET", this.path, undefined, AbortSignal.timeout(POLL_TIMEOUT_MS));
      if (polled.revision > this.scan.revision) {
        const sending = this.#sending;
        setTimeout(() => sending?.abort(), REPLY_GRACE_MS);
        await this.inTurn(async () => polled.revision > this.scan.revision && this.load());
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

  /** @param {MaskChange} change since revision 0, or since this copy's revision */
  async #take({ scan, since, masks }) {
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
