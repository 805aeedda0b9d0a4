// The download for training: the summary of its contents, and the creation of the archive.

import { ConnectionError, postForm } from "./api.js";
import { createArchive } from "./dataset.js";
import { createElement, setLiveText } from "./dom.js";
import { createLimiter } from "./limiter.js";
import { describeExcluded, describeIncluded } from "./messages.js";

const ARCHIVE_NAME = "captions.tar";
const TRAIN_COMMAND = `cutline train ${ARCHIVE_NAME} --from default --out my-model`;
const URL_LIFETIME_MS = 600_000;

const button = document.querySelector("#download");
const includeDrafts = document.querySelector("#include-drafts");
const resultRegion = document.querySelector("#download-result");
const errorRegion = document.querySelector("#download-error");
const limitImages = createLimiter(2);
let isRunning = false;

export function renderDownload(photos) {
  const { included, excluded } = partitionPhotos(photos);
  button.disabled = !included.length;
  document.querySelector("#download-details").hidden = !photos.length;
  document.querySelector("#download-summary").textContent =
    `The download holds ${describeIncluded(included)}.${describeExcluded(excluded)} ` +
    "Location data and other metadata are removed.";
}

export async function downloadArchive(photos) {
  if (isRunning) return;
  isRunning = true;
  setLiveText(errorRegion, "");
  // A snapshot, since captions can change while the images are prepared.
  const { included, excluded } = partitionPhotos(
    photos.map((photo) => ({ photo, name: photo.info.name, text: photo.text, state: photo.state })),
  );
  try {
    const { samples, errorMessages } = await prepareSamples(included);
    if (!samples.length) throw new Error(errorMessages.join(" "));
    const archive = createArchive(samples);
    await archive.slice(-1).arrayBuffer(); // Rejects if the browser could not allocate the Blob.
    const href = URL.createObjectURL(archive);
    createElement("a", { href, download: ARCHIVE_NAME }).click();
    setTimeout(() => URL.revokeObjectURL(href), URL_LIFETIME_MS);
    // A page cannot tell whether the browser saved the file.
    const contents = `${describeIncluded(samples)}.${describeExcluded(excluded)}`;
    setLiveText(resultRegion, `Sent ${ARCHIVE_NAME} to your browser's downloads, with ${contents} To train: ${TRAIN_COMMAND}`);
    if (errorMessages.length) setLiveText(errorRegion, `Missing from ${ARCHIVE_NAME}: ${errorMessages.join(" ")}`);
  } catch (error) {
    setLiveText(resultRegion, "");
    setLiveText(errorRegion, `Nothing was downloaded. ${error.message}`);
  } finally {
    isRunning = false;
  }
}

function partitionPhotos(photos) {
  const isIncluded = ({ state }) => state === "corrected" || (state === "draft" && includeDrafts.checked);
  return { included: photos.filter(isIncluded), excluded: photos.filter((photo) => !isIncluded(photo)) };
}

/** An image that cannot be prepared is reported in `errorMessages`. A ConnectionError ends the download. */
async function prepareSamples(entries) {
  const errorMessages = [];
  let connectionError = null;
  let finishedCount = 0;

  async function prepareSample(entry) {
    if (connectionError) return null;
    setLiveText(resultRegion, `Preparing ${ARCHIVE_NAME}… ${finishedCount} of ${entries.length} finished.`);
    try {
      const image = await (await postForm("strip-metadata", { image: await entry.photo.loadOriginal() })).blob();
      return { ...entry, image, newSuffix: image.type === "image/png" ? ".png" : null };
    } catch (error) {
      if (error instanceof ConnectionError) connectionError = error;
      errorMessages.push(`${entry.name} (${error.message.replace(/\.$/, "")}).`);
      return null;
    } finally {
      finishedCount++;
    }
  }

  const samples = await Promise.all(entries.map((entry) => limitImages(() => prepareSample(entry))));
  if (connectionError) throw connectionError;
  return { samples: samples.filter(Boolean), errorMessages };
}
