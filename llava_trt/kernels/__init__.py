"""Our own CPU kernels for integer weights. LLVM compiles them for the CPU at hand when they are first used."""
