// Where every case ends. It prints V8's own account of each stack, and then spends time below it.
'use strict';
const fs = require('fs');

const seen = new Set();
const state = { steps: 0, tells: false };
Error.stackTraceLimit = Infinity;

function tell() {
  Error.prepareStackTrace = (_, sites) => sites;
  const sites = new Error().stack.slice(2);
  Error.prepareStackTrace = undefined;
  const own = sites.filter((site) => site.getScriptNameOrSourceURL() && !site.isAsync());
  const frames = own.map((s) => [s.getFunctionName(), s.getScriptNameOrSourceURL(), s.getLineNumber()]);
  const line = JSON.stringify(frames.filter(([, file]) => !file.startsWith('wasm:')));
  if (!seen.has(line)) fs.writeSync(1, `${line}\n`);
  seen.add(line);
}

function spin() {
  if (state.tells) tell();
  let x = 1;
  for (let i = 0; i < state.steps; i++) x = (x * 31 + (x >>> 7)) | 0;
  return x;
}
%NeverOptimizeFunction(spin);

// Runs them in turn for ever. Some take the next turn from a callback of their own.
async function run(cases) {
  state.steps = 10000;
  for (let round = 0; ; round++) {
    state.tells = round < 3;
    for (const each of cases) await each();
    if (round === 2) fs.writeSync(1, 'ready\n');
  }
}

module.exports = { spin, run };
