"""Writing LLVM assembly for an executable's elements, and compiling it."""
