// Requests to the server. URLs are relative, so that the page works under a proxy's path prefix.

import { createLimiter } from "./limiter.js";

const HEALTH_POLL_INTERVAL_MS = 1000;
const GATEWAY_ERROR_STATUSES = [502, 503, 504];
const reconnectListeners = [];
let isPollingHealth = false;

/** The server did not respond, as opposed to refusing the request. */
export class ConnectionError extends Error {
  message = "The server does not answer. Is cutline serve still running?";
}

/** Runs background requests. A browser opens six connections, and one stays free for the user's next action. */
export const limitRequests = createLimiter(5);

export async function fetchModels() {
  return (await (await sendRequest("v1/models")).json()).data;
}

/** Posts `fields` as a form, omitting empty values. An array becomes a repeated field. */
export function postForm(path, fields, signal) {
  const body = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values].flat()) if (value) body.append(name, value);
  }
  return sendRequest(path, { method: "POST", body, signal });
}

/** Calls `listener` whenever the server responds again after an outage. */
export function addReconnectListener(listener) {
  reconnectListeners.push(listener);
}

export async function sendRequest(path, options = {}) {
  for (;;) {
    const response = await fetch(path, options).catch(() => null);
    options.signal?.throwIfAborted();
    if (response?.ok) return response;
    if (!response || GATEWAY_ERROR_STATUSES.includes(response.status)) {
      pollHealth();
      throw new ConnectionError();
    }
    if (response.status !== 429) {
      const body = await response.json().catch(() => ({}));
      const message = body.error?.message ?? `the server answered ${response.status}`;
      throw new Error(message[0].toUpperCase() + message.slice(1));
    }
    await sleep(1000 * (Number(response.headers.get("Retry-After")) || 1));
  }
}

/** A request that fails while the server is healthy is no outage: retrying it automatically could loop. */
async function pollHealth() {
  if (isPollingHealth) return;
  isPollingHealth = true;
  let wasUnreachable = false;
  while (!(await fetch("health").catch(() => null))?.ok) {
    wasUnreachable = true;
    await sleep(HEALTH_POLL_INTERVAL_MS);
  }
  isPollingHealth = false;
  if (wasUnreachable) reconnectListeners.forEach((listener) => listener());
}

function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
