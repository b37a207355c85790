"""One file for each topic. Each lists its ROWS, which bench/run finds by itself."""
