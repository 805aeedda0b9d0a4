// The state of one photo, and the actions that change it. card.js displays it.
//
// The state is stored as four records, so that a draft that arrives in one tab cannot overwrite an edit in another.

import { limitRequests, postForm } from "./api.js";
import { EMPTY_EDIT, mergeCaptions, mergeEdits, setCaption } from "./edit.js";
import { createLimiter } from "./limiter.js";

const CAPTION_COUNT = 3;
const MAX_KEYWORD_COUNT = 5;
const MAX_IMAGE_BYTES = 50_000_000; // The server's MAX_BODY_BYTES.
const limitFileReads = createLimiter(4);
const limitImageWrites = createLimiter(2);

export class Photo {
  info = { name: "Unnamed image", removedAt: null };
  edit = EMPTY_EDIT;
  keywords = { all: [], selected: [], input: "" };
  draft = { texts: [], request: null }; // `request` is the JSON of the fields that produced `texts`.

  preview = null;
  failure = null; // { message, retry }. `retry` repeats the failed action, and is absent if that cannot help.
  lastPick = null; // { version, previousCaption }
  isProposing = false;

  #original = null; // A promise of a Blob.
  #originalWrite = null;
  #controller = null;
  #isDeleted = false;

  /** `context` has store, getSettings() and onChange(photo). */
  constructor(id, context) {
    this.id = id;
    this.context = context;
  }

  get text() {
    return this.edit.caption?.text ?? this.draft.texts[0] ?? "";
  }

  get alternatives() {
    const drafts = this.draft.texts.map((text) => ({ text, isTyped: false }));
    return mergeCaptions([...this.edit.history, ...drafts]).filter(({ text }) => text !== this.text);
  }

  get isBusy() {
    return this.#controller !== null;
  }

  get isRemoved() {
    return this.info.removedAt !== null;
  }

