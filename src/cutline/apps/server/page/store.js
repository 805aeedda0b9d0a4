// Encrypted storage that survives a reload: images in IndexedDB, JSON records in localStorage.
//
// An entry is named "cutline/KEY_ID/PHOTO_ID/KIND". The key's id is part of the name, so an entry that was
// encrypted with another key is never overwritten or deleted.

import { ConnectionError } from "./api.js";
import { decodeBase64, encodeBase64, fetchCipher } from "./cipher.js";
import { connectDatabase } from "./database.js";
import { createLimiter } from "./limiter.js";
import { WriteQueue } from "./write-queue.js";

export const SETTINGS_NAME = "cutline-settings";
const WRITE_RETRY_INTERVAL_MS = 2000;
const RECORD_KINDS = ["info", "edit", "keywords", "draft"];
const IMAGE_KINDS = ["original", "preview"];

export class Store {
  #cipher = null;
  #keyError = null;
  #writes;
  #runTransaction = connectDatabase("cutline-encrypted");
  #limitReads = createLimiter(1); // Another tab's changes are applied in the order that it made them.
  #knownValues = new Map(); // The last ciphertext that this tab read or wrote, by name.
  #damagedNames = new Set();

  /** `listener` has onRecord(photoId, kind, record), onDelete(photoId), onSettings(settings) and onChange(). */
  constructor(listener) {
    this.listener = listener;
    this.#writes = new WriteQueue(listener.onChange);
    // An outage that ends before the first health check triggers no reconnection, so writes retry on a timer.
    setInterval(() => {
      if (this.#writes.firstError instanceof ConnectionError) this.#writes.retryWrites();
    }, WRITE_RETRY_INTERVAL_MS);
  }

  /** The reason why work would not survive a reload, or null. */
  get error() {
    return this.#keyError ?? this.#writes.firstError;
  }

  get hasUnsavedChanges() {
    return !this.#writes.isEmpty || (this.#keyError !== null && this.#knownValues.size > 0);
  }

  /** The number of photos that have a record which this tab cannot decrypt. */
  countUnreadablePhotos() {
    const names = Object.keys(localStorage).filter((name) => name.startsWith("cutline/"));
    const unreadableNames = names.filter((name) => !this.#isOwnName(name) || this.#damagedNames.has(name));
    return new Set(unreadableNames.map((name) => name.split("/")[2])).size;
  }

  /** Fetches the key, reads what changed since the last call, and retries failed writes. */
  async synchronize() {
    await this.#fetchKey();
    const names = new Set([SETTINGS_NAME, ...Object.keys(localStorage).sort(), ...this.#knownValues.keys()]);
    for (const name of names) {
      const value = localStorage.getItem(name);
      if (value !== (this.#knownValues.get(name) ?? null)) await this.readEntry(name, value);
    }
    this.#writes.retryWrites();
  }

  /** Decrypts the localStorage entry `name`, whose `value` is null if it was deleted, for the listener. */
  async readEntry(name, value) {
    if (!this.#cipher || (name !== SETTINGS_NAME && !this.#isOwnName(name))) return;
    const [, , photoId, kind] = name.split("/");
    await this.#limitReads(async () => {
      if (value === null) {
        this.#knownValues.delete(name);
        if (photoId) this.listener.onDelete(photoId);
        return;
      }
      const record = await this.#decryptRecord(name, value);
      if (!record) return;
      this.#knownValues.set(name, value);
      // Concurrent edits are merged. For other records, the last write wins.
      const path = photoId ? `${photoId}/${kind}` : name;
      const isSuperseded = this.#writes.hasWrite(path) || localStorage.getItem(name) !== value;
      if (isSuperseded && kind !== "edit") return;
      if (photoId) this.listener.onRecord(photoId, kind, record);
      else this.listener.onSettings(record);
    });
  }

  /** Like the other save methods, resolves to whether the write succeeded. */
  saveSettings(settings) {
    return this.#saveJson(SETTINGS_NAME, settings);
  }

  saveRecord(photoId, kind, record) {
    return this.#saveJson(`${photoId}/${kind}`, record);
  }

  saveImage(photoId, kind, blob) {
    const path = `${photoId}/${kind}`;
    return this.#writes.addWrite(path, async () => {
      const message = await this.#encryptBytes(await blob.arrayBuffer());
      await this.#runTransaction("readwrite", (images) => images.put(message, this.#getName(path)));
    });
  }

  /** Resolves to a Blob, or to null if the image is not stored. */
  async loadImage(photoId, kind) {
    const name = this.#getName(`${photoId}/${kind}`);
    const message = await this.#runTransaction("readonly", (images) => images.get(name));
    return message ? new Blob([await this.#cipher.decrypt(message)]) : null;
  }

  async deletePhoto(photoId) {
    const deletions = [...RECORD_KINDS, ...IMAGE_KINDS].map((kind) => {
      const path = `${photoId}/${kind}`;
      const name = this.#getName(path);
      return this.#writes.addWrite(path, async () => {
        this.#knownValues.delete(name);
        if (RECORD_KINDS.includes(kind)) localStorage.removeItem(name);
        else await this.#runTransaction("readwrite", (images) => images.delete(name));
      });
    });
    await Promise.all(deletions);
    this.#writes.retryWrites(); // A write that exceeded the quota may fit.
  }

  async #fetchKey() {
    try {
      const cipher = await fetchCipher();
      if (this.#cipher && this.#cipher.keyId !== cipher.keyId) throw new Error("The server's storage key has changed");
      this.#cipher = cipher;
      this.#keyError = null;
    } catch (error) {
      if (error instanceof ConnectionError) throw error;
      this.#keyError = error;
    }
  }

  /** `path` is "PHOTO_ID/KIND" or SETTINGS_NAME. Writes are queued by path, since the key may arrive later. */
  #getName(path) {
    return path === SETTINGS_NAME ? path : `cutline/${this.#cipher?.keyId}/${path}`;
  }

  #isOwnName(name) {
    return name.startsWith(this.#getName(""));
  }

  #encryptBytes(plaintext) {
    if (!this.#cipher) throw this.#keyError ?? new ConnectionError();
    return this.#cipher.encrypt(plaintext);
  }

  #saveJson(path, record) {
    return this.#writes.addWrite(path, async () => {
      const value = encodeBase64(await this.#encryptBytes(new TextEncoder().encode(JSON.stringify(record))));
      localStorage.setItem(this.#getName(path), value);
      this.#knownValues.set(this.#getName(path), value);
    });
  }

  async #decryptRecord(name, value) {
    try {
      const record = JSON.parse(new TextDecoder().decode(await this.#cipher.decrypt(decodeBase64(value))));
      this.#damagedNames.delete(name);
      return record;
    } catch (error) {
      if (error instanceof ConnectionError) throw error;
      this.#damagedNames.add(name);
      return null;
    }
  }
}
