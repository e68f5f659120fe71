"""The `gemmery` command."""