  get hasCurrentDraft() {
    return this.draft.request === JSON.stringify(this.#getRequestFields());
  }

  get needsCaptions() {
    return !this.isRemoved && !this.isBusy && !(this.preview && this.hasCurrentDraft);
  }

  get canRetry() {
    return this.needsCaptions || Boolean(this.failure?.retry);
  }

  get canUndoPick() {
    return this.lastPick?.version === JSON.stringify(this.edit.version);
  }

  /** One of "corrected", "draft", "outdated", "empty", "failed" and "unfinished". */
  get state() {
    if (this.preview) {
      if (this.edit.caption) return this.text.trim() ? "corrected" : "empty";
      if (this.hasCurrentDraft) return this.text.trim() ? "draft" : "empty";
      if (this.text) return "outdated";
    }
    return this.failure ? "failed" : "unfinished";
  }

  /** Copies the bytes of `file`, which is unreadable once it is renamed or changed on disk, and stores them. */
  importOriginal(file) {
    this.#original = limitFileReads(() => copyFile(file));
    this.#originalWrite = this.#original.then(
      (blob) => limitImageWrites(() => this.#saveImage("original", blob)),
      () => false, // The caption request reports the error.
    );
    return this.#originalWrite;
  }

  async importPreview(blob) {
    this.preview = await copyFile(blob);
    this.#notifyChange();
    await this.#saveImage("preview", this.preview);
  }

  async loadOriginal() {
    const blob = await (this.#original ?? this.context.store.loadImage(this.id, "original"));
    if (!blob) throw new Error("The image is not in the browser's storage. Add the file again.");
    this.#original = Promise.resolve(blob);
    return blob;
  }

  async loadPreview() {
    if (this.preview) return;
    const blob = await this.context.store.loadImage(this.id, "preview").catch(() => null); // It can be recreated.
    this.preview ??= blob;
    this.#notifyChange();
  }

  /** Resolves to whether the record was stored. */
  async updateRecord(kind, changes) {
    if (this.#isDeleted) return false;
    this[kind] = { ...this[kind], ...changes };
    this.#notifyChange();
    return this.context.store.saveRecord(this.id, kind, this[kind]);
  }

  /** Applies a record that was read from storage. */
  applyRecord(kind, record) {
    this[kind] = kind === "edit" ? mergeEdits(this.edit, record) : record;
    if (this[kind] !== record) this.updateRecord(kind, {});
    if (this.isRemoved) this.#abortRequest();
    if (kind === "draft" && this.hasCurrentDraft) this.failure = null;
    this.#notifyChange();
  }

  /** `replacesAll` is true if the input replaced the whole previous text. */
  typeCaption(text, replacesAll) {
    const keepPrevious = replacesAll || !this.edit.caption?.isTyped;
    this.updateRecord("edit", setCaption(this.edit, { text, isTyped: true }, keepPrevious));
  }

  pickCaption(caption) {
    const edit = setCaption(this.edit, caption, true);
    this.lastPick = { version: JSON.stringify(edit.version), previousCaption: this.edit.caption };
    this.updateRecord("edit", edit);
  }

  undoPick() {
    this.updateRecord("edit", setCaption(this.edit, this.lastPick.previousCaption, true));
  }

  remove() {
    this.#abortRequest();
    this.updateRecord("info", { removedAt: Date.now() });
  }

  restore() {
    this.updateRecord("info", { removedAt: null });
    if (this.needsCaptions) this.requestCaptions();
  }

  delete() {
    this.#isDeleted = true;
    this.#abortRequest();
    this.context.store.deletePhoto(this.id);
  }

  retry({ isUrgent = false } = {}) {
    const retryAction = this.failure?.retry;
    this.failure = null;
    retryAction?.({ isUrgent });
    if (this.needsCaptions) this.requestCaptions({ isUrgent });
  }

  /** Fetches drafts for the current settings and keywords. Resolves to "succeeded", "failed" or "aborted". */
  async requestCaptions({ isUrgent = false } = {}) {
    this.#abortRequest();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.#setFailure(null);
    let failure = null;
    try {
      await this.#originalWrite;
      await runRequest(() => this.#fetchDraft(signal), isUrgent);
    } catch (error) {
      failure = { message: error.message, retry: (options) => this.requestCaptions(options) };
    }
    if (signal.aborted) return "aborted";
    this.#controller = null;
    this.#setFailure(failure);
    return failure ? "failed" : "succeeded";
  }

  /** Selects or deselects `word`, and replaces the caption with one for the selected keywords. */
  async setKeyword(word, isSelected, { isUrgent = true } = {}) {
    const getOtherWords = () => this.keywords.selected.filter((selectedWord) => selectedWord !== word);
    const all = [...new Set([...this.keywords.all, word])];
    if (isSelected && getOtherWords().length >= MAX_KEYWORD_COUNT) {
      this.updateRecord("keywords", { all });
      this.#setFailure({ message: `A caption can be given ${MAX_KEYWORD_COUNT} keywords. Turn one off first.` });
      return;
    }
    this.updateRecord("keywords", { all, selected: isSelected ? [...getOtherWords(), word] : getOtherWords() });
    const previousText = this.edit.caption?.text;
    const result = await this.requestCaptions({ isUrgent });
    if (result === "failed") {
      // A word that the model cannot write would fail every later request.
      this.updateRecord("keywords", { selected: getOtherWords() });
      this.#setFailure({ ...this.failure, retry: (options) => this.setKeyword(word, isSelected, options) });
    } else if (result === "succeeded" && this.edit.caption && this.edit.caption.text === previousText) {
      this.updateRecord("edit", setCaption(this.edit, null, true));
    }
  }

  /** Resolves to whether any keyword was proposed. */
  async proposeKeywords({ isUrgent = true } = {}) {
    if (this.isProposing) return false;
    this.isProposing = true;
    this.#setFailure(null);
    const fields = { image: this.preview, model: this.context.getSettings().model, keywords: "auto" };
    let words = [];
    try {
      const rows = await runRequest(() => fetchCaptionRows(fields), isUrgent);
      words = rows.map((row) => row.keyword).filter(Boolean);
      if (!words.length) this.failure = { message: "The model has no keyword to propose for this photo." };
    } catch (error) {
      this.failure = { message: error.message, retry: (options) => this.proposeKeywords(options) };
    }
    this.isProposing = false;
    this.updateRecord("keywords", { all: [...new Set([...this.keywords.all, ...words])] });
    return words.length > 0;
  }

  async #fetchDraft(signal) {
    signal.throwIfAborted();
    const image = await this.loadOriginal();
    if (!this.preview) await this.importPreview(await (await postForm("preview", { image }, signal)).blob());
    if (this.hasCurrentDraft) return;
    const fields = this.#getRequestFields();
    const rows = await fetchCaptionRows({ image, ...fields, n: CAPTION_COUNT }, signal);
    signal.throwIfAborted();
    this.updateRecord("draft", { texts: rows.map((row) => row.caption), request: JSON.stringify(fields) });
  }

  #getRequestFields() {
    return { ...this.context.getSettings(), keyword: this.keywords.selected };
  }

  #saveImage(kind, blob) {
    return !this.#isDeleted && this.context.store.saveImage(this.id, kind, blob);
  }

  #abortRequest() {
    this.#controller?.abort();
    this.#controller = null;
  }

  #setFailure(failure) {
    this.failure = failure;
    this.#notifyChange();
  }

  #notifyChange() {
    if (!this.#isDeleted) this.context.onChange(this);
  }
}

async function copyFile(file) {
  if (file.size > MAX_IMAGE_BYTES) throw new Error(`The file is larger than the limit of ${MAX_IMAGE_BYTES / 1e6} MB.`);
  try {
    return new Blob([await file.arrayBuffer()]);
  } catch (error) {
    throw new Error(`The file cannot be read (${error.name}). Add it again.`);
  }
}

function runRequest(request, isUrgent) {
  return isUrgent ? request() : limitRequests(request);
}

async function fetchCaptionRows(fields, signal) {
  const bestRow = await (await postForm("caption/upload", fields, signal)).json();
  return [bestRow, ...(bestRow.alternatives ?? [])];
}
