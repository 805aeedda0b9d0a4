// The view of one photo, with its caption, alternatives and keywords.

import { createElement, renderList, setLiveText } from "./dom.js";
import { WordToolbar } from "./words.js";

const STATE_LABELS = { draft: "Draft", outdated: "Outdated", empty: "No caption", unfinished: "Not captioned" };

export class Card {
  #replacesAll = false;

  /** `onRemove(card)` is called when the user presses Remove. */
  constructor(photo, onRemove) {
    this.photo = photo;
    this.root = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.root.dataset.id = photo.id;
    this.wordToolbar = new WordToolbar(this.root);
    this.editor = this.findElement("textarea");
    this.keywordInput = this.findElement("input");

    this.findElement(".remove").onclick = () => onRemove(this);
    this.findElement(".propose").onclick = () => this.#proposeKeywords();
    this.findElement(".retry").onclick = () => {
      this.editor.focus();
      photo.retry({ isUrgent: true });
    };
    this.findElement(".undo-pick").onclick = () => {
      this.editor.focus({ preventScroll: true });
      photo.undoPick();
    };
    this.editor.onbeforeinput = () => {
      const { selectionStart, selectionEnd, value } = this.editor;
      this.#replacesAll = selectionEnd - selectionStart === value.length;
    };
    this.editor.oninput = () => photo.typeCaption(this.editor.value, this.#replacesAll);
    this.keywordInput.oninput = () => photo.updateRecord("keywords", { input: this.keywordInput.value });
    this.findElement("form").onsubmit = (event) => {
      event.preventDefault();
      const word = this.keywordInput.value.trim();
      photo.updateRecord("keywords", { input: "" });
      if (word && !photo.keywords.selected.includes(word)) photo.setKeyword(word, true);
    };
  }

  findElement(selector) {
    return this.root.querySelector(selector);
  }

  dispose() {
    this.wordToolbar.cancelRequest();
    URL.revokeObjectURL(this.findElement(".preview").src);
    this.root.remove();
  }

  render() {
    const { info, text, preview, failure, isBusy, state } = this.photo;
    this.findElement("h2").textContent = this.root.ariaLabel = info.name;
    this.findElement(".remove").ariaLabel = `Remove ${info.name}`;
    this.editor.ariaLabel = `Caption of ${info.name}`;
    this.root.classList.toggle("no-preview", !preview);
    this.root.classList.toggle("busy", isBusy);
    this.root.classList.toggle("outdated", state === "outdated");

    const image = this.findElement(".preview");
    if (preview && !image.src) image.src = URL.createObjectURL(preview);
    image.hidden = !preview;
    image.alt = text || info.name;

    if (this.editor.value !== text) this.editor.value = text;
    this.editor.hidden = !preview && !isBusy && !text && !this.photo.edit.caption;
    this.findElement(".state").textContent = this.#getStateLabel();
    this.findElement(".undo-pick").hidden = !this.photo.canUndoPick;
    setLiveText(this.findElement(".error"), failure?.message ?? "");
    this.findElement(".retry").hidden = !this.photo.canRetry;
    const { model, style } = this.photo.context.getSettings();
    this.wordToolbar.setCaption(preview, { caption: preview ? text : "", model, style });
    this.#renderAlternatives();
    this.#renderKeywords();
  }

  #getStateLabel() {
    const { isBusy, state, edit } = this.photo;
    if (isBusy) return state === "outdated" ? "Outdated, rewriting…" : "Writing…";
    if (state === "corrected") return edit.caption.isTyped ? "Edited" : "Picked";
    return STATE_LABELS[state] ?? "";
  }

  #renderAlternatives() {
    const { alternatives, draft, hasCurrentDraft } = this.photo;
    const isOutdated = draft.texts.length > 0 && !hasCurrentDraft;
    this.findElement(".alternatives").hidden = !alternatives.length;
    this.findElement(".alternatives h3").textContent = isOutdated ? "Alternatives (outdated)" : "Alternatives";
    const createItem = () => createElement("li", {}, createElement("button", { dir: "auto" }));
    renderList(this.findElement("ul"), alternatives, createItem, ({ firstChild: button }, caption) => {
      button.textContent = caption.text;
      button.classList.toggle("typed", caption.isTyped);
      button.onclick = () => {
        this.photo.pickCaption(caption);
        this.editor.focus({ preventScroll: true });
      };
    });
  }

  #renderKeywords() {
    const { all, selected, input } = this.photo.keywords;
    if (this.keywordInput.value !== input) this.keywordInput.value = input;
    this.findElement(".propose").textContent = this.photo.isProposing ? "Looking…" : "Propose keywords";
    renderList(this.findElement(".chips"), all, () => createElement("button"), (button, word) => {
      button.textContent = word;
      button.ariaPressed = selected.includes(word);
      button.onclick = () => this.photo.setKeyword(word, !selected.includes(word));
    });
  }

  async #proposeKeywords() {
    const hasProposals = await this.photo.proposeKeywords();
    if (hasProposals && document.activeElement === this.findElement(".propose")) {
      this.findElement(".chips button").focus();
    }
  }
}
