"""Sources of rows, and the chunking that feeds them to a backend."""
