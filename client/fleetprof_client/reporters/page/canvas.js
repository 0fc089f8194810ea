
// Draws only the rows in view and the frames wide enough to see, so a zoom costs the same at any size.
const ROW = 19, NARROWEST = 0.3, CHARACTER = 7.3;

// Grey, for a kind that has no hue.
function kindColour(hue, name = "") {
  let shade = 0;
  for (let at = 0; at < name.length && at < 40; at++) shade = (shade * 31 + name.charCodeAt(at)) % 14;
  return typeof hue === "number" ? `hsl(${hue + shade} 75% ${64 + shade}%)` : `hsl(0 0% ${72 + shade}%)`;
}

// From -1, for a frame that is only in the base, to 1 for one that is new.
function changeColour(change) {
  const size = Math.abs(change);
  return `hsl(${change > 0 ? 5 : 215} ${Math.sqrt(size) * 100}% ${86 - size * 20}%)`;
}

class Graph {
  constructor(tree, canvas, scroller, {hasBase, hues, languages}) {
    Object.assign(this, {tree, canvas, scroller, hasBase, side: tree.sides[0]});
    Object.assign(this, {hues: new Map(hues), languages: new Set(languages)});
    Object.assign(this, {zoomed: 0, selected: 0, matches: null, isIcicle: false, boxes: [], rows: 1});
  }

  // Finds the boxes, and scrolls to the frame that is zoomed to.
  lay() {
    const {tree, zoomed, scroller} = this, {start, total} = this.side;
    const width = scroller.clientWidth, scale = width / total[zoomed];
    this.boxes = [];
    for (let node = zoomed; node; node = tree.parent[node]) this.boxes.push([tree.parent[node], 0, width]);
    this.rows = tree.depth[zoomed] + 1;
    for (let node = zoomed; node < tree.end[zoomed];) {
      if (total[node] * scale >= NARROWEST) {
        this.boxes.push([node, (start[node] - start[zoomed]) * scale, total[node] * scale]);
        this.rows = Math.max(this.rows, tree.depth[node] + 1);
        node++;
      } else node = tree.end[node];
    }
    this.canvas.parentElement.style.height = `${this.rows * ROW}px`;
    if (scroller.clientWidth !== width) return this.lay();
    scroller.scrollTop = this.top(zoomed) + (this.isIcicle ? -3 * ROW : 4 * ROW - scroller.clientHeight);
    this.draw();
  }

  top(node) {
    const depth = this.tree.depth[node];
    return ROW * (this.isIcicle ? depth : this.rows - 1 - depth);
  }

  reveal(node) {
    const {scroller} = this, top = this.top(node);
    scroller.scrollTop = Math.min(Math.max(scroller.scrollTop, top + ROW - scroller.clientHeight), top);
  }

  nodeAt(x, y) {
    const top = Math.floor((y + this.scroller.scrollTop) / ROW) * ROW;
    return this.boxes.find(([node, left, width]) => (
      this.top(node) === top && x >= left && x < left + width))?.[0];
  }

  colour(node) {
    const [now, before] = this.tree.sides.map(side => side.total[node]);
    const {kind, name} = this.tree.functionOf(node);
    if (this.hasBase) return changeColour((now - before) / Math.max(now, before));
    return kindColour(this.hues.get(kind), name);
  }

  // A language's names begin with their package, and end with what tells them apart.
  label(node, room) {
    const {kind, name} = this.tree.functionOf(node);
    if (name.length <= room) return name;
    return this.languages.has(kind) ? `…${name.slice(1 - room)}` : `${name.slice(0, room - 1)}…`;
  }

  draw() {
    const {canvas, scroller, tree, matches} = this, height = scroller.clientHeight;
    canvas.style.height = `${Math.min(height, this.rows * ROW)}px`;
    canvas.width = scroller.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const pen = canvas.getContext("2d"), scrolled = scroller.scrollTop;
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = "12px monospace";
    for (const [node, x, width] of this.boxes) {
      const y = this.top(node) - scrolled;
      if (y < -ROW || y > height) continue;
      const isMatch = matches?.[tree.function[node]];
      pen.globalAlpha = (matches && !isMatch) || tree.depth[node] < tree.depth[this.zoomed] ? 0.6 : 1;
      pen.fillStyle = isMatch ? "#ff6ad5" : this.colour(node);
      pen.fillRect(x, y, width - Math.min(width / 4, 1), ROW - 1);
      pen.globalAlpha = 1;
      const room = Math.floor((width - 6) / CHARACTER);
      pen.fillStyle = "#111";
      if (room >= 3) pen.fillText(this.label(node, room), x + 3, y + 13, width - 6);
      if (node === this.selected && document.activeElement === canvas) {
        pen.strokeStyle = getComputedStyle(canvas).color;
        pen.lineWidth = 2;
        pen.strokeRect(x + 1, y + 1, Math.max(width - 3, 1), ROW - 3);
      }
    }
  }
}
