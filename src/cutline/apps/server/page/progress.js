// The status line, with the progress of captioning and the button that retries every failure.

import { setLiveText } from "./dom.js";
import { describeStatus } from "./messages.js";

const statusRegion = document.querySelector("#status");
const progressBar = document.querySelector("progress");
const retryButton = document.querySelector("#retry-all");
const batch = new Set(); // The photos that have been busy since the page was last idle.

/** With `isLoading`, the photos are not yet all read from storage. */
export function renderProgress(photos, isLoading) {
  const busyPhotos = photos.filter((photo) => photo.isBusy);
  if (!busyPhotos.length) batch.clear();
  busyPhotos.forEach((photo) => batch.add(photo));
  const finishedPhotos = photos.filter((photo) => batch.has(photo) && !photo.isBusy);
  const totalCount = finishedPhotos.length + busyPhotos.length;

  progressBar.hidden = !busyPhotos.length;
  if (busyPhotos.length) {
    progressBar.max = totalCount;
    progressBar.value = finishedPhotos.length;
    const failedCount = finishedPhotos.filter((photo) => photo.failure).length;
    const failures = failedCount ? `, ${failedCount} failed` : "";
    setLiveText(statusRegion, `Writing captions… ${finishedPhotos.length - failedCount} of ${totalCount} done${failures}.`);
  } else {
    setLiveText(statusRegion, isLoading ? "Loading stored images…" : describeStatus(photos));
  }

  const retryCount = isLoading ? 0 : photos.filter((photo) => photo.canRetry).length;
  retryButton.hidden = !retryCount;
  retryButton.textContent = `Retry all (${retryCount})`;
}
