"""The publishing side: events, and telling watchers when some may be lost."""
