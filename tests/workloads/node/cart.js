// A program of known shape. tools/shops/shape.py describes it, and reads the comments "at ...".
'use strict';
const fs = require('fs');
const { relay } = require(process.env.RELAY);

const UNIT = 600000;
const never = new Int32Array(new SharedArrayBuffer(4));

class Cart {
  sum = 0;

  price(steps) {
    let x = this.sum; for (let i = 0; i < steps; i++) x = (x * 31 + (x >> 7) + 1) & 0xffffff; this.sum = x; // at price
  }

  tax(unit) {
    this.price(6 * unit); // at tax
  }

  discount(unit) {
    this.price(3 * unit); // at discount
  }

  weigh(unit) {
    this.price(unit); // at weigh
  }

  ship(unit) {
    relay(this, this.weigh, unit); // at ship
  }

  checkout(unit) {
    this.tax(unit); // at checkout tax
    this.discount(unit); // at checkout discount
    this.ship(unit); // at checkout ship
  }

  layers(depth, unit) {
    if (depth > 1) this.layers(depth - 1, unit); // at layers layers
    else this.checkout(unit); // at layers checkout
  }

  rest(ms) {
    Atomics.wait(never, 0, 0, ms); // at rest
  }

  warmUp() {
    for (let i = 0; i < 50000; i++) this.layers(3, 20);
  }

  serve(depth, restMs, end) {
    for (let round = 0; Date.now() < end; round++) {
      const isBrief = round < 3000; // So that this loop, too, is soon compiled while it runs.
      const unit = isBrief ? 20 : Math.floor(UNIT * (0.5 + Math.random()));
      this.layers(depth, unit); // at serve layers
      if (restMs > 0 && !isBrief) this.rest(restMs); // at serve rest
    }
  }
}

const [depth, restMs, seconds] = process.argv.slice(2).map(Number);
const cart = new Cart();
cart.warmUp();
fs.writeSync(1, 'ready\n');
setImmediate(() => cart.serve(depth, restMs, Date.now() + 1000 * seconds));
