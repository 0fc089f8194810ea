// A shop on Express. tools/shops/load.py says what its routes do.
'use strict';
const crypto = require('crypto');
const { PerformanceObserver } = require('perf_hooks');
const express = require('express');

const recent = [];
let collections = 0;
new PerformanceObserver((list) => (collections += list.getEntries().length)).observe({ entryTypes: ['gc'] });

// Each season's items have another shape, and their prices another type.
function stock(season) {
  const items = Array.from({ length: 300 }, (_, n) => {
    const name = `item-${(n * 7919).toString(36)}`;
    const cents = (n * 7919) % 10007;
    return [{ name, cents }, { sale: true, name, cents: cents / 10 }, { cents: `${cents}`, name }][season];
  });
  if (recent.push(items) > 200) recent.shift();
  return items;
}

function render(items) {
  return JSON.parse(JSON.stringify(items)).map((item) => `<li>${item.name}: ${item.cents}</li>`).join('');
}

function catalog(season) {
  return render(stock(season).sort((a, b) => a.cents - b.cents));
}

function total(items) {
  let sum = 0;
  for (let round = 0; round < 60; round++) for (const item of items) sum += item.cents * 1.2;
  return sum;
}

function order(season) {
  return crypto.createHash('sha256').update(`${total(stock(season))}`).digest('base64');
}

function matches(items, pattern) {
  let found = 0;
  for (const item of items) {
    try {
      if (pattern.test(item.name)) found++;
      if (item.cents % 20 === 0) throw new Error(item.name);
    } catch {
      found--;
    }
  }
  return found;
}

function search(season) {
  return `${matches(stock(season), new RegExp(`([a-z]+)-(\\w*[${season}-9])+$`))}`;
}

const app = express();
for (const page of [catalog, order, search]) {
  app.get(`/${page.name}`, async (request, response) => {
    const season = await Number(request.query.season);
    response.send(page(season));
  });
}
app.get('/collections', (_, response) => response.send(`${collections}`));
const server = app.listen(0, '127.0.0.1', () => console.log(`ready on port ${server.address().port}`));
