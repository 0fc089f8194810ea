// Each way in which V8 runs a function. The natives only hold a function in its tier.
'use strict';
const vm = require('vm');
const { spin, run } = require('./witness');

// A chain of three calls, each in the middle of its function. Optimizers inline the inner two.
function chain(tier, padding = '') {
  const source = `
    function ${tier}Inner(n) {
      n += 1;
      if (n & 1) n += spin();
      else n -= spin();
      return n;
    }
    function ${tier}Middle(n) {
      n += 2;
      return ${tier}Inner(n) +
        ${tier}Inner(n + 1);
    }
    function ${tier}Outer(n) {
      ${padding}
      n += ${tier}Middle(n);
      return n;
    }
    return [${tier}Outer, ${tier}Middle, ${tier}Inner];`;
  return vm.compileFunction(source, ['spin'], { filename: `/made/${tier}.js` })(spin);
}

function held(tier, prepare, compile, padding) {
  const functions = chain(tier, padding);
  functions.forEach(prepare);
  for (let i = 0; i < 4; i++) functions[0](i);
  compile(functions);
  functions[0](0);
  return () => functions[0](0);
}

const never = (f) => %NeverOptimizeFunction(f);
const prepare = (f) => %PrepareFunctionForOptimization(f);
const baseline = (functions) => functions.forEach((f) => %CompileBaseline(f));
const turbofan = (f) => %OptimizeFunctionOnNextCall(f);
const hasMaglev = process.config.variables.v8_enable_maglev && parseInt(process.versions.node) >= 24;
const maglev = hasMaglev ? (f) => %OptimizeMaglevOnNextCall(f) : turbofan;
// So many constants and feedback slots that operands take two bytes.
const wide = Array.from({ length: 300 }, (_, at) => `n += Math.p${at} | 0;`).join('\n');

class Cart {
  field = spin();
  constructor() {
    this.sum = this.total;
  }
  get total() {
    return this.#secret();
  }
  #secret() {
    return spin();
  }
}

const routes = {};
routes.inferred = function () {
  return [1].map(() =>
    spin());
};

function* generator() {
  yield 1;
  yield spin();
}

async function resumed() {
  await null;
  spin();
}

// Its optimized frame is marked for deoptimization while it waits for its callee.
function doomedCallee(doom) {
  if (doom) %DeoptimizeFunction(doomed);
  return spin();
}
function doomedInlined(doom) {
  return doomedCallee(doom) + 1;
}
function doomed(doom) {
  const first = doomedInlined(doom);
  return first + Math.abs(first) + Date.now();
}
never(doomedCallee);
function deoptimized(optimize) {
  [doomed, doomedInlined].forEach(prepare);
  optimize(doomed);
  doomed(true);
}

// (import "m" "f" (func)) (func (export "call") call 0)
const wasm = new WebAssembly.Instance(
  new WebAssembly.Module(
    Buffer.from('0061736d01000000010401600000020701016d0166000003020100070801046361' +
      '6c6c00010a0601040010000b', 'hex')),
  { m: { f: function fromWasm() { spin(); } } });

const many = Array.from({ length: 90 }, (_, at) => `v${at}`);
const withManyLocals = new Function('spin', `return function manyLocals() {
  let ${many}; spin(); return () => [${many}]; }\n//# sourceURL=/made/locals.js`)(spin);
const withOddLines = vm.compileFunction(
  '// \u{1F600} \u010a\r\n\r\u2028\nreturn function gr\u00f6\u00dfe\u0394() {\r\n spin(); }',
  ['spin'], { filename: '/made/odd.js', lineOffset: 100 })(spin);

function patterns() {
  return /(a+)+b/.test('a'.repeat(15));
}

const cases = [
  held('interpreted', never, () => {}, wide),
  held('baseline', never, baseline, wide),
  held('maglev', prepare, ([outer]) => maglev(outer)),
  held('turbofan', prepare, ([outer]) => turbofan(outer)),
  () => new Cart(),
  routes.inferred,
  () => [...generator()],
  resumed,
  () => deoptimized(turbofan),
  () => deoptimized(maglev),
  () => wasm.exports.call(),
  withManyLocals,
  withOddLines,
  patterns,
];
import('./module.mjs').then((module) => run([...cases, module.exported]));
