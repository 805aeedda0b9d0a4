// Sentences that summarize the states of the photos.

export function formatCount(count, noun) {
  return `${count} ${noun}${count === 1 ? "" : "s"}`;
}

/** Describes the photos when none is being captioned. */
export function describeStatus(photos) {
  if (!photos.length) return "";
  const counts = countStates(photos);
  const problems = listCounts([
    [counts.outdated, `${counts.outdated} outdated`],
    [counts.empty + counts.unfinished, `${formatCount(counts.empty + counts.unfinished, "image")} without a caption`],
    [counts.failed, `${formatCount(counts.failed, "image")} failed`],
  ]);
  return `${[`${formatCount(counts.corrected + counts.draft, "caption")} ready`, ...problems].join(", ")}.`;
}

/** Describes the contents of an archive, as in "3 images (1 corrected, 2 uncorrected drafts)". */
export function describeIncluded(photos) {
  const counts = countStates(photos);
  const parts = listCounts([
    [counts.corrected, `${counts.corrected} typed or picked by you`],
    [counts.draft, formatCount(counts.draft, "uncorrected draft")],
  ]);
  return photos.length ? `${formatCount(photos.length, "captioned image")} (${parts.join(", ")})` : "no images";
}

/** Returns a sentence with a leading space, or "" if `photos` is empty. */
export function describeExcluded(photos) {
  const counts = countStates(photos);
  const parts = listCounts([
    [counts.draft, formatCount(counts.draft, "uncorrected draft")],
    [counts.outdated, `${counts.outdated} outdated`],
    [counts.unfinished, `${counts.unfinished} unfinished`],
    [counts.empty, `${counts.empty} with an empty caption`],
    [counts.failed, `${counts.failed} failed`],
  ]);
  return parts.length ? ` Left out: ${parts.join(", ")}.` : "";
}

function countStates(photos) {
  const counts = { corrected: 0, draft: 0, outdated: 0, empty: 0, failed: 0, unfinished: 0 };
  for (const { state } of photos) counts[state]++;
  return counts;
}

function listCounts(entries) {
  return entries.filter(([count]) => count > 0).map(([, text]) => text);
}
