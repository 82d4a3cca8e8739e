"""One module for each group of pages. A page takes a `Visit` and gives a response."""
