const getElement = (id) => document.getElementById(id);

// Input this soon after a question appears was meant for the previous question.
const INPUT_DELAY_MS = 400;

let rater = sessionStorage.getItem("rater");
let assignment = null;
let previousAssignment = null;
let isBusy = false;
let acceptsAnswers = false;
let inputDelayTimer = null;

function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

// Throws an Error whose `status` is the HTTP status, or undefined if no response arrived.
async function postJson(path, body) {
  const response = await fetch(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ rater, ...body }),
  }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  // A reverse proxy sends its own errors as HTML.
  const content = await response.json().catch(() => undefined);
  if (response.ok && content !== undefined) return content;
  const message = content?.error?.message ?? `unexpected response from the server (HTTP ${response.status})`;
  throw Object.assign(new Error(message), { status: response.status });
}

function showError(message) {
  getElement("error").textContent = message;
  getElement("error").scrollIntoView();
}

// Ignores `action` while another runs, so that no input answers a question that is not yet displayed.
async function runExclusively(action) {
  if (isBusy) return;
  isBusy = true;
  getElement("error").textContent = "";
  try {
    await action();
  } catch (error) {
    showError(`That did not work: ${error.message}. Please try again.`);
  } finally {
    isBusy = false;
  }
}

function showView(view) {
  for (const id of ["welcome", "assignment", "end"]) getElement(id).hidden = id !== view;
  getElement("notice").textContent = "";
  getElement("toolbar").hidden = view === "welcome";
  getElement("back").disabled = !previousAssignment;
  getElement("leave").textContent = `Stop rating as ${rater}`;
  getElement(view).querySelector("h1").focus();
}

async function showAssignment(next, previous) {
  if (next) await renderAssignment(next);
  assignment = next;
  previousAssignment = previous;
  getElement("end-message").textContent = previousAssignment
    ? "Your answers are saved, and the study needs no more from you."
    : "The study already has all the answers that it needs.";
  showView(next ? "assignment" : "end");
}

function setAcceptsAnswers(value) {
  acceptsAnswers = value;
  for (const button of getElement("choices").children) button.setAttribute("aria-disabled", !value);
}

async function renderAssignment(fields) {
  const { image, image_digest, prompt, captions, choices, position, round_length, round, max_round_count } = fields;
  const imageElement = getElement("image").cloneNode();
  imageElement.src = `images/${image}?digest=${image_digest}`;
  await imageElement.decode().catch(() => {
    throw new Error("the picture did not load");
  });
  getElement("image").replaceWith(imageElement);
  // Screen readers read a heading, with its captions, when the focus moves to it. So it must be a new one.
  getElement("prompt").replaceWith(Object.assign(getElement("prompt").cloneNode(), { textContent: prompt }));
  getElement("captions").replaceChildren(
    ...captions.map((caption, index) => {
      const label = captions.length > 1 ? [createElement("b", `${"AB"[index]}:`), " "] : [];
      return createElement("p", ...label, createElement("bdi", caption || "(no caption)"));
    }),
  );
  getElement("choices").replaceChildren(
    ...choices.map((choice, index) => {
      const button = createElement("button", createElement("kbd", index + 1), " ", choice);
      // The second click of a double-click would answer the next question.
      button.onclick = (event) => {
        if (event.detail <= 1) submitAnswer(index + 1);
      };
      return button;
    }),
  );
  setAcceptsAnswers(false);
  clearTimeout(inputDelayTimer);
  inputDelayTimer = setTimeout(() => setAcceptsAnswers(true), INPUT_DELAY_MS);
  Object.assign(getElement("progress-bar"), { max: round_length, value: position - 1 });
  const rounds = max_round_count > 1 ? `, in round ${round} of up to ${max_round_count}` : "";
  getElement("position").textContent = `Question ${position} of ${round_length}${rounds}`;
}

function submitAnswer(choice) {
  if (!acceptsAnswers) return;
  runExclusively(async () => {
    let nextAssignment;
    try {
      nextAssignment = await postJson("answer", { assignment_id: assignment.id, choice });
    } catch (error) {
      // Without a response the answer may have been committed. Sending it again is idempotent.
      showError(
        error.status === 404
          ? "Your answer was not saved: this question is not in the study that is being served. Reload the page."
          : `Your answer may not have been saved: ${error.message}. Please give it again.`,
      );
      return;
    }
    await showAssignment(nextAssignment, assignment).catch(() => {
      showError("Your answer is saved, but the next picture did not load. Reload the page to continue.");
    });
  });
}

function formatGreeting(answerCount) {
  if (answerCount > 0) return `Continuing as ${rater}. Answers saved: ${answerCount}.`;
  return (
    `You are a new rater: this study has no answers from “${rater}”. ` +
    "If you have rated here before, choose “Stop rating” and enter the name that you used."
  );
}

function startSession() {
  return runExclusively(async () => {
    const progress = await postJson("progress");
    await showAssignment(await postJson("next"), progress.last_answered_assignment);
    getElement("notice").textContent = formatGreeting(progress.answer_count);
    sessionStorage.setItem("rater", rater);
  });
}

getElement("welcome").onsubmit = (event) => {
  event.preventDefault();
  if (isBusy) return; // The pending requests are for the current value of `rater`.
  rater = getElement("name").value.trim();
  startSession();
};

getElement("back").onclick = () => runExclusively(() => showAssignment(previousAssignment, null));

getElement("leave").onclick = () =>
  runExclusively(() => {
    sessionStorage.removeItem("rater");
    assignment = null;
    getElement("name").value = "";
    showView("welcome");
  });

document.onkeydown = (event) => {
  if (!assignment || !getElement("number-keys").checked) return;
  if (event.repeat || event.ctrlKey || event.altKey || event.metaKey) return;
  if (assignment.choices[event.key - 1]) submitAnswer(Number(event.key));
};

if (rater) await startSession();
if (getElement("toolbar").hidden) {
  getElement("name").value = rater ?? "";
  showView("welcome");
}
