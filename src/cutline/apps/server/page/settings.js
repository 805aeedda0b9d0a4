// The form for the model, the style and the level of detail.

const form = document.querySelector("#settings");
const controls = form.elements;
let models = [];
let currentSettings = readForm();

export function getSettings() {
  return currentSettings;
}

function readForm() {
  return { model: controls.model.value, style: controls.style.value, detail: controls.detail.checked };
}

/** Shows `settings`, with defaults for any value that the served models do not support. */
export function showSettings({ model: modelId, style, detail }) {
  const model = models.find(({ id }) => id === modelId) ?? models[0];
  if (!model) return; // The server has not answered yet.
  controls.model.value = model.id;
  controls.style.replaceChildren(new Option("plain", ""), ...model.styles.map((name) => new Option(name)));
  controls.style.value = model.styles.includes(style) ? style : "";
  controls.style.disabled = !model.styles.length;
  controls.detail.checked = Boolean(detail && model.reads_prompt);
  controls.detail.disabled = !model.reads_prompt;
  currentSettings = readForm();
}

export function showModels(servedModels) {
  models = servedModels;
  controls.model.replaceChildren(...models.map(({ id }) => new Option(id)));
  showSettings(currentSettings);
}

export function addSettingsListener(listener) {
  form.addEventListener("change", () => {
    showSettings(readForm());
    listener(getSettings());
  });
}
