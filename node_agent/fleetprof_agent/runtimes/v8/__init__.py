"""JavaScript frames of V8, as Node.js embeds it."""
