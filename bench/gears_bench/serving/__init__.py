"""The clients and checks of the server's benchmarks."""
