"""The book's tables and figures, the stored rows and the benchmark."""
