// Sleeps below one function of each tier, having printed their objects' addresses.
'use strict';
const never = new Int32Array(new SharedArrayBuffer(4));

function interpreted(ms) {
  if (ms) console.log('ready');
  Atomics.wait(never, 0, 0, ms);
}
function baseline(ms) {
  interpreted(ms);
}
function inlined(ms) {
  baseline(ms);
}
function optimized(ms) {
  inlined(ms);
}

[interpreted, baseline].forEach((f) => %NeverOptimizeFunction(f));
[inlined, optimized].forEach((f) => %PrepareFunctionForOptimization(f));
optimized(0);
%CompileBaseline(baseline);
%OptimizeFunctionOnNextCall(optimized);
optimized(0);
gc();
[interpreted, baseline, optimized].forEach((f) => %DebugPrint(f));
optimized(1e9);
