/** Runs the writes to each name in order, skips superseded ones, and keeps failed ones for a retry. */
export class WriteQueue {
  #unsavedWrites = new Map();
  #errors = new Map();
  #tails = new Map();

  /** `onChange` is called after each write, whether it succeeded or failed. */
  constructor(onChange) {
    this.onChange = onChange;
  }

  get isEmpty() {
    return this.#unsavedWrites.size === 0;
  }

  get firstError() {
    return this.#errors.values().next().value ?? null;
  }

  hasWrite(name) {
    return this.#unsavedWrites.has(name);
  }

  /** Resolves to whether `name` is saved, once `write` and any write that superseded it have run. */
  async addWrite(name, write) {
    this.#unsavedWrites.set(name, write);
    const tail = Promise.resolve(this.#tails.get(name)).then(() => this.#runLatestWrite(name));
    this.#tails.set(name, tail);
    await tail;
    return !this.#errors.has(name);
  }

  retryWrites() {
    for (const name of this.#errors.keys()) this.addWrite(name, this.#unsavedWrites.get(name));
  }

  async #runLatestWrite(name) {
    const write = this.#unsavedWrites.get(name);
    if (!write) return;
    try {
      await write();
      this.#errors.delete(name);
      if (this.#unsavedWrites.get(name) === write) this.#unsavedWrites.delete(name);
    } catch (error) {
      this.#errors.set(name, error);
    }
    this.onChange();
  }
}
