"""The benchmark behind docs/performance.md. Run it through scripts/benchmark."""
