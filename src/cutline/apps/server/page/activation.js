// A button's action can move another button under the pointer or the focus. The second click of a double-click,
// or the auto-repeat of a held Enter key, would then activate that one too.

const DOUBLE_TAP_INTERVAL_MS = 400;
const DOUBLE_TAP_RADIUS_PX = 24;

export function ignoreRepeatedActivations() {
  let isTouch = false;
  let previousClick = null; // The last click, if it was on a button.

  /** Safari does not count taps in `detail`. */
  function isDoubleTap(event) {
    if (!isTouch || event.detail === 0) return false;
    const distance = Math.hypot(event.clientX - previousClick.clientX, event.clientY - previousClick.clientY);
    return event.timeStamp - previousClick.timeStamp < DOUBLE_TAP_INTERVAL_MS && distance < DOUBLE_TAP_RADIUS_PX;
  }

  function filterClick(event) {
    if (previousClick && (event.detail > 1 || isDoubleTap(event))) {
      cancelEvent(event);
    } else {
      previousClick = event.target.closest("button:not(.words *)") ? event : null; // Selecting a word moves nothing.
    }
  }

  function filterKey(event) {
    if (event.repeat && event.key === "Enter" && event.target.closest("button")) cancelEvent(event);
  }

  addEventListener("pointerdown", (event) => (isTouch = event.pointerType === "touch"), { capture: true });
  addEventListener("click", filterClick, { capture: true });
  addEventListener("keydown", filterKey, { capture: true });
}

function cancelEvent(event) {
  event.preventDefault();
  event.stopPropagation();
}
