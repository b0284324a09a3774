"""The roles of a table's columns: inferring them, and finding them in later files."""
