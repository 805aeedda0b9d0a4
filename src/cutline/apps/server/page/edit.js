// The "edit" record of a photo: the caption that the user typed or picked, and the ones that it replaced.

export const EMPTY_EDIT = {
  caption: null, // { text, isTyped }, or null while the model's best draft is shown.
  history: [], // Replaced captions, newest first. They are shown as alternatives.
  version: {}, // A version vector: the number of changes, by tab id.
  modifiedAt: 0,
};

const TAB_ID = crypto.getRandomValues(new Uint32Array(1))[0].toString(36);

/** Returns `edit` with a new `caption`. With `keepPrevious`, the previous caption goes into the history. */
export function setCaption(edit, caption, keepPrevious) {
  return {
    caption,
    history: keepPrevious ? mergeCaptions([edit.caption, ...edit.history]) : edit.history,
    version: { ...edit.version, [TAB_ID]: (edit.version[TAB_ID] ?? 0) + 1 },
    modifiedAt: Date.now(),
  };
}

/** Returns whichever edit descends from the other. Of concurrent edits, the older caption goes into the history. */
export function mergeEdits(local, remote) {
  if (descendsFrom(remote, local)) return remote;
  if (descendsFrom(local, remote)) return local;
  // The text breaks a tie, so that both tabs choose the same caption.
  const getSortKey = (edit) => `${String(edit.modifiedAt).padStart(16, "0")} ${edit.caption?.text}`;
  const [older, newer] = getSortKey(local) < getSortKey(remote) ? [local, remote] : [remote, local];
  const version = { ...older.version };
  for (const [tabId, count] of Object.entries(newer.version)) version[tabId] = Math.max(count, version[tabId] ?? 0);
  return { ...newer, history: mergeCaptions([older.caption, ...newer.history, ...older.history]), version };
}

/** Drops null, blank and repeated captions. A text is typed if any of its occurrences is. */
export function mergeCaptions(captions) {
  const isTypedByText = new Map();
  for (const caption of captions) {
    if (caption?.text.trim()) isTypedByText.set(caption.text, isTypedByText.get(caption.text) || caption.isTyped);
  }
  return Array.from(isTypedByText, ([text, isTyped]) => ({ text, isTyped }));
}

function descendsFrom(edit, ancestor) {
  return Object.entries(ancestor.version).every(([tabId, count]) => (edit.version[tabId] ?? 0) >= count);
}
