"""Pictures: their folders, their files and their size."""
