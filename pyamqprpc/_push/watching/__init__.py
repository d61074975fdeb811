"""The watching side: bindings, the cache, fetches and ``on_change``."""
