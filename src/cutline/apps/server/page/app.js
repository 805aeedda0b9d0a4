// The entry point: connects the store, the gallery and the page's controls.

import { ignoreRepeatedActivations } from "./activation.js";
import { ConnectionError, addReconnectListener, fetchModels } from "./api.js";
import { setLiveText } from "./dom.js";
import { downloadArchive, renderDownload } from "./download.js";
import { Gallery } from "./gallery.js";
import { formatCount } from "./messages.js";
import { migrateLegacyPhotos, readLegacySettings } from "./migration.js";
import { renderProgress } from "./progress.js";
import { addSettingsListener, getSettings, showModels, showSettings } from "./settings.js";
import { Store } from "./store.js";

const findElement = (selector) => document.querySelector(selector);
const store = new Store({
  onRecord: applyRecord,
  onDelete: (photoId) => gallery.deletePhoto(photoId),
  onSettings: applySettings,
  onChange: scheduleRender,
});
const gallery = new Gallery(store, getSettings, scheduleRender);
let isLoading = true;
let isRenderScheduled = false;
let loadError = null;
let unreadableCount = 0;

function applyRecord(photoId, kind, record) {
  const photo = gallery.getOrCreatePhoto(photoId);
  photo.applyRecord(kind, record);
  if (!isLoading) photo.loadPreview();
}

/** The tab that changed the settings requests the captions. This one restarts only its own requests. */
function applySettings(settings) {
  showSettings(settings);
  for (const photo of gallery.visiblePhotos) if (photo.isBusy) photo.requestCaptions();
  gallery.renderCards();
}

function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    renderPage();
  });
}

function renderPage() {
  const photos = gallery.visiblePhotos;
  renderProgress(photos, isLoading);
  renderDownload(isLoading ? [] : photos);
  gallery.renderRemovedBar();
  setLiveText(findElement("#problem"), describeProblems());
  findElement("#cards").hidden = isLoading;
  findElement("#clear").disabled = !photos.length || isLoading;
  document.body.classList.toggle("empty", !photos.length);
}

function describeProblems() {
  const problems = [];
  if (loadError) problems.push(`The page did not load completely. ${loadError.message}`);
  if (store.error && !isLoading) {
    problems.push(`Your work is not saved in the browser, so download it before you leave. ${store.error.message}`);
  }
  if (unreadableCount) {
    problems.push(
      `${formatCount(unreadableCount, "stored image")} cannot be decrypted with this server's key. Nothing was ` +
        "deleted: to open your work, serve this page with the same page-storage.key as before.",
    );
  }
  return problems.join("\n");
}

/** Reads the models and the stored work, then requests every caption that is missing or outdated. */
async function loadPage() {
  try {
    showModels(await fetchModels());
    await loadStoredWork();
    loadError = null;
  } catch (error) {
    loadError = error;
  }
  isLoading = false;
  if (!(loadError instanceof ConnectionError)) {
    for (const photo of gallery.visiblePhotos) if (photo.needsCaptions) photo.requestCaptions();
  }
  gallery.renderCards();
}

async function loadStoredWork() {
  await store.synchronize();
  unreadableCount = store.countUnreadablePhotos();
  const legacySettings = readLegacySettings();
  if (legacySettings) {
    showSettings(legacySettings);
    store.saveSettings(legacySettings);
  }
  for (const photo of [...gallery.visiblePhotos, ...gallery.removedPhotos]) await photo.loadPreview();
  await migrateLegacyPhotos((id) => gallery.getOrCreatePhoto(id));
}

let pageLoad = loadPage();

function scheduleLoad() {
  pageLoad = pageLoad.then(loadPage);
}

async function addFiles([...files]) {
  await pageLoad;
  gallery.addFiles(files);
}

ignoreRepeatedActivations();
addReconnectListener(scheduleLoad);
addEventListener("pageshow", (event) => {
  if (event.persisted) scheduleLoad(); // A page in the back-forward cache receives no storage events.
});
addEventListener("storage", ({ key, newValue }) => {
  // This rejects only if the server is unreachable. The entry is then read again on reconnection.
  if (key !== null) store.readEntry(key, newValue).catch(() => {});
});
addEventListener("beforeunload", (event) => {
  if (store.hasUnsavedChanges) event.preventDefault();
});
addSettingsListener((settings) => {
  store.saveSettings(settings);
  for (const photo of gallery.visiblePhotos) photo.requestCaptions();
});

findElement("#files").onchange = ({ target }) => {
  addFiles(target.files);
  target.value = "";
};
findElement("#retry-all").onclick = () => {
  for (const photo of gallery.visiblePhotos) if (photo.canRetry) photo.retry();
};
findElement("#include-drafts").onchange = scheduleRender;
findElement("#download").onclick = () => downloadArchive(gallery.visiblePhotos);
document.onpaste = (event) => {
  const { files, types } = event.clipboardData;
  // Word processors copy a picture of the text along with it.
  if (!files.length || (types.includes("text/plain") && event.target.matches?.("textarea, form input"))) return;
  event.preventDefault();
  addFiles(files);
};
document.ondragover = document.ondragleave = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.toggle("dragging", event.type === "dragover");
  if (event.type === "drop") addFiles(event.dataTransfer.files);
};
