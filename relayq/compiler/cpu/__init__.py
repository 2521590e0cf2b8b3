"""This back end writes the kernels of a graph for a CPU, as TIR that LLVM compiles."""
