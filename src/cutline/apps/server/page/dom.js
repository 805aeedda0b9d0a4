/** Returns a new element. Strings in `children` become text nodes, never markup. */
export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Gives `parent` one child for each of `items`. Children are reused, so the focused one keeps the focus. */
export function renderList(parent, items, createChild, updateChild) {
  while (parent.children.length > items.length) parent.lastElementChild.remove();
  items.forEach((item, index) => updateChild(parent.children[index] ?? parent.appendChild(createChild()), item, index));
}

/** Skips an unchanged `text`, since a screen reader announces every write to a live region. */
export function setLiveText(region, text) {
  if (region.textContent !== text) region.textContent = text;
}
