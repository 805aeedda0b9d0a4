// The list of photos and their cards, with removal and its undo.

import { Card } from "./card.js";
import { setLiveText } from "./dom.js";
import { formatCount } from "./messages.js";
import { deleteLegacyPhoto } from "./migration.js";
import { Photo } from "./photo.js";

const container = document.querySelector("#cards");
const removedBar = document.querySelector("#removed");
const fileInput = document.querySelector("#files");

export class Gallery {
  #photos = new Map();
  #cards = new Map();
  #context;
  #addedCount = 0;

  /** `onChange()` is called after any change to a photo or to the list. */
  constructor(store, getSettings, onChange) {
    this.onChange = onChange;
    this.#context = { store, getSettings, onChange: (photo) => this.#renderPhoto(photo) };
    document.querySelector("#undo-remove").onclick = () => this.#undoRemoval();
    document.querySelector("#delete-removed").onclick = () => this.#confirmDeletion(this.removedPhotos);
    document.querySelector("#clear").onclick = () => this.#confirmDeletion([...this.#photos.values()]);
  }

  /** The photos that have a card, oldest first. */
  get visiblePhotos() {
    return Array.from(container.children, (root) => this.#photos.get(root.dataset.id));
  }

  /** In order of removal. */
  get removedPhotos() {
    const photos = [...this.#photos.values()].filter((photo) => photo.isRemoved);
    return photos.sort((first, second) => first.info.removedAt - second.info.removedAt);
  }

  getOrCreatePhoto(id) {
    if (!this.#photos.has(id)) this.#photos.set(id, new Photo(id, this.#context));
    return this.#photos.get(id);
  }

  addFiles(files) {
    const photos = files.map((file) => {
      const photo = this.getOrCreatePhoto(this.#createPhotoId());
      photo.updateRecord("info", { name: file.name });
      photo.importOriginal(file);
      photo.requestCaptions();
      return photo;
    });
    this.#cards.get(photos[0]?.id)?.root.scrollIntoView({ block: "nearest" });
  }

  deletePhoto(id) {
    if (!this.#photos.has(id)) return;
    this.#photos.get(id).delete();
    this.#photos.delete(id);
    this.#disposeCard(id);
    this.onChange();
  }

  renderCards() {
    this.#cards.forEach((card) => card.render());
    this.onChange();
  }

  renderRemovedBar() {
    const photos = this.removedPhotos;
    removedBar.hidden = !photos.length;
    const others = photos.length > 1 ? ` and ${photos.length - 1} more` : "";
    setLiveText(removedBar.firstElementChild, photos.length ? `Removed ${photos.at(-1).info.name}${others}.` : "");
  }

  /** Ids sort by time. The random part keeps the ids of two tabs distinct. */
  #createPhotoId() {
    const sequenceNumber = String(this.#addedCount++).padStart(6, "0");
    return `${Date.now()}-${sequenceNumber}-${Math.random().toString(36).slice(2, 6)}`;
  }

  #renderPhoto(photo) {
    if (photo.isRemoved) this.#disposeCard(photo.id);
    else (this.#cards.get(photo.id) ?? this.#createCard(photo)).render();
    this.onChange();
  }

  #createCard(photo) {
    const card = new Card(photo, () => this.#removePhoto(card));
    this.#cards.set(photo.id, card);
    let previous = container.lastElementChild;
    while (previous && previous.dataset.id > photo.id) previous = previous.previousElementSibling;
    if (previous) previous.after(card.root);
    else container.prepend(card.root);
    return card;
  }

  #disposeCard(id) {
    this.#cards.get(id)?.dispose();
    this.#cards.delete(id);
  }

  #removePhoto({ photo, root }) {
    const neighbor = root.nextElementSibling ?? root.previousElementSibling;
    photo.remove();
    (neighbor?.querySelector(".remove") ?? fileInput).focus();
  }

  #undoRemoval() {
    const photo = this.removedPhotos.at(-1);
    photo.restore();
    this.#cards.get(photo.id).findElement(".remove").focus();
  }

  #confirmDeletion(photos) {
    if (!confirm(`Permanently delete ${formatCount(photos.length, "image")}, with the captions?`)) return;
    for (const { id } of photos) {
      this.deletePhoto(id);
      deleteLegacyPhoto(id);
    }
    fileInput.focus();
  }
}
