
"use strict";
// The call tree, in arrays by node, in preorder: a node's subtree is the nodes up to end[node].
//
// data.steps lists the stacks in sorted order. Each is the depth that it shares with the one before,
// how many functions follow, their numbers, its weight, and its weight in the base.
class Tree {
  constructor({functions, steps}) {
    this.functions = [...functions, ["all", "process", ""]].map(([name, kind, file]) => (
      {name, kind, file, isCode: !["process", "dropped", "marker"].includes(kind)}));
    let size = 1;
    for (let at = 0; at < steps.length; at += steps[at + 1] + 4) size += steps[at + 1];
    for (const name of ["function", "depth", "parent", "end"]) this[name] = new Int32Array(size);
    // For the profile, and for its base.
    this.sides = [0, 1].map(() => ({start: new Float64Array(size), total: new Float64Array(size),
                                    own: new Float64Array(size)}));
    this.function[0] = functions.length;
    this.read(steps);
  }

  read(steps) {
    const open = [0], position = [0, 0];
    let count = 1;
    const closeTo = length => {
      while (open.length > length) {
        const node = open.pop();
        this.end[node] = count;
        for (let n = 0; n < 2; n++) this.sides[n].total[node] = position[n] - this.sides[n].start[node];
      }
    };
    for (let at = 0; at < steps.length;) {
      closeTo(steps[at++] + 1);
      for (let left = steps[at++]; left > 0; left--, count++) {
        this.function[count] = steps[at++];
        this.depth[count] = open.length;
        this.parent[count] = open.at(-1);
        for (let n = 0; n < 2; n++) this.sides[n].start[count] = position[n];
        open.push(count);
      }
      for (let n = 0; n < 2; n++) position[n] += this.sides[n].own[open.at(-1)] = steps[at++];
    }
    closeTo(0);
  }

  functionOf(node) { return this.functions[this.function[node]]; }

  children(node) {
    const found = [];
    for (let child = node + 1; child < this.end[node]; child = this.end[child]) found.push(child);
    return found;
  }

  // The weight of the stacks that hold any of these functions, each stack counted once.
  weightWith(matches, side) {
    let weight = 0;
    for (let node = 1; node < this.end[0];) {
      if (matches[this.function[node]]) {
        weight += side.total[node];
        node = this.end[node];
      } else node++;
    }
    return weight;
  }

  // By function. One that recurses counts once in a stack.
  sums(side) {
    const own = new Float64Array(this.functions.length), total = new Float64Array(own.length);
    const countedTo = new Int32Array(own.length);
    for (let node = 1; node < this.end[0]; node++) {
      const number = this.function[node];
      own[number] += side.own[node];
      if (node >= countedTo[number]) {
        total[number] += side.total[node];
        countedTo[number] = this.end[node];
      }
    }
    return {own, total};
  }
}
