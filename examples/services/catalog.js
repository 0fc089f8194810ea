// A service that is slower than it should be. Its profile shows why.
const http = require('http');

const products = Array.from({ length: 300 }, (_, n) => ({ id: n, name: `sku-${n}`, related: (n * 7) % 300 }));

function findProduct(id) {
  return products.find((product) => `${product.id}` === `${id}`); // Searches the whole list.
}

function listProducts() {
  return products.map((product) => ({ ...product, related: findProduct(product.related).name }));
}

const server = http.createServer((request, response) => response.end(JSON.stringify(listProducts())));

// It is its own customer, so that there is something to see.
function visit() {
  const address = `http://127.0.0.1:${server.address().port}`;
  http.get(address, (reply) => reply.resume().on('end', () => setTimeout(visit, 10)));
}

server.listen(0, '127.0.0.1', visit);
