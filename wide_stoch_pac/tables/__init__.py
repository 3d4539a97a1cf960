"""Tables: their files, the types of their columns, and their encoding."""
