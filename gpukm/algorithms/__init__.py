"""Clustering methods, each written once over `Rows` and `Backend`."""
