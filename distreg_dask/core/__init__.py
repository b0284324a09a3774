"""The numerical code. It works on arrays in memory, and knows no files, stores or clusters."""
