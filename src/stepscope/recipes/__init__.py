"""Complete training programs, for benchmarks and as examples."""
