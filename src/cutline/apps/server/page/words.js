// The row of words under a photo. Activating one requests the caption's heatmaps, which can take seconds.
// After that, hovering over a word or moving the focus to it shows its heatmap.

import { postForm } from "./api.js";
import { createElement, renderList, setLiveText } from "./dom.js";

const HINT = "Select a word to see where the model looked.";
const LOADING_MESSAGE = "Finding where the model looked. This can take several seconds…";
const REGION_NAMES = [
  ["top left", "top", "top right"],
  ["left", "centre", "right"],
  ["bottom left", "bottom", "bottom right"],
];

export class WordToolbar {
  #requestFields = {};
  #explanation = null;
  #controller = null;
  #activeIndex = null;

  constructor(root) {
    this.toolbar = root.querySelector(".words");
    this.heatmap = root.querySelector(".heatmap");
    this.note = root.querySelector(".note");
    this.toolbar.onkeydown = (event) => this.#handleKey(event);
  }

  /** Shows the words of `requestFields.caption`. No request is sent until a word is activated. */
  setCaption(image, requestFields) {
    this.image = image;
    if (JSON.stringify(requestFields) === JSON.stringify(this.#requestFields)) return;
    this.cancelRequest();
    this.#requestFields = requestFields;
    this.#explanation = null;
    this.#renderWords(requestFields.caption.split(/\s+/).filter(Boolean));
    this.#setActiveIndex(null);
  }

  cancelRequest() {
    this.#controller?.abort();
    this.#controller = null;
  }

  #renderWords(texts) {
    this.toolbar.hidden = this.note.hidden = !texts.length;
    const tabStopIndex = Math.max(0, [...this.toolbar.children].indexOf(document.activeElement));
    renderList(this.toolbar, texts, () => createElement("button"), (button, text, index) => {
      button.textContent = text;
      button.tabIndex = index === Math.min(tabStopIndex, texts.length - 1) ? 0 : -1;
      button.onpointerenter = button.onfocus = () => this.#setActiveIndex(index);
      button.onclick = () => {
        if (!this.#explanation && !this.#controller) this.#fetchExplanation();
        this.#setActiveIndex(index);
      };
      button.onblur = () => this.#setActiveIndex(null);
      button.onpointerleave = (event) => {
        if (event.pointerType === "mouse") this.#setActiveIndex(null);
      };
    });
  }

  #handleKey(event) {
    if (event.key === "Escape") {
      this.cancelRequest();
      this.#setActiveIndex(null);
    }
    const buttons = [...this.toolbar.children];
    const index = buttons.indexOf(event.target);
    const indicesByKey = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: buttons.length - 1 };
    const nextButton = buttons[indicesByKey[event.key]];
    if (!nextButton) return;
    event.preventDefault();
    event.target.tabIndex = -1;
    nextButton.tabIndex = 0;
    nextButton.focus();
  }

  #setActiveIndex(index) {
    this.#activeIndex = index;
    this.#renderHeatmap();
  }

  async #fetchExplanation() {
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    this.#renderHeatmap();
    const explanation = await postForm("explain", { image: this.image, ...this.#requestFields }, signal)
      .then((response) => response.json())
      .catch((error) => ({ words: [], legend: error.message, hasFailed: true }));
    if (signal.aborted) return;
    this.#explanation = explanation;
    this.#controller = null;
    // The model may split the caption into words differently.
    if (explanation.words.length) this.#renderWords(explanation.words.map((word) => word.text));
    this.#renderHeatmap();
    if (explanation.hasFailed) this.#explanation = null; // The next activation retries.
  }

  #renderHeatmap() {
    const word = this.#explanation?.words[this.#activeIndex];
    for (const [index, button] of [...this.toolbar.children].entries()) {
      button.classList.toggle("highlighted", Boolean(word) && index === this.#activeIndex);
    }
    this.heatmap.hidden = !word;
    if (word) this.heatmap.src = word.light;
    const defaultNote = this.#controller ? LOADING_MESSAGE : HINT;
    setLiveText(this.note, word ? describeRegion(word) : (this.#explanation?.legend ?? defaultNote));
  }
}

/** `box` is the top region's left, top, right and bottom, from 0 to 1, or empty if all weights are zero. */
function describeRegion({ text, box, note }) {
  if (!box.length) return `“${text}” draws on no one part of the photo.`;
  // The cell of a 3 x 3 grid that contains the center of the box.
  const [column, row] = [0, 1].map((axis) => Math.min(2, Math.floor(1.5 * (box[axis] + box[axis + 2]))));
  return `“${text}” draws most on the ${REGION_NAMES[row][column]} of the photo${note ? ` (${note})` : ""}.`;
}
