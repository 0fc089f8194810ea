// Compiles pair after pair of functions, and lets the collector have them: outerN calls innerN.
for (let number = 0; ; number++) {
  const outer = new Function(`
    function inner${number}(n) { let x = 1; for (let i = 0; i < n; i++) x = (x * 31 + i) | 0; return x }
    return function outer${number}() { return inner${number}(20000) + 1 }`)();
  for (const end = Date.now() + 300; Date.now() < end; ) outer();
  gc();
}
