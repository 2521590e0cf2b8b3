"""Compiles a model into a shared library with a C header, which needs no Python, TVM or LLVM."""
