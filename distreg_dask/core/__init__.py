"""Arrays in, arrays out: nothing here knows of files, stores or clusters."""
