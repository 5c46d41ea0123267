"""Reading and writing users' tables, as batches of Arrow columns."""
