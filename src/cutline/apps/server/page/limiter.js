/** Returns a function that runs async tasks in order, at most `maxConcurrency` at a time. */
export function createLimiter(maxConcurrency) {
  const queue = [];
  let runningCount = 0;
  return async function runTask(task) {
    if (runningCount < maxConcurrency) runningCount++;
    else await new Promise((resolve) => queue.push(resolve));
    try {
      return await task();
    } finally {
      if (queue.length) queue.shift()();
      else runningCount--;
    }
  };
}
