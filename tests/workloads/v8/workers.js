// More isolates than the kernel has ranges for. The last starts when the program gets SIGUSR2.
'use strict';
const { Worker, isMainThread, workerData } = require('worker_threads');

if (isMainThread) {
  const start = (number) => new Worker(__filename, { workerData: number });
  const online = Array.from({ length: 10 }, (_, at) => new Promise((ok) => start(at).on('online', ok)));
  process.on('SIGUSR2', () => start(10));
  Promise.all(online).then(() => console.log('ready'));
} else {
  const work = new Function(`return function worker${workerData}() {
    let x = 1; for (let i = 0; i < 2e5; i++) x = (x * 31 + (x >>> 7)) | 0; return x; }`)();
  setInterval(work, 20);
}
