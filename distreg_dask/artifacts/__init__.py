"""What a study stores, and the keys that it is stored under."""
