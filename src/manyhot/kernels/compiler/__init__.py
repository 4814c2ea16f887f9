"""What CPU kernels are written with: compilation and its cache, threads and vectors."""
