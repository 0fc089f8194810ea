// Functions of one shape come and go, so that each takes the memory of an earlier one. A stack
// tells which must be on it: the number in their names is that of its `rung` frames.
'use strict';
const vm = require('vm');

const RUNGS = 7;

function spin() {
  let x = 1;
  for (let i = 0; i < 500; i++) x = (x * 31 + (x >>> 7)) | 0;
  return x;
}

function rung(left, work) {
  return left > 1 ? rung(left - 1, work) + 1 : work();
}
[spin, rung].forEach((f) => %NeverOptimizeFunction(f));

// It outlives what is inlined into it, and is compiled anew for each.
function host(callee) {
  return callee() + 1;
}

function round(serial) {
  const n = 1 + (serial % RUNGS);
  const [outer, inner] = vm.compileFunction(
    `function inner${n}() { return spin() + 1; } function outer${n}() { return inner${n}() + 1; }
     return [outer${n}, inner${n}]; // ${serial + 1e6}`, ['spin'], { filename: `/made/${n}.js` })(spin);
  const work = () => {
    for (const end = Date.now() + 5; Date.now() < end; ) host(outer);
  };
  %NeverOptimizeFunction(work);
  %ClearFunctionFeedback(host);
  [host, outer, inner].forEach((f) => %PrepareFunctionForOptimization(f));
  rung(n, work);
  %CompileBaseline(outer);
  %CompileBaseline(inner);
  rung(n, work);
  %OptimizeFunctionOnNextCall(host);
  rung(n, work);
  %DeoptimizeFunction(host);
}

console.log('ready');
for (let serial = 0; ; serial++) {
  round(serial);
  gc();
}
