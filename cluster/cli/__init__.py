"""The `counterturn` command: it parses arguments, calls the API and prints results."""
