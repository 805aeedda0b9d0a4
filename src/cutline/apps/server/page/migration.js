// Moves the unencrypted entries of Cutline 0.1.0 into the encrypted store.
// An unencrypted entry is deleted only after its encrypted copy has been written.

import { connectDatabase } from "./database.js";
import { EMPTY_EDIT, mergeCaptions, mergeEdits } from "./edit.js";
import { SETTINGS_NAME } from "./store.js";

const NOTES_PREFIX = "cutline-photo-";
// The emptied database is kept: deleting it would block for as long as a tab of 0.1.0 has it open.
const runTransaction = connectDatabase("cutline");

/** Returns the unencrypted settings, or null. */
export function readLegacySettings() {
  const value = localStorage.getItem(SETTINGS_NAME);
  return value?.startsWith("{") ? JSON.parse(value) : null;
}

/** `getOrCreatePhoto(id)` returns the Photo that receives an entry. */
export async function migrateLegacyPhotos(getOrCreatePhoto) {
  for (const name of Object.keys(localStorage).filter((key) => key.startsWith(NOTES_PREFIX))) {
    const value = localStorage.getItem(name);
    if (value === null) continue; // Another tab has migrated it.
    const notes = JSON.parse(value);
    const isSaved = await migrateNotes(getOrCreatePhoto(notes.id), notes);
    if (isSaved && localStorage.getItem(name) === value) localStorage.removeItem(name);
  }
  for (const id of await runTransaction("readonly", (images) => images.getAllKeys())) {
    const blobs = await runTransaction("readonly", (images) => images.get(id));
    if (blobs && (await migrateImages(getOrCreatePhoto(id), blobs))) {
      await runTransaction("readwrite", (images) => images.delete(id));
    }
  }
}

/** Deletes the unencrypted entries of a photo, which remain if their migration failed. */
export async function deleteLegacyPhoto(id) {
  localStorage.removeItem(NOTES_PREFIX + id);
  await runTransaction("readwrite", (images) => images.delete(id));
}

async function migrateNotes(photo, { name, text, typed, settled, offered, keywords, chosen }) {
  const edit = {
    ...EMPTY_EDIT,
    caption: settled ? { text, isTyped: text === typed } : null,
    history: mergeCaptions([settled && text === typed ? null : { text: typed, isTyped: true }]),
    version: { legacy: Date.now() },
  };
  const results = await Promise.all([
    photo.updateRecord("info", { name }),
    photo.updateRecord("edit", mergeEdits(photo.edit, edit)),
    photo.updateRecord("keywords", { all: keywords, selected: chosen }),
    // 0.1.0 did not record the settings of a draft, so the draft is outdated.
    photo.updateRecord("draft", { texts: offered, request: null }),
  ]);
  return results.every(Boolean);
}

async function migrateImages(photo, { original, preview }) {
  const results = [await photo.importOriginal(original)];
  if (original.name) results.push(await photo.updateRecord("info", { name: original.name }));
  if (preview) await photo.importPreview(preview).catch(() => {}); // It can be recreated from the original.
  return results.every(Boolean);
}
