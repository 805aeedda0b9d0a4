// Promises for an IndexedDB database that has one object store, "images".

/** Returns a function that runs `createRequest(objectStore)` in a transaction and resolves to its result. */
export function connectDatabase(name) {
  let connection;
  return async function runTransaction(mode, createRequest) {
    connection ??= openDatabase(name);
    const transaction = (await connection).transaction("images", mode);
    const request = createRequest(transaction.objectStore("images"));
    await waitForEvent(transaction, "complete");
    return request.result;
  };
}

async function openDatabase(name) {
  const request = indexedDB.open(name);
  request.onupgradeneeded = () => request.result.createObjectStore("images");
  await waitForEvent(request, "success");
  return request.result;
}

function waitForEvent(target, eventType) {
  return new Promise((resolve, reject) => {
    target.addEventListener(eventType, resolve);
    target.onerror = target.onabort = () => reject(new Error(target.error?.message || "IndexedDB failed"));
  });
}
