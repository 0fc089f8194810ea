"""CRuby, with or without its compilers."""
