// AES-256-GCM with the server's storage key, which the page holds in memory only.
// An encrypted message is the nonce, then the ciphertext, as in storage_key.py.

import { postForm, sendRequest } from "./api.js";

const NONCE_BYTE_COUNT = 12;

/** Returns `keyId`, `encrypt` and `decrypt`. Both functions take bytes and resolve to an ArrayBuffer. */
export async function fetchCipher() {
  const { key_id: keyId, secret } = await (await sendRequest("storage/key", { method: "POST" })).json();
  const cipher = crypto.subtle ? await createBrowserCipher(decodeBase64(secret)) : createServerCipher(keyId);
  return { keyId, ...cipher };
}

async function createBrowserCipher(secret) {
  const key = await crypto.subtle.importKey("raw", secret, "AES-GCM", false, ["encrypt", "decrypt"]);
  return {
    async encrypt(plaintext) {
      const iv = crypto.getRandomValues(new Uint8Array(NONCE_BYTE_COUNT));
      const ciphertext = await crypto.subtle.encrypt({ name: "AES-GCM", iv }, key, plaintext);
      const message = new Uint8Array(NONCE_BYTE_COUNT + ciphertext.byteLength);
      message.set(iv);
      message.set(new Uint8Array(ciphertext), NONCE_BYTE_COUNT);
      return message.buffer;
    },
    decrypt(message) {
      const iv = message.slice(0, NONCE_BYTE_COUNT);
      return crypto.subtle.decrypt({ name: "AES-GCM", iv }, key, message.slice(NONCE_BYTE_COUNT));
    },
  };
}

/** Browsers disable WebCrypto over plain HTTP, except on loopback. */
function createServerCipher(keyId) {
  async function postBytes(path, bytes) {
    return (await postForm(path, { content: new Blob([bytes]), key_id: keyId })).arrayBuffer();
  }
  return {
    encrypt: (plaintext) => postBytes("storage/encrypt", plaintext),
    decrypt: (message) => postBytes("storage/decrypt", message),
  };
}

export function encodeBase64(buffer) {
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

export function decodeBase64(text) {
  return Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
}
