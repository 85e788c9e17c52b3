"""JIT compilation, SIMD intrinsics, threads, progress reporting and deadlines."""
