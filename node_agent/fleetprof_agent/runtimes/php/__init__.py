"""PHP, with or without opcache and its JIT compiler."""
