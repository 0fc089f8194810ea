// Spins in `early`; in `late`, compiled only then, once a file "late" exists; ends on "end".
const { existsSync } = require("fs");
const body = "let sum = 0; for (let i = 0; i < n; i++) sum += Math.sqrt(i); return sum;";

const early = eval(`(function early(n) { ${body} })`);
while (!existsSync("late")) early(1e6);
const late = eval(`(function late(n) { ${body} })`);
while (!existsSync("end")) late(1e6);
