
// The controls, the figures and the table. Names reach the page only through textContent.
const TABLE_ROWS = 30;
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const tree = new Tree(data);
const graph = new Graph(tree, byId("graph"), byId("scroller"), data);
const sums = tree.sides.map(side => tree.sums(side));
const whole = tree.sides[0].total[0] || 1;

const percent = weight => `${(100 * weight / whole).toFixed(weight && weight < whole / 1000 ? 3 : 1)}%`;
const points = weight => `${weight > 0 ? "+" : ""}${(100 * weight / whole).toFixed(1)}`;

function add(parent, tag, text = "") {
  const child = parent.appendChild(document.createElement(tag));
  child.textContent = text;
  return child;
}

function figuresOf(node) {
  const {name, kind, file} = tree.functionOf(node), [now, before] = tree.sides;
  const amount = now.total[node].toLocaleString("en", {maximumFractionDigits: data.decimals});
  const lines = [name, `${percent(now.total[node])} (${amount} ${data.unit}), self ${percent(now.own[node])}`];
  if (data.hasBase) {
    lines.push(`${percent(before.total[node])} in the base: ${points(now.total[node] - before.total[node])} points`);
  }
  return node ? [...lines, file ? `${kind}, ${file}` : kind] : lines;
}

function select(node) {
  graph.selected = node;
  byId("details").textContent = figuresOf(node).join(" · ");
}

function zoom(node) {
  graph.zoomed = node;
  byId("reset").disabled = !node;
  select(node);
  graph.lay();
}

function matcher(query) {
  const pattern = /^\/(.+)\/$/.exec(query);
  if (!pattern) return name => name.toLowerCase().includes(query.toLowerCase());
  const expression = new RegExp(pattern[1]);
  return name => expression.test(name);
}

function search() {
  const query = byId("search").value;
  graph.matches = null;
  byId("matched").value = "";
  try {
    if (query) {
      const isMatch = matcher(query);
      graph.matches = tree.functions.slice(0, -1).map(({name}) => isMatch(name));
      byId("matched").value = `${percent(tree.weightWith(graph.matches, graph.side))} matched`;
    }
  } catch {
    byId("matched").value = "not a regular expression";
  }
  graph.draw();
}

function fillTable() {
  const [now, before] = sums;
  const rank = data.hasBase ? n => Math.abs(now.own[n] - before.own[n]) : n => now.own[n];
  const numbers = [...tree.functions.keys()].filter(n => tree.functions[n].isCode);
  numbers.sort((a, b) => rank(b) - rank(a) || now.total[b] - now.total[a]);
  const table = byId("top"), changes = data.hasBase ? ["Change"] : [];
  table.caption.textContent = data.hasBase ? "Functions that changed most" : "Top functions";
  for (const heading of ["Self", ...changes, "Total", ...changes, "Function", "File"]) {
    add(table.tHead.rows[0], "th", heading);
  }
  for (const n of numbers.slice(0, TABLE_ROWS)) {
    const row = add(table.tBodies[0], "tr"), {name, file} = tree.functions[n];
    for (const column of ["own", "total"]) {
      add(row, "td", percent(now[column][n]));
      if (data.hasBase) add(row, "td", points(now[column][n] - before[column][n]));
    }
    add(add(row, "td"), "button", name).onclick = () => {
      byId("search").value = `/^${name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$/`;
      search();
      byId("search").scrollIntoView({block: "nearest"});
    };
    add(row, "td", file);
  }
}

function fillLegend() {
  const entries = data.hasBase
    ? [["shrank", changeColour(-0.7)], ["same share", changeColour(0)], ["grew", changeColour(0.7)]]
    : data.hues.map(([kind, hue]) => [kind, kindColour(hue)]);
  for (const [label, colour] of entries) add(byId("legend"), "li", label).style.background = colour;
}

function toggle(id) {
  const isPressed = byId(id).getAttribute("aria-pressed") !== "true";
  byId(id).setAttribute("aria-pressed", isPressed);
  return isPressed;
}

// Where an arrow key leads: to the caller, the widest callee, or the next frame in the row.
function neighbour(node, key) {
  if (key === (graph.isIcicle ? "ArrowUp" : "ArrowDown")) return tree.parent[node];
  const depth = tree.depth[node] + (key === "ArrowUp" || key === "ArrowDown");
  const row = graph.boxes.filter(([each]) => tree.depth[each] === depth);
  if (depth > tree.depth[node]) {
    return row.filter(([each]) => tree.parent[each] === node).sort((a, b) => b[2] - a[2])[0]?.[0];
  }
  return row[row.findIndex(([each]) => each === node) + (key === "ArrowRight" ? 1 : -1)]?.[0];
}

graph.canvas.onkeydown = event => {
  if (event.key === "Enter" || event.key === " ") zoom(graph.selected);
  else if (event.key.startsWith("Arrow") && !event.altKey) {
    select(neighbour(graph.selected, event.key) ?? graph.selected);
    graph.reveal(graph.selected);
    graph.draw();
  } else return;
  event.preventDefault();
};

document.onkeydown = event => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const keys = event.target === byId("search")
    ? {Escape: () => { byId("search").value = ""; search(); graph.canvas.focus(); }}
    : {Escape: () => zoom(0), "/": () => byId("search").focus(),
       i: () => byId("icicle").click(), t: () => byId("theme").click()};
  const action = keys[event.key.length > 1 ? event.key : event.key.toLowerCase()];
  if (action) {
    action();
    event.preventDefault();
  }
};

graph.canvas.onmousemove = event => {
  const node = graph.nodeAt(event.offsetX, event.offsetY), tip = byId("tip");
  tip.hidden = node === undefined;
  if (tip.hidden) return;
  tip.textContent = figuresOf(node).join("\n");
  tip.style.left = "0";
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20), 0)}px`;
  tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 4)}px`;
};
graph.canvas.onmouseleave = () => { byId("tip").hidden = true; };
graph.canvas.onclick = event => {
  const node = graph.nodeAt(event.offsetX, event.offsetY);
  if (node !== undefined) zoom(node);
};
graph.canvas.onfocus = graph.canvas.onblur = graph.scroller.onscroll = () => graph.draw();
window.onresize = () => graph.lay();
byId("search").oninput = search;
byId("reset").onclick = () => zoom(0);
byId("icicle").onclick = () => { graph.isIcicle = toggle("icicle"); graph.lay(); };
byId("swap").onclick = () => { graph.side = tree.sides[+toggle("swap")]; zoom(0); search(); };
byId("swap").hidden = !data.hasBase;
byId("theme").onclick = () => { document.documentElement.classList.toggle("dark"); graph.draw(); };

document.documentElement.classList.toggle("dark", matchMedia("(prefers-color-scheme: dark)").matches);
fillLegend();
fillTable();
zoom(0);
